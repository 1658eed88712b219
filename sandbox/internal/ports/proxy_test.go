package ports

import (
	"bufio"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"net/http/httptrace"
	"net/textproto"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/base/audit"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"

	"github.com/coder/websocket"
)

const patience = time.Minute

var key = []byte("key")

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// oneGuest is a sandbox that runs here, with port 80 exposed.
type oneGuest struct{ address string }

func (oneGuest) RecordIfRunning(name string) (record.Record, bool) {
	return record.Record{Name: name, ID: "id", Ports: []record.Exposure{{ID: "exposure", Port: 80, TokenHeader: "Other-Token"}}}, true
}

func (g oneGuest) Dial(context.Context, string, int, func(record.Record) error) (io.ReadWriteCloser, error) {
	return net.Dial("tcp", g.address)
}

func (oneGuest) Wake(context.Context, string, string, int, *audit.Limiter) error { return nil }

func startGuest(t *testing.T, guest http.HandlerFunc) oneGuest {
	behind := httptest.NewServer(guest)
	t.Cleanup(behind.Close)
	return oneGuest{behind.Listener.Addr().String()}
}

func listen(t *testing.T, secure *tls.Config, handler http.HandlerFunc) (address string) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(serveOwnPort(listener, secure, slog.Default(), handler).Close)
	return listener.Addr().String()
}

// serve returns the address of a router before guest, and the query of a token. The token is
// signed as the first release did it, with the key of the state directory.
func serve(t *testing.T, secure *tls.Config, guest http.HandlerFunc) (address, query string) {
	dir := &statedir.Dir{Path: t.TempDir()}
	must(0, os.WriteFile(filepath.Join(dir.Path, "ports"), []byte(`{"format":1,"key":"key","sandboxes":[]}`), 0o600))
	table := Load(Config{
		Context: t.Context(), Dir: dir, Guests: startGuest(t, guest), Log: slog.Default(), Policy: policy.NewLive(new(policy.Config).Namespace("default")),
	})
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte("exposure"))
	return listen(t, secure, func(w http.ResponseWriter, r *http.Request) { table.Router.Serve(w, r, "box", "id", 80, nil) }),
		tokenParameter + "=" + makeToken(mac.Sum(nil), time.Now().Add(time.Hour))
}

func get(c *http.Client, url string, headers ...string) (*http.Response, string) {
	request := must(http.NewRequest(http.MethodGet, url, nil))
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	reply := must(c.Do(request))
	defer reply.Body.Close()
	return reply, string(must(io.ReadAll(reply.Body)))
}

func TestABrowserKeepsItsTokenFromTheGuest(t *testing.T) {
	address, query := serve(t, nil, func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Set-Cookie"] = []string{cookiePrefix + "80=planted; Path=/", "own=1; Path=/"}
		fmt.Fprint(w, r.RequestURI, r.Header)
	})
	site, token := "http://"+address, strings.TrimPrefix(query, tokenParameter+"=")
	browser := &http.Client{Jar: must(cookiejar.New(nil)), Timeout: patience}
	reply, seen := get(browser, site+"//a%2Fb?x=1;y&"+query, "Sec-Fetch-Mode", "navigate", "Sec-Fetch-Site", "cross-site")
	if page := "//a%2Fb?x=1;y"; reply.Request.URL.String() != site+page || !strings.HasPrefix(seen, page+"map") || strings.Contains(seen, token) {
		t.Errorf("the page is at %s, and the guest saw %s", reply.Request.URL, seen)
	}
	_, seen = get(browser, site+"/asset", "Referer", site+"/?"+query, "Origin", site)
	if !strings.Contains(seen, "Cookie:[own=1]") || strings.Contains(seen, token) {
		t.Errorf("for an asset the guest saw %s", seen)
	}
	for _, headers := range [][]string{{"Origin", "http://127.0.0.1:1"}, {"Origin", "null"}, {"Sec-Fetch-Site", "same-site"}} {
		if reply, _ := get(browser, site, headers...); reply.StatusCode != http.StatusUnauthorized {
			t.Errorf("with %q the cookie got %s", headers, reply.Status)
		}
	}
	for _, header := range []string{tokenHeader, "other-token"} {
		if reply, seen := get(&http.Client{}, site, header, token); reply.StatusCode != http.StatusOK || strings.Contains(seen, token) {
			t.Errorf("%s got %s, and the guest saw %s", header, reply.Status, seen)
		}
	}
}

