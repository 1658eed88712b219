package inject

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/secrets"
	"wsfs/sandbox/policy"
)

const value, othersValue = "s3cr3t/+value", "bound-elsewhere"

var placeholder = Placeholder("token")

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// rig is a guest's client, a proxy and a server. Every connection of the client is one that the
// guest has asked for to api.example.com:443, and leads to that server on loopback.
type rig struct {
	*testing.T
	proxy     *Proxy
	client    *http.Client
	transport *http.Transport

	mu       sync.Mutex
	secrets  []secrets.Secret
	storeErr error
	audited  []string
	received []*http.Request
}

func bound(name, value string, hosts ...string) secrets.Secret {
	return secrets.Secret{Name: name, Value: value, Hosts: must(policy.ParseSecretHosts(hosts))}
}

func newRig(t *testing.T, h2 bool, handler http.HandlerFunc) *rig {
	r := &rig{T: t, secrets: []secrets.Secret{bound("token", value, "*.example.com"), bound("other", othersValue, "other.test")}}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.locked(func() { r.received = append(r.received, req.Clone(t.Context())) })
		handler(w, req)
	}))
	server.EnableHTTP2, server.Config.ErrorLog = h2, quiet
	server.StartTLS()
	t.Cleanup(server.Close)

	authority, serverRoots, guestRoots := must(NewAuthority()), x509.NewCertPool(), x509.NewCertPool()
	serverRoots.AddCert(server.Certificate())
	guestRoots.AppendCertsFromPEM(authority.Certificate())
	r.proxy = New(Config{
		Secrets: func(context.Context) (all []secrets.Secret, err error) {
			r.locked(func() { all, err = slices.Clone(r.secrets), r.storeErr })
			return all, err
		},
		Authority: func() (*Authority, error) { return ParseAuthority(authority.Private()) },
		Audit: func(target string, err error) {
			r.locked(func() { r.audited = append(r.audited, fmt.Sprint(target, " ", err)) })
		},
		roots: serverRoots,
	})
	var serving sync.WaitGroup
	t.Cleanup(serving.Wait)
	dial := func(context.Context) (net.Conn, error) { return net.Dial("tcp", server.Listener.Addr().String()) }
	r.transport = &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: guestRoots}, ForceAttemptHTTP2: h2, DisableCompression: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			listener := must(net.Listen("tcp", "127.0.0.1:0"))
			defer listener.Close()
			ours := must(net.Dial("tcp", listener.Addr().String()))
			theirs, first := must(listener.Accept()), must(dial(ctx))
			serving.Go(func() { r.proxy.Serve(t.Context(), "API.example.com.:443", theirs, first, dial) })
			return ours, nil
		},
	}
	r.client = &http.Client{Transport: r.transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	return r
}

func inBothVersions(t *testing.T, handler http.HandlerFunc, test func(*rig)) {
	t.Run("HTTP1", func(t *testing.T) { test(newRig(t, false, handler)) })
	t.Run("HTTP2", func(t *testing.T) { test(newRig(t, true, handler)) })
}

func (r *rig) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

func (r *rig) equal(got, want any) {
	r.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.Fatalf("got %.300q, want %.300q", fmt.Sprint(got), fmt.Sprint(want))
	}
}

// seen returns the requests that the server got, and the audit's entries, since the last call.
func (r *rig) seen() (received []*http.Request, audited []string) {
	r.locked(func() { received, audited, r.received, r.audited = r.received, r.audited, nil, nil })
	return received, audited
}

// request has the placeholder in X-Key, and headers as names and values.
func (r *rig) request(method, path string, body io.Reader, headers ...string) *http.Request {
	req := must(http.NewRequestWithContext(r.Context(), method, "https://api.example.com"+path, body))
	req.Header.Set("X-Key", placeholder)
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	return req
}

func (r *rig) do(req *http.Request) (*http.Response, string) {
	res := must(r.client.Do(req))
	defer res.Body.Close()
	return res, string(must(io.ReadAll(res.Body)))
}

func (r *rig) get(path string, headers ...string) (*http.Response, string) {
	return r.do(r.request("GET", path, nil, headers...))
}

// refused checks that the proxy has answered by itself, and has audited that.
func (r *rig) refused(res *http.Response, body string, status int, part string) {
	r.Helper()
	_, audited := r.seen()
	if res.StatusCode != status || !strings.Contains(body, part) || !strings.Contains(audited[len(audited)-1], part) ||
		strings.Contains(body+fmt.Sprint(audited), value) {
		r.Fatalf("got %d %q, and the audit has %q", res.StatusCode, body, audited)
	}
}

