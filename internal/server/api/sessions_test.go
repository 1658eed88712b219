package api

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"wsfs/client"
	"wsfs/sandbox/model"
)

// browser is a console that has signed in.
type browser struct {
	*node
	Session
	cookie *http.Cookie
}

// fetch is call for a test that needs the reply's headers. A header with an empty value is left out.
func (n *node) fetch(request, body string, header ...string) (answer, *http.Response) {
	method, path, _ := strings.Cut(request, " ")
	r := must(http.NewRequestWithContext(ctx, method, n.url+path, strings.NewReader(body)))
	r.Header = headerOf(append([]string{"Content-Type", jsonType}, header...)...)
	if host := r.Header.Get("Host"); host != "" {
		r.Host = host
	}
	reply := must(n.cluster.http.Transport.RoundTrip(r))
	defer reply.Body.Close()
	return answer{reply.StatusCode, string(must(io.ReadAll(reply.Body)))}, reply
}

func headerOf(pairs ...string) http.Header {
	h := http.Header{}
	for pair := range slices.Chunk(pairs, 2) {
		if h.Set(pair[0], pair[1]); pair[1] == "" {
			h.Del(pair[0])
		}
	}
	return h
}

func (n *node) signIn(body string, header ...string) *browser {
	n.cluster.Helper()
	got, reply := n.fetch("POST /v1/session", body, append([]string{"Origin", n.url, "Sec-Fetch-Site", "same-origin"}, header...)...)
	n.cluster.want(got, http.StatusOK)
	b := &browser{node: n, cookie: reply.Cookies()[0]}
	n.cluster.Check(json.Unmarshal([]byte(got.body), &b.Session))
	return b
}

func (b *browser) cookieHeader() string { return b.cookie.Name + "=" + b.cookie.Value }

// headers returns those of the console's calls, with some changed.
func (b *browser) headers(changed ...string) []string {
	return append([]string{"Cookie", b.cookieHeader(), proofHeader, b.Proof, "Sec-Fetch-Site", "same-origin"}, changed...)
}

func (b *browser) do(request, body string, changed ...string) answer {
	got, _ := b.fetch(request, body, b.headers(changed...)...)
	return got
}

func (b *browser) ticket(url string) string {
	b.cluster.Helper()
	got := b.do("POST /v1/session/tickets", string(must(json.Marshal(Ticket{url}))))
	b.cluster.want(got, http.StatusOK)
	var t Ticket
	b.cluster.Check(json.Unmarshal([]byte(got.body), &t))
	return t.URL
}

// codeFor returns the body that signs in with a new link.
func codeFor(c *client.Client) string {
	_, code, _ := strings.Cut(must(c.ConsoleLink(ctx)).URL, "/console/#code=")
	return fmt.Sprintf(`{"code": %q}`, code)
}

func useSessions(c *cluster, n *node) {
	b := n.signIn(codeFor(n.Client))
	c.want(b.do("GET "+b.ticket("/v1/session"), "", proofHeader, ""), http.StatusOK, `"name":"anonymous"`)
	c.want(b.do("DELETE /v1/session", ""), http.StatusNoContent)
}