func TestAGuestNeitherGetsNorChangesTheConsolesCookie(t *testing.T) {
	const ours = model.SessionCookiePrefix + "1"
	guest := startGuest(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Set-Cookie"] = []string{ours + "=planted; Path=/v1/", "= " + ours + "=nameless", "own=2"}
		w.Header()["Clear-Site-Data"] = r.Header["Clear"]
		fmt.Fprint(w, r.Header["Cookie"])
	})
	for _, named := range []bool{false, true} {
		address := listen(t, nil, func(w http.ResponseWriter, r *http.Request) {
			conn := must(net.Dial("tcp", guest.address))
			defer conn.Close()
			if err := passToGuest(w, r, entrance{named: named}, nil, conn); err != nil {
				t.Error(err)
			}
		})
		for clears, passes := range map[string]bool{`"cache", "cookies"`: false, `"*"`: false, `"storage"`: !named} {
			reply, seen := get(&http.Client{}, "http://"+address+"/v1/", "Cookie", ours+"=secret; own=1; "+ours+"2=another", "Clear", clears)
			if h := reply.Header; seen != "[own=1]" || !slices.Equal(h["Set-Cookie"], []string{"own=2"}) || (h["Clear-Site-Data"] != nil) != passes {
				t.Errorf("by name: %t; the guest saw %s, and the reply has %q", named, seen, h)
			}
		}
	}
}

func TestAGuestsInterimRepliesAreDropped(t *testing.T) {
	address, query := serve(t, nil, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Set-Cookie", model.SessionCookiePrefix+"1=planted")
		w.WriteHeader(http.StatusEarlyHints)
		_, _ = w.Write(must(io.ReadAll(r.Body)))
	})
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(status int, h textproto.MIMEHeader) error {
		if status != http.StatusContinue || len(h) > 0 {
			return fmt.Errorf("got %d with %q", status, h)
		}
		return nil
	}})
	request := must(http.NewRequestWithContext(ctx, http.MethodPost, "http://"+address+"/?"+query, strings.NewReader("body")))
	request.Header.Set("Expect", "100-continue")
	reply, err := (&http.Transport{ExpectContinueTimeout: patience}).RoundTrip(request)
	if err != nil {
		t.Fatal(err)
	}
	defer reply.Body.Close()
	if body, cookies := string(must(io.ReadAll(reply.Body))), reply.Cookies(); body != "body" || len(cookies) != 1 || cookies[0].Name != cookiePrefix+"80" {
		t.Errorf("got %q with the cookies %v", body, cookies)
	}
}

func TestAGuestSetsCookiesOnlyForItsOwnName(t *testing.T) {
	address, query := serve(t, nil, func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Set-Cookie"] = []string{"a=1; Domain=preview.test; Path=/", "b=2;dOMAIN =.test;domain=preview.test", "domain=3"}
		w.Header().Set("Clear-Site-Data", `"cookies"`)
	})
	reply, _ := get(&http.Client{}, "http://"+address+"/?"+query)
	cookies := reply.Header["Set-Cookie"]
	if strings.Contains(cookies[0], "Domain") || !slices.Equal(cookies[1:], []string{"a=1; Path=/", "b=2", "domain=3"}) || reply.Header["Clear-Site-Data"] != nil {
		t.Errorf("the reply has %q", reply.Header)
	}
}

func TestOnlyAHarmlessRequestIsRepeated(t *testing.T) {
	var requests atomic.Int64
	address, query := serve(t, nil, func(http.ResponseWriter, *http.Request) {
		if requests.Add(1)%2 == 1 {
			panic(http.ErrAbortHandler)
		}
	})
	got, _ := get(&http.Client{}, "http://"+address+"/?"+query)
	posted := must(http.Post("http://"+address+"/?"+query, "", nil))
	defer posted.Body.Close()
	if got.StatusCode != http.StatusOK || len(got.Cookies()) != 1 || posted.StatusCode != http.StatusBadGateway || requests.Load() != 3 {
		t.Errorf("GET got %s with %v, POST got %s, and the guest saw %d", got.Status, got.Cookies(), posted.Status, requests.Load())
	}
}