func basic(login string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(login)) }

func TestValuesGoIntoHeadersAndNowhereElse(t *testing.T) {
	inBothVersions(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Proto[:6], " ", string(must(io.ReadAll(r.Body))) == placeholder)
	}, func(r *rig) {
		res, body := r.do(r.request("POST", "/a%2Fb/"+placeholder+"?a;b="+placeholder, strings.NewReader(placeholder),
			"Authorization", basic("me:"+placeholder), "Cookie", "a="+placeholder+"; b="+Placeholder("other"), "X-Encoded", "Basic "+placeholder))
		r.equal(body, res.Proto[:6]+" true")
		r.equal(res.ProtoMajor == 2, r.transport.ForceAttemptHTTP2)
		received, audited := r.seen()
		got := received[0]
		r.equal(got.Host+got.RequestURI, "api.example.com/a%2Fb/"+placeholder+"?a;b="+placeholder)
		for name, want := range map[string]string{
			"X-Key": value, "Authorization": basic("me:" + value), "Cookie": "a=" + value + "; b=" + Placeholder("other"), "X-Encoded": "Basic " + value,
		} {
			r.equal(got.Header.Get(name), want)
		}
		r.equal(audited, []string{"token api.example.com:443 <nil>"})

		r.get("/", "X-Key", "mine", "Authorization", basic("me:mine"))
		received, audited = r.seen()
		r.equal([]any{received[0].Header.Get("Authorization"), len(audited)}, []any{basic("me:mine"), 0})
		res, body = r.get("/", "X-Many", strings.Repeat(placeholder, maxPlaceholders))
		r.refused(res, body, http.StatusRequestHeaderFieldsTooLarge, "placeholders")
	})
}

func TestARequestCannotBeLedElsewhere(t *testing.T) {
	inBothVersions(t, func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, "https://other.test/?key="+url.QueryEscape(r.Header.Get("X-Key")), http.StatusFound)
	}, func(r *rig) {
		res, _ := r.get("/", "X-Forwarded-Host", "other.test")
		received, _ := r.seen()
		r.equal([]any{res.Header.Get("Location"), len(received), received[0].Header["X-Forwarded-Host"]}, []any{"https://other.test/?key=" + placeholder, 1, []string{}})

		for _, host := range []string{"other.test", "www.example.com", "api.example.com:8443"} {
			req := r.request("GET", "/", nil)
			req.Host = host
			res, body := r.do(req)
			r.refused(res, body, http.StatusMisdirectedRequest, host)
		}
		_, err := r.client.Get("https://www.example.com/")
		received, audited := r.seen()
		if err == nil || len(received) > 0 || !strings.Contains(audited[0], `handshake names "www.example.com"`) {
			r.Fatalf("another name in the handshake: %v, %q", err, audited)
		}
	})
	r := newRig(t, false, http.NotFound)
	for request, status := range map[string]int{
		"GET https://other.test/ HTTP/1.1": 421, "GET a:https://other.test/ HTTP/1.1": 400, "CONNECT api.example.com:443 HTTP/1.1": 400,
		"GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c": 501,
	} {
		config := r.transport.TLSClientConfig.Clone()
		config.ServerName = "api.example.com"
		conn := tls.Client(must(r.transport.DialContext(t.Context(), "", "")), config)
		fmt.Fprintf(conn, "%s\r\nHost: api.example.com\r\nX-Key: %s\r\n\r\n", request, placeholder)
		r.equal(must(http.ReadResponse(bufio.NewReader(conn), nil)).StatusCode, status)
		received, _ := r.seen()
		r.equal(len(received), 0)
	}
}

func TestAServerThatCannotBeVerifiedGetsNothing(t *testing.T) {
	r := newRig(t, false, http.NotFound)
	r.proxy.cfg.roots = x509.NewCertPool()
	res, body := r.get("/")
	r.locked(func() { r.equal([]int{len(r.received), len(r.audited)}, []int{0, 1}) })
	r.refused(res, body, http.StatusBadGateway, "cannot verify api.example.com")
}