func TestASessionActsAsItsKey(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startTenants("a", "")
		red, blue, admin := a.signIn(`{"key": "red"}`), a.signIn(codeFor(a.withKey("blue"))), a.signIn(`{"key": "admin"}`)
		c.Equal(a.wantAudited("sign-in", "ok", nil).Actor, "admin")
		c.Equal([]any{red.Name, red.Namespace, red.Operator, blue.Namespace, admin.Operator}, []any{"red", "red", false, "blue", true})
		c.Equal(time.Until(red.Expires).Round(time.Minute), sessionLife)
		c.want(red.do("POST /v1/sandboxes", `{"name": "box"}`), http.StatusCreated)
		c.Equal(a.wantAudited("create-sandbox", "ok", nil).Actor, "red")
		c.want(blue.do("GET /v1/sandboxes/box", "", "Authorization", "Bearer red"), http.StatusNotFound)
		c.want(red.do("DELETE /v1/drain", ""), http.StatusForbidden, "operator")
		c.want(admin.do("DELETE /v1/drain", ""), http.StatusNoContent)

		described := red.do("GET /v1/session", "")
		c.want(described, http.StatusOK, `{"name":"red","namespace":"red","operator":false,"expires":"`)
		c.want(red.do("POST /v1/session/codes", ""), http.StatusForbidden, "use an API key")
		c.want(a.call("POST /v1/session/tickets", `{"url": "/v1/health"}`, "Authorization", "Bearer red"), http.StatusForbidden)
		c.want(a.call("GET /v1/session", "", "Authorization", "Bearer red"), http.StatusUnauthorized)
		for _, request := range []string{"GET /openapi.json", "POST /mcp", "POST /api/v1/rpc", "GET /a2a/v1/sandboxes"} {
			c.want(red.do(request, ""), http.StatusForbidden, "only /v1/")
		}
		c.want(red.do("GET /v2/sandboxes", ""), http.StatusUnauthorized, "E2B_API_KEY")
	})
}

func TestSigningInNeedsAKeyOrAFreshCode(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startTenants("a", "")
		red := a.withKey("red")
		expired := codeFor(red)
		c.Pass(codeLife)
		used := codeFor(red)
		c.want(a.call("POST /v1/session", used, "Sec-Fetch-Site", "same-site"), http.StatusForbidden)
		a.signIn(used)
		for _, body := range []string{`{}`, `{"key": "hunter2"}`, `{"code": "red"}`, used, expired} {
			got, reply := a.fetch("POST /v1/session", body, "Authorization", "Bearer red")
			c.want(got, http.StatusUnauthorized, "unauthorized")
			c.Equal([]any{a.wantAudited("POST /v1/session", "denied unauthorized", nil).Actor, len(reply.Cookies())}, []any{"anonymous", 0})
		}
		for _, body := range []string{``, `hunter2`, `{"hunter2": ""}`, `{"key": "red", "code": "x"}`, strings.Repeat(" ", maxSignIn) + `{"key": "red"}`} {
			c.want(a.call("POST /v1/session", body), http.StatusBadRequest, "invalid_argument")
		}
		c.wantError(errorOf(a.ConsoleLink(ctx)), http.StatusUnauthorized, client.CodeUnauthorized)
		c.Equal(strings.Contains(fmt.Sprint(a.daemon.Audited("")), "hunter2"), false)
	})
}

func TestWithoutKeysOnlyTheConsoleSignsIn(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		for _, header := range [][]string{
			{"Origin", "http://127.0.0.1:2"}, {"Origin", "null"}, {"Sec-Fetch-Site", "same-site"}, {"Sec-Fetch-Site", "cross-site"},
			{"Host", "rebound.test", "Origin", "http://rebound.test", "Sec-Fetch-Site", "same-origin"},
		} {
			c.want(a.call("POST /v1/session", "{}", header...), http.StatusForbidden)
			c.want(a.call("POST /v1/session/codes", "", header...), http.StatusForbidden)
		}
		c.want(a.call("GET /v1/session", ""), http.StatusUnauthorized)
		c.want(a.call("GET /v1/sandboxes", "", "Sec-Fetch-Site", "same-origin"), http.StatusUnauthorized)
		b := a.signIn("{}")
		c.Equal([]any{b.Name, b.Namespace, b.Operator}, []any{"anonymous", "default", true})
		c.want(b.do("GET /v1/sandboxes", "", "Host", "rebound.test"), http.StatusForbidden, "only as localhost")
	})
}

