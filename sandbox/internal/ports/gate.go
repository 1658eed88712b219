// Package ports serves one port of a guest on a port of the host. It passes
// HTTP and upgraded connections through, and keeps their tokens back.
package ports

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"wsfs/client"
)

const (
	maxClients = 512
	maxHeaders = 64 << 10

	headerLimit = 10 * time.Second
	stallLimit  = time.Minute // for one read of a body, one write, or the next request
)

// Config is what a gate serves.
type Config struct {
	Key    []byte      // signs its tokens
	Public func() bool // reports whether no token is needed
	TLS    *tls.Config // nil for plain HTTP
	Log    *slog.Logger

	// Dial connects to the guest for one request that was let in. The message of an
	// *Error is shown to the client, and that of any other is not.
	Dial func(context.Context) (io.ReadWriteCloser, error)
	// Denied is told of each request that was not let in.
	Denied func(remote string, why error)

	stall time.Duration // stallLimit if zero
}

// Error is a reply that the gate gives in the guest's place.
type Error struct {
	Status  int
	Message string
}

func (e *Error) Error() string { return e.Message }

// Gate is a port that is being served.
type Gate struct {
	cfg     Config
	cookie  string
	proxy   httputil.ReverseProxy
	server  http.Server
	cancel  context.CancelFunc
	serving sync.WaitGroup
}

// Serve takes a TCP listener over.
func Serve(listener net.Listener, cfg Config) *Gate {
	cfg.stall = cmp.Or(cfg.stall, stallLimit)
	ctx, cancel := context.WithCancel(context.Background())
	g := &Gate{cfg: cfg, cancel: cancel, cookie: cookiePrefix + strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)}
	// Clients and guests decide how much there is of this, and what it says.
	quiet := slog.NewLogLogger(slog.DiscardHandler, slog.LevelDebug)
	g.proxy = httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", "guest"
			r.Out.URL.RawQuery, _ = takeToken(r.In.URL.RawQuery)
			r.SetXForwarded()
			scrub(r.Out.Header)
		},
		ModifyResponse: func(r *http.Response) error {
			r.Header["Set-Cookie"] = slices.DeleteFunc(r.Header["Set-Cookie"], isOurCookie)
			return nil
		},
		Transport: &http.Transport{
			DialContext: func(context.Context, string, string) (net.Conn, error) {
				conn, err := cfg.Dial(ctx)
				if err != nil {
					return nil, err
				}
				return guestConn{conn}, nil
			},
			// An idle connection would keep the sandbox awake, and a server with one thread busy.
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxHeaders,
		},
		FlushInterval: -1, ErrorLog: quiet, ErrorHandler: g.fail,
	}
	g.server = http.Server{
		Handler: g, BaseContext: func(net.Listener) context.Context { return ctx }, ErrorLog: quiet,
		ReadHeaderTimeout: min(headerLimit, cfg.stall), IdleTimeout: cfg.stall, MaxHeaderBytes: maxHeaders,
	}
	if listener = netutil.LimitListener(impatientListener{listener, cfg.stall}, maxClients); cfg.TLS != nil {
		listener = tls.NewListener(listener, cfg.TLS)
	}
	g.serving.Go(func() {
		if err := g.server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			cfg.Log.Error("an exposed port has stopped listening", "error", err)
		}
	})
	return g
}

// Close frees the port, and cuts every connection.
func (g *Gate) Close() {
	g.cancel()
	_ = g.server.Close()
	g.serving.Wait()
}

func (g *Gate) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.ContentLength != 0 {
		body := &impatientBody{ReadCloser: r.Body, control: http.NewResponseController(w), stall: g.cfg.stall}
		body.renew() // the server reads what nobody else does
		r = r.WithContext(r.Context())
		r.Body = body
	}
	if g.cfg.Public() || g.admit(w, r) {
		g.proxy.ServeHTTP(w, r)
	}
}

// admit reports whether a request is for the guest, and otherwise answers it.
func (g *Gate) admit(w http.ResponseWriter, r *http.Request) bool {
	rest, inQuery := takeToken(r.URL.RawQuery)
	token := cmp.Or(inQuery, r.Header.Get(client.PortTokenHeader))
	expires, err := checkToken(g.cfg.Key, token)
	if token == "" {
		// Another port's page may have planted one of the same name.
		for _, cookie := range r.CookiesNamed(g.cookie) {
			if _, err = checkToken(g.cfg.Key, cookie.Value); err == nil {
				break
			}
		}
		if err == nil && foreign(r) {
			err = errForeign
		}
	}
	if err != nil {
		g.cfg.Denied(r.RemoteAddr, err)
		refuse(w, &Error{http.StatusUnauthorized, err.Error()})
		return false
	} else if inQuery == "" {
		return true
	}
	http.SetCookie(w, &http.Cookie{
		Name: g.cookie, Value: token, Path: "/", MaxAge: int(time.Until(expires).Seconds()) + 1,
		HttpOnly: true, Secure: r.TLS != nil, SameSite: http.SameSiteLaxMode,
	})
	if !navigates(r) {
		return true
	}
	// The guest's scripts could read the token from the page's address.
	w.Header().Set("Location", (&url.URL{Host: r.Host, Path: r.URL.Path, RawPath: r.URL.RawPath, RawQuery: rest}).String())
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(http.StatusSeeOther)
	return false
}

func (g *Gate) fail(w http.ResponseWriter, _ *http.Request, err error) {
	known, ok := errors.AsType[*Error](err)
	if !ok {
		known = &Error{http.StatusBadGateway, "the sandbox broke the connection off, or did not answer in HTTP"}
	}
	refuse(w, known)
}

func refuse(w http.ResponseWriter, e *Error) {
	w.Header().Set("Connection", "close")
	w.Header().Set("Cache-Control", "no-store")
	http.Error(w, fmt.Sprint("snapd: ", e.Message), e.Status)
}