func echoing(w http.ResponseWriter, r *http.Request) {
	key, control := r.Header.Get("X-Key"), http.NewResponseController(w)
	switch r.URL.Path {
	case "/headers":
		w.Header().Set("Link", key)
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Trailer", "Announced")
		w.Header().Set("X-"+url.QueryEscape(key), "in a name")
		fmt.Fprint(w, r.Header.Get("Authorization"))
		w.Header().Set("Announced", key)
		w.Header().Set(http.TrailerPrefix+"Late", key)
	case "/split":
		for _, b := range []byte(key) {
			_, _ = w.Write([]byte{b})
			_ = control.Flush()
		}
	case "/sized":
		padding := must(strconv.Atoi(r.URL.RawQuery))
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(strings.Repeat(".", padding)+key))
	case "/encoded":
		w.Header().Set("Content-Encoding", r.URL.RawQuery)
		packed := gzip.NewWriter(w)
		fmt.Fprint(packed, key, " ", r.Header.Get("Accept-Encoding"))
		_ = packed.Close()
	case "/part":
		w.Header().Set("Content-Range", r.URL.RawQuery+" 0-3/20")
		w.WriteHeader(http.StatusPartialContent)
		fmt.Fprint(w, r.Header.Get("Range"))
	case "/cut":
		fmt.Fprint(w, "begun ", key[:len(key)-1])
		_ = control.Flush()
		panic(http.ErrAbortHandler)
	case "/garbage":
		conn, _, _ := control.Hijack()
		defer conn.Close()
		fmt.Fprint(conn, key, "\r\n\r\n")
	case "/stored":
		fmt.Fprint(w, value, " ", othersValue)
	default:
		fmt.Fprint(w, key)
	}
}

func TestEchoesGetThePlaceholderBack(t *testing.T) {
	inBothVersions(t, echoing, func(r *rig) {
		var hint string
		req := r.request("GET", "/headers", nil, "Authorization", basic("me:"+placeholder))
		res, body := r.do(req.WithContext(httptrace.WithClientTrace(r.Context(), &httptrace.ClientTrace{
			Got1xxResponse: func(_ int, header textproto.MIMEHeader) error { hint = header.Get("Link"); return nil },
		})))
		r.equal([]string{hint, res.Header.Get("Link"), res.Trailer.Get("Announced"), res.Trailer.Get("Late")}, slices.Repeat([]string{placeholder}, 4))
		r.equal(slices.Sorted(maps.Keys(res.Header)), []string{"Content-Type", "Date", "Link"})
		r.equal(body, basic("me:"+placeholder))

		_, body = r.get("/split")
		r.equal(body, placeholder)
		_, body = r.do(r.request("TRACE", "/", nil))
		r.equal(body, placeholder)
		for padding, length := range map[int]int{10: 10 + len(placeholder), 8*pieceSize - 3: -1} {
			res, body = r.get(fmt.Sprint("/sized?", padding), "Range", "bytes=12-15")
			r.equal([]any{res.StatusCode, res.ContentLength, res.Header["Accept-Ranges"]}, []any{200, length, []string{}})
			r.equal(body, strings.Repeat(".", padding)+placeholder)
		}
		res, _ = r.do(r.request("HEAD", "/sized?1000000", nil, "X-Key", ""))
		r.equal(res.ContentLength, 1000000)
		res, body = r.get("/encoded?gzip", "Accept-Encoding", "br, gzip")
		r.equal(body+res.Header.Get("Content-Encoding"), placeholder+" identity")
		_, body = r.get("/part?items", "Range", "items=0-3")
		r.equal(body, "items=0-3")

		res, body = r.get("/encoded?br")
		r.refused(res, body, http.StatusBadGateway, "Content-Encoding")
		res, body = r.get("/part?bytes")
		r.refused(res, body, http.StatusBadGateway, "range of bytes")
		if res, err := r.client.Do(r.request("GET", "/cut", nil)); err == nil {
			if begun, err := io.ReadAll(res.Body); err == nil || !strings.HasPrefix("begun ", string(begun)) {
				r.Fatalf("a reply that was cut short: %q, %v", begun, err)
			}
		}
	})
	r := newRig(t, false, echoing)
	res, body := r.get("/garbage")
	r.refused(res, body, http.StatusBadGateway, "did not answer in HTTPS")
}

func TestChangesHoldOnAnOpenConnection(t *testing.T) {
	r := newRig(t, false, echoing)
	sentWith := func(now ...secrets.Secret) string {
		r.locked(func() { r.secrets = now })
		_, body := r.get("/")
		r.equal(body, placeholder)
		received, _ := r.seen()
		return received[0].Header.Get("X-Key")
	}
	r.equal(sentWith(r.secrets...), value)
	r.equal(sentWith(bound("token", "rotated", "api.example.com")), "rotated")
	_, body := r.get("/stored")
	r.equal(body, placeholder+" "+othersValue) // this host cannot have the other, and must not test guesses at it
	r.seen()
	r.equal(sentWith(bound("token", "rotated", "api.example.com:8443")), placeholder)
	r.equal(sentWith(secrets.Secret{Name: "token", Value: "ordinary"}), placeholder)
	r.equal(sentWith(), placeholder)

	r.locked(func() { r.secrets = []secrets.Secret{{Name: "token", Err: errors.New("the secret token was removed")}} })
	res, body := r.get("/")
	r.refused(res, body, http.StatusServiceUnavailable, "token was removed")
}

