package ports

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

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

// serve returns the address of a proxy before guest, and the query of a token.
func serve(t *testing.T, cfg proxyConfig, guest http.HandlerFunc) (address, query string) {
	behind := httptest.NewServer(guest)
	t.Cleanup(behind.Close)
	cfg.Key, cfg.Public, cfg.Log, cfg.Denied = key, func() bool { return false }, slog.Default(), func(string, error) {}
	cfg.Dial = func(context.Context) (io.ReadWriteCloser, error) {
		return net.Dial("tcp", behind.Listener.Addr().String())
	}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(serveProxy(listener, cfg).Close)
	return listener.Addr().String(), tokenParameter + "=" + makeToken(key, time.Now().Add(time.Hour))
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
	address, query := serve(t, proxyConfig{}, func(w http.ResponseWriter, r *http.Request) {
		_, port, _ := net.SplitHostPort(r.Host)
		w.Header()["Set-Cookie"] = []string{cookiePrefix + port + "=planted; Path=/", "own=1; Path=/"}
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
	if reply, _ := get(&http.Client{}, site, tokenHeader, token); reply.StatusCode != http.StatusOK {
		t.Errorf("the header got %s", reply.Status)
	}
}

func TestStreamsAndWebSocketsPassOverTLS(t *testing.T) {
	certified := httptest.NewTLSServer(nil)
	defer certified.Close()
	address, query := serve(t, proxyConfig{TLS: certified.TLS}, func(w http.ResponseWriter, r *http.Request) {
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
	address, query := serve(t, proxyConfig{stall: stall}, func(w http.ResponseWriter, r *http.Request) {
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
	send := func(text string) net.Conn {
		conn := must(net.Dial("tcp", address))
		t.Cleanup(func() { _ = conn.Close() })
		must(0, conn.SetDeadline(time.Now().Add(patience)))
		must(io.WriteString(conn, text))
		return conn
	}
	const post = " HTTP/1.1\r\nHost: h\r\nContent-Length: 4\r\n\r\n"
	send("GET /endless?" + query + " HTTP/1.1\r\nHost: h\r\n\r\n")
	whole := send("POST /?" + query + post + "body")
	for i, conn := range []net.Conn{send("GET / HT"), send("POST /" + post), send("POST /?" + query + post + "b")} {
		if _, err := io.ReadAll(conn); err != nil {
			t.Errorf("slow client %d: %v", i, err)
		}
	}
	if got, err := io.ReadAll(whole); !strings.HasSuffix(string(got), "body") {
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