func TestStreamsAndWebSocketsPassOverTLS(t *testing.T) {
	certified := httptest.NewTLSServer(nil)
	defer certified.Close()
	address, query := serve(t, certified.TLS, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stream" {
			fmt.Fprint(w, "first")
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		} else if ws, err := websocket.Accept(w, r, nil); err == nil {
			conn := websocket.NetConn(context.Background(), ws, websocket.MessageText)
			_, _ = io.Copy(conn, conn)
			_ = ws.CloseNow()
		}
	})
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	reply := must(certified.Client().Do(must(http.NewRequestWithContext(ctx, http.MethodGet, "https://"+address+"/stream?"+query, nil))))
	defer reply.Body.Close()
	if got := must(io.ReadAll(io.LimitReader(reply.Body, 5))); string(got) != "first" || !reply.Cookies()[0].Secure {
		t.Errorf("the stream began with %q, and set %v", got, reply.Cookies())
	}
	ws, _, err := websocket.Dial(ctx, "wss://"+address+"/?"+query, &websocket.DialOptions{HTTPClient: certified.Client()})
	defer must(ws, err).CloseNow()
	must(0, ws.Write(ctx, websocket.MessageText, []byte("ping")))
	if _, got, err := ws.Read(ctx); string(got) != "ping" {
		t.Errorf("the echo is %q, %v", got, err)
	}
}

func TestSlowClientsAreCutAndSlowGuestsAreNot(t *testing.T) {
	const stall = 500 * time.Millisecond
	cut := make(chan struct{})
	guest := startGuest(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if r.URL.Path == "/endless" {
			for err := error(nil); err == nil; {
				_, err = w.Write(make([]byte, 1<<16))
			}
			close(cut)
			return
		}
		time.Sleep(2 * stall)
		_, _ = w.Write(body)
	})
	address := listen(t, nil, func(w http.ResponseWriter, r *http.Request) {
		w, r, done := cutIfStalled(w, r, stall)
		defer done()
		if r.URL.Path == "/refused" {
			Refuse(w, errNoToken, nil)
		} else if err := passToGuest(w, r, entrance{}, nil, must(guest.Dial(r.Context(), "", 0, nil))); err != nil {
			Refuse(w, err, nil)
		}
	})
	send := func(text string) net.Conn {
		conn := must(net.Dial("tcp", address))
		t.Cleanup(func() { _ = conn.Close() })
		must(0, conn.SetDeadline(time.Now().Add(patience)))
		must(io.WriteString(conn, text))
		return conn
	}
	const post = " HTTP/1.1\r\nHost: h\r\nContent-Length: 4\r\n\r\n"
	send("GET /endless HTTP/1.1\r\nHost: h\r\n\r\n")
	whole := send("POST /" + post + "body")
	for i, conn := range []net.Conn{send("POST /refused" + post), send("POST /" + post + "b")} {
		if _, err := io.ReadAll(conn); err != nil {
			t.Errorf("slow client %d: %v", i, err)
		}
	}
	if got, err := io.ReadAll(must(http.ReadResponse(bufio.NewReader(whole), nil)).Body); string(got) != "body" {
		t.Errorf("a slow guest's reply is %q, %v", got, err)
	}
	select {
	case <-cut:
	case <-time.After(patience):
		t.Error("a client that reads nothing was not cut")
	}
}

func FuzzToken(f *testing.F) {
	good := makeToken(key, time.Unix(1<<33, 0))
	for _, token := range []string{good, good[1:], good + "\n", makeToken([]byte("other"), time.Unix(1<<33, 0)), makeToken(key, time.Unix(1, 0))} {
		f.Add("a=1&snapd%5Ftoken=" + token)
	}
	f.Fuzz(func(t *testing.T, query string) {
		rest, token := takeToken(query)
		if _, left := takeToken(rest); left != "" {
			t.Errorf("%q still has a token", rest)
		}
		if _, err := checkToken(key, token); (err == nil) != (token == good) {
			t.Errorf("%q gave %v", token, err)
		}
	})
}