func TestAnOutageOfTheStoreStopsOnlyTheHostsWithSecrets(t *testing.T) {
	r := newRig(t, false, echoing)
	covers := func(host string, port int) string { return fmt.Sprint(r.proxy.Covers(t.Context(), host, port)) }
	r.storeErr = errors.New("away")
	r.equal(covers("plain.test", 443), "false away")
	for _, r.storeErr = range []error{nil, r.storeErr} {
		r.equal([]string{covers("a.example.com", 443), covers("a.example.com", 80), covers("example.com", 443)}, "[true <nil> false <nil> false <nil>]")
	}
	res, body := r.get("/")
	r.refused(res, body, http.StatusServiceUnavailable, "cannot read the sandbox's secrets")
}

func TestWhatIsRememberedIsBounded(t *testing.T) {
	var e echoes
	present, to := bound("present", "stays", "a.test"), policy.Destination{Host: "a.test", Port: 443}
	for i := range 3 * maxOldValues {
		e.addValues([]secrets.Secret{present, bound("token", fmt.Sprint("value-", i), "a.test")})
		e.addLogin(to, fmt.Sprint("sent-", i), "given")
	}
	out, _ := e.scrubberFor(to, nil).scrub(nil, []byte("stays"), true)
	if len(e.values) != maxOldValues+2 || len(e.logins) != maxLogins || string(out) != Placeholder("present") {
		t.Fatalf("%d values, %d logins, and %q", len(e.values), len(e.logins), out)
	}
}

func TestBothDirectionsStream(t *testing.T) {
	inBothVersions(t, func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex()
		w.Header().Set("Content-Type", "text/event-stream")
		for lines := bufio.NewScanner(r.Body); control.Flush() == nil && lines.Scan(); {
			fmt.Fprintf(w, "data: %s %s\n", lines.Text(), r.Header.Get("X-Key"))
		}
	}, func(r *rig) {
		upload, send := io.Pipe()
		defer send.Close()
		res := must(r.client.Do(r.request("POST", "/", upload)))
		defer res.Body.Close()
		events := bufio.NewReader(res.Body)
		for i := range 3 { // each waits for the answer to the last
			fmt.Fprintln(send, i)
			r.equal(must(events.ReadString('\n')), fmt.Sprintf("data: %d %s\n", i, placeholder))
		}
	})
	inBothVersions(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, must(io.Copy(io.Discard, r.Body)))
	}, func(r *rig) {
		const size = 8 * requestWindow
		_, body := r.do(r.request("PUT", "/", io.MultiReader(bytes.NewReader(make([]byte, size))), "Expect", "100-continue"))
		r.equal(body, size)
	})
}

func TestAStreamThatPausesInAWordGoesOn(t *testing.T) {
	t.Parallel()
	goOn := make(chan struct{})
	r := newRig(t, true, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "word", value[:4])
		_ = http.NewResponseController(w).Flush()
		<-goOn
		fmt.Fprint(w, value[4:])
	})
	res := must(r.client.Do(r.request("GET", "/", nil)))
	defer res.Body.Close()
	first, err := io.ReadAll(io.LimitReader(res.Body, 4))
	close(goOn)
	r.equal([]any{string(first), err, string(must(io.ReadAll(res.Body)))}, []any{"word", nil, placeholder})
}

// net/http would log what a server sends on one.
func TestNoIdleHTTP1ConnectionIsKept(t *testing.T) {
	inBothVersions(t, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.RemoteAddr) }, func(r *rig) {
		_, first := r.get("/")
		res, second := r.get("/")
		r.equal([]any{first == second, res.Close}, []any{res.ProtoMajor == 2, false})
	})
}