func TestASessionNeedsBothHalvesAndItsOwnOrigin(t *testing.T) {
	inCluster(t, func(c *cluster) {
		for body, n := range map[string]*node{`{}`: c.start("a"), `{"key": "red"}`: c.startTenants("b", "")} {
			b, other := n.signIn(body), n.signIn(body)
			for status, changes := range map[int][][]string{
				http.StatusOK: {
					{}, {"Sec-Fetch-Site", ""}, {"Sec-Fetch-Site", "", "Origin", n.url},
					{"Cookie", b.cookie.Name + "=planted; " + b.cookieHeader() + "; " + b.cookie.Name + "=too"},
				},
				http.StatusUnauthorized: {
					{"Cookie", ""}, {proofHeader, ""}, {"Cookie", other.cookieHeader()}, {proofHeader, other.Proof}, {proofHeader, b.cookie.Value},
				},
				http.StatusForbidden: {
					{"Sec-Fetch-Site", "same-site"}, {"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "none"},
					{"Sec-Fetch-Site", "", "Origin", "http://127.0.0.1:9"}, {"Sec-Fetch-Site", "", "Origin", "null"},
					{"Sec-Fetch-Site", "", "Origin", strings.Replace(n.url, "http", "https", 1)},
				},
			} {
				for _, changed := range changes {
					c.Equal([]any{changed, b.do("GET /v1/sandboxes", "", changed...).status}, []any{changed, status})
				}
			}
			_, preflight := n.fetch("OPTIONS /v1/sandboxes", "", "Origin", "http://127.0.0.1:9", "Access-Control-Request-Headers", proofHeader)
			c.Equal([]any{preflight.StatusCode >= 400, preflight.Header.Get("Access-Control-Allow-Origin")}, []any{true, ""})
		}
	})
}

func TestTheCookieSuitsHowTheConsoleIsReached(t *testing.T) {
	inCluster(t, func(c *cluster) {
		const key = `{"key": "red"}`
		a, b := c.startTenants("a", ""), c.startTenants("b", "")
		cookie := a.signIn(key).cookie
		c.Equal([]any{cookie.HttpOnly, cookie.SameSite, cookie.Secure, cookie.Domain, cookie.Path}, []any{true, http.SameSiteStrictMode, false, "", "/v1/"})
		c.Equal([]bool{strings.HasPrefix(cookie.Name, model.SessionCookiePrefix), a.signIn(key).cookie.Name == cookie.Name, b.signIn(key).cookie.Name == cookie.Name},
			[]bool{true, true, false})

		plain := a.signIn(key, "Host", "fleet.test:5555", "Origin", "http://fleet.test:5555", "Sec-Fetch-Site", "")
		c.want(plain.do("GET /v1/health", "", "Host", "fleet.test:5555", "Sec-Fetch-Site", ""), http.StatusOK)

		// This proxy ends TLS and changes the Host.
		proxied := a.signIn(key, "Origin", "https://fleet.test")
		c.Equal(proxied.cookie.Secure, true)
		c.want(proxied.do("GET /v1/health", "", "Origin", "https://fleet.test", "Sec-Fetch-Site", ""), http.StatusOK)
		c.want(proxied.do("GET /v1/health", "", "Origin", "http://fleet.test", "Sec-Fetch-Site", ""), http.StatusForbidden)

		b.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) {
			r.TLS = new(tls.ConnectionState)
			daemon.ServeHTTP(w, r)
		})
		c.Equal(b.signIn(key, "Origin", "").cookie.Secure, true)
		c.want(b.call("POST /v1/session", key, "Origin", b.url), http.StatusForbidden) // a page in plain HTTP
	})
}

func TestASessionEnds(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		busy, idle, leaving := a.signIn("{}"), a.signIn("{}"), a.signIn("{}")
		ticket := leaving.ticket("/v1/health")
		got, reply := a.fetch("DELETE /v1/session", "", leaving.headers()...)
		c.Equal([]any{got.status, reply.Cookies()[0].Name, reply.Cookies()[0].MaxAge}, []any{http.StatusNoContent, leaving.cookie.Name, -1})
		c.want(leaving.do("GET /v1/health", ""), http.StatusUnauthorized, "sign in again")
		c.want(leaving.do("GET "+ticket, ""), http.StatusUnauthorized, "sign in again")

		const step = sessionIdle * 2 / 3
		for passed := step; passed < sessionLife; passed += step {
			c.Pass(step)
			c.want(busy.do("GET /v1/health", ""), http.StatusOK)
			switch passed {
			case step: // half a session does not keep it alive
				c.want(idle.do("GET /v1/health", "", "Cookie", ""), http.StatusUnauthorized)
			case 2 * step:
				c.want(idle.do("GET /v1/health", ""), http.StatusUnauthorized)
			}
		}
		c.Pass(step)
		c.want(busy.do("GET /v1/health", ""), http.StatusUnauthorized)
	})
}

func TestASessionEndsWithItsKey(t *testing.T) {
	inCluster(t, func(c *cluster) {
		setKeys := func(n *node, config string) {
			namespaces := map[string]Namespace{}
			for name, s := range n.door.servers() {
				namespaces[name] = s.Namespace
			}
			n.door.SetAccess(must(c.Policy("namespaces: "+config).Keyring("default", "")), namespaces)
		}
		a := c.startTenants("a", "")
		removed, moved, kept, code := a.signIn(`{"key": "red"}`), a.signIn(`{"key": "blue"}`), a.signIn(`{"key": "admin"}`), codeFor(a.withKey("red"))
		setKeys(a, fmt.Sprintf("{red: {keys: [%s, %s]}}", c.keyFor("blue", false), c.keyFor("admin", false)))
		c.want(moved.do("GET /v1/session", ""), http.StatusUnauthorized)
		c.want(kept.do("GET /v1/session", ""), http.StatusOK, `"operator":false`)
		setKeys(a, fmt.Sprintf("{red: {keys: [%s]}}", c.keyFor("red", false)))
		c.want(removed.do("GET /v1/session", ""), http.StatusUnauthorized)
		c.want(a.call("POST /v1/session", code), http.StatusUnauthorized)

		b := c.start("b")
		before := b.signIn(`{"key": "first"}`)
		setKeys(b, fmt.Sprintf("{default: {keys: [%s]}}", c.keyFor("first", false)))
		c.want(before.do("GET /v1/session", ""), http.StatusUnauthorized)
	})
}

func TestOneKeysSessionsDoNotCrowdOutAnothers(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startTenants("a", "")
		blue, first := a.signIn(`{"key": "blue"}`), a.signIn(`{"key": "red"}`)
		c.Pass(time.Second)
		second := a.signIn(`{"key": "red"}`)
		for range maxSessions - 1 {
			a.signIn(`{"key": "red"}`)
		}
		for b, status := range map[*browser]int{blue: http.StatusOK, first: http.StatusUnauthorized, second: http.StatusOK} {
			c.want(b.do("GET /v1/session", ""), status)
		}
	})
}

func TestATicketIsForOneGETOfOneURL(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		must(a.Files("box", "").Write(ctx, "it's;a", strings.NewReader("content"), client.WriteFileOptions{}))
		b, other := a.signIn("{}"), a.signIn("{}")
		const file = "/v1/sandboxes/box/files?path=it's;a"
		follow := func(request string, changed ...string) answer {
			return b.do(request, "", append([]string{proofHeader, ""}, changed...)...)
		}
		url := strings.Replace(b.ticket(file), "'", "%27", 1) // as a browser does
		c.want(follow("GET "+url), http.StatusOK, "content")
		c.want(follow("GET "+url), http.StatusUnauthorized, "ticket")
		c.want(follow("DELETE "+b.ticket(file)), http.StatusUnauthorized, "ticket")
		c.want(follow("GET "+b.ticket(file)+"&offset=1"), http.StatusUnauthorized, "ticket")
		c.want(follow("GET "+strings.Replace(b.ticket(file), "files", "files/stat", 1)), http.StatusUnauthorized, "ticket")
		c.want(follow("GET "+b.ticket(file), "Cookie", other.cookieHeader()), http.StatusUnauthorized)
		c.want(follow("GET "+b.ticket(file), "Sec-Fetch-Site", "same-site"), http.StatusForbidden)
		url = b.ticket(file)
		c.Pass(ticketLife)
		c.want(follow("GET "+url), http.StatusUnauthorized, "ticket")
		for _, bad := range []string{"", "/mcp", "/v1/../mcp", "//other.test/v1/health", a.url + "/v1/health", "/v1/health#a", "/v1/health?a=%", url} {
			c.want(b.do("POST /v1/session/tickets", fmt.Sprintf(`{"url": %q}`, bad)), http.StatusBadRequest, "url: ")
		}
	})
}