func TestWebSocketsWorkWithoutEchoes(t *testing.T) {
	padding := strings.Repeat(".", 3*pieceSize-4)
	r := newRig(t, true, func(w http.ResponseWriter, r *http.Request) {
		key, ctx := r.Header.Get("X-Key"), r.Context()
		w.Header().Set("Echo", key)
		socket := must(websocket.Accept(w, r, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover}))
		_, greeting, _ := socket.Read(ctx)
		_ = socket.Write(ctx, websocket.MessageText, append(greeting, padding+key...))
		fragments := must(socket.Writer(ctx, websocket.MessageBinary))
		fmt.Fprint(fragments, key[:3])
		fmt.Fprint(fragments, key[3:])
		_ = fragments.Close()
		_ = socket.Close(websocket.StatusPolicyViolation, key)
	})
	ctx := t.Context()
	socket, res, err := websocket.Dial(ctx, "wss://api.example.com/", &websocket.DialOptions{
		HTTPClient: r.client, HTTPHeader: http.Header{"X-Key": {placeholder}}, CompressionMode: websocket.CompressionContextTakeover,
	})
	r.equal(err, nil)
	defer socket.CloseNow()
	socket.SetReadLimit(-1)
	r.equal(res.Header.Get("Echo"), placeholder)
	r.equal(socket.Write(ctx, websocket.MessageText, []byte("hi")), nil)
	for _, want := range []string{"MessageText hi" + padding + placeholder, "MessageBinary " + placeholder} {
		kind, message, _ := socket.Read(ctx)
		r.equal(kind.String()+" "+string(message), want)
	}
	_, _, err = socket.Read(ctx)
	closed, _ := errors.AsType[websocket.CloseError](err)
	received, _ := r.seen()
	r.equal([]string{closed.Reason, received[0].Header.Get("X-Key")}, []string{placeholder, value})
}

func FuzzWebSocketFrames(f *testing.F) {
	f.Add([]byte("\x01\x03sec\x89\x06secret\x80\x7e\x00\x03ret"))
	f.Add([]byte("\x82\x7f\xff\xff\xff\xff\xff\xff\xff\xffsecret"))
	s := scrubberOf("secret")
	read := func(frames []byte) []byte {
		out, _ := io.ReadAll(newScrubbedSocket(struct {
			io.Reader
			io.WriteCloser
		}{Reader: bytes.NewReader(frames)}, func() *scrubber { return s }))
		return out
	}
	f.Fuzz(func(t *testing.T, frames []byte) {
		out, mark := read(frames), []byte("PLACEHOLDER")
		if bytes.Count(read(out), mark) > bytes.Count(out, mark) {
			t.Fatalf("%q became %q, which still has an echo", frames, out)
		}
	})
}

func TestAJobKeepsTheBundlesThatItNames(t *testing.T) {
	env := map[string]string{"SSL_CERT_FILE": "/company.pem", "PIP_CERT": "/company.pem", "REQUESTS_CA_BUNDLE": "certs"}
	variables := must(must(NewAuthority()).TrustVariables(env, "/work", func(call proto.Trust) (proto.Trusted, error) {
		if !slices.Equal(call.Files, []string{"/company.pem", "/work/certs"}) || bytes.Contains(call.Certificate, []byte("PRIVATE")) {
			t.Errorf("the guest is sent %q", call)
		}
		return proto.Trusted{Bundle: "bundle", Extra: "extra", Unread: call.Files[1:]}, nil
	}))
	if variables["SSL_CERT_FILE"] != "bundle" || variables["NODE_EXTRA_CA_CERTS"] != "extra" || variables["REQUESTS_CA_BUNDLE"] != "" {
		t.Fatal(variables)
	}
}

func TestARuleSetsHeadersThatTheGuestCannotDropOrRead(t *testing.T) {
	const ruled = "from-the-rule"
	r := newRig(t, false, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header["X-Rule"]) })
	var ruleErr error
	r.secrets = nil
	r.proxy.cfg.HasHeaders = func(host string, _ int) bool { return host == "api.example.com" }
	r.proxy.cfg.Headers = func(_ context.Context, host string, _ int) (_ secrets.Headers, err error) {
		r.locked(func() { err = ruleErr })
		return secrets.Headers{Header: http.Header{"X-Rule": {"is " + ruled}}, Secrets: []secrets.Secret{bound("ruled", ruled, host)}}, err
	}
	r.equal([]bool{must(r.proxy.Covers(t.Context(), "api.example.com", 443)), must(r.proxy.Covers(t.Context(), "other.test", 443))}, []bool{true, false})
	_, body := r.get("/", "X-Rule", "the guest's", "Connection", "X-Rule")
	received, audited := r.seen()
	r.equal([]any{body, received[0].Header["X-Rule"], audited}, []any{"[is " + Placeholder("ruled") + "]", "[is " + ruled + "]", "[ruled api.example.com:443 <nil>]"})

	r.locked(func() { ruleErr = errors.New("the secret is gone") })
	res, body := r.get("/")
	r.refused(res, body, http.StatusServiceUnavailable, "the secret is gone")
}