func FuzzATicketIsCutFromAnyQuery(f *testing.F) {
	for _, query := range []string{"", "a=1&b", "ticket=1&a=ticket=2", "&&;%"} {
		f.Add(query)
	}
	f.Fuzz(func(t *testing.T, query string) {
		without, _, had := cutTicket(query)
		rest, ticket, found := cutTicket(query + "&ticket=T")
		if _, _, left := cutTicket(rest); rest != without || ticket != "T" || !found || left || !had && rest != query {
			t.Errorf("%q gives %q and %q", query, rest, ticket)
		}
	})
}

func TestASessionGoesNoFurtherThanItsDaemon(t *testing.T) {
	for key, start := range map[string]func(*cluster, string) *node{
		"":    (*cluster).start,
		"red": func(c *cluster, host string) *node { return c.startTenants(host, "") },
	} {
		inCluster(t, func(c *cluster) {
			holder, other := start(c, "a"), start(c, "b")
			holder.Client = holder.withKey(key)
			holder.create()
			seen := make(chan string, 100)
			holder.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) {
				seen <- fmt.Sprint(r.RequestURI, r.Header)
				daemon.ServeHTTP(w, r)
			})
			secrets := []string{ticketParameter + "=", model.SessionCookiePrefix, proofHeader}
			for _, n := range []*node{other, holder} {
				b := n.signIn(fmt.Sprintf(`{"key": %q}`, key))
				secrets = append(secrets, b.Proof, b.cookie.Value)
				started := b.do("POST /v1/sandboxes/box/jobs", `{"script": "read line; echo got $line", "terminal": {"rows": 5, "cols": 6}}`, "Origin", n.url)
				var job client.Job
				c.Check(json.Unmarshal([]byte(started.body), &job))
				dial := func(origin string) (*websocket.Conn, *http.Response, error) {
					return websocket.Dial(ctx, n.url+b.ticket("/v1/sandboxes/box/jobs/"+job.ID+"/terminal"),
						&websocket.DialOptions{HTTPClient: c.http, HTTPHeader: headerOf("Cookie", b.cookieHeader(), "Origin", origin)})
				}
				_, refused, _ := dial("http://127.0.0.1:9")
				c.Equal(refused.StatusCode, http.StatusForbidden)
				socket, _, err := dial(n.url)
				c.Check(err)
				c.Check(socket.Write(ctx, websocket.MessageBinary, []byte("keys\n")))
				var output []byte
				for err == nil {
					var data []byte
					_, data, err = socket.Read(ctx)
					output = append(output, data...)
				}
				c.Contains(string(output), "got keys")
				if n == holder {
					break
				}
				c.want(n.call("GET /v1/sandboxes/box", "", "Authorization", "Bearer "+key, "Cookie", b.cookieHeader()), http.StatusOK)
				var forwarded string
				for len(seen) > 0 {
					forwarded += <-seen
				}
				c.Contains(forwarded, "/terminal")
				c.lacks(forwarded, secrets)
				c.want(holder.call("GET /v1/session", "", b.headers()...), http.StatusUnauthorized)
			}
			c.lacks(fmt.Sprint(holder.daemon.Audited(""), other.daemon.Audited("")), secrets)
		})
	}
}

func (c *cluster) lacks(text string, parts []string) {
	c.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			c.Fatalf("%q is in %s", part, text)
		}
	}
}
