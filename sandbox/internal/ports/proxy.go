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
)

const (
	maxClients = 512
	maxHeaders = 64 << 10

	headerLimit = 10 * time.Second
	stallLimit  = time.Minute // for one read of a body, one write, or the next request
)

// proxyConfig is what a proxy serves.
type proxyConfig struct {
	Key    []byte      // signs its tokens
	Public func() bool // reports whether no token is needed
	TLS    *tls.Config // nil for plain HTTP
	Log    *slog.Logger

	// Dial connects to the guest for one request that was let in. The message of an
	// *refusal is shown to the client, and that of any other is not.
	Dial func(context.Context) (io.ReadWriteCloser, error)
	// Denied is told of each request that was not let in.
	Denied func(remote string, why error)

	stall time.Duration // stallLimit if zero
}

// refusal is a reply that the proxy gives in the guest's place.
type refusal struct {
	Status  int
	Message string
}

func (e *refusal) Error() string { return e.Message }

// proxy serves one port of a guest on a port of the host. It passes HTTP and upgraded
// connections through, and removes their tokens.
type proxy struct {
	cfg     proxyConfig
	cookie  string
	reverse httputil.ReverseProxy
	server  http.Server
	cancel  context.CancelFunc
	serving sync.WaitGroup
}

// serveProxy takes a TCP listener over.
func serveProxy(listener net.Listener, cfg proxyConfig) *proxy {
	cfg.stall = cmp.Or(cfg.stall, stallLimit)
	ctx, cancel := context.WithCancel(context.Background())
	p := &proxy{cfg: cfg, cancel: cancel, cookie: cookiePrefix + strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)}
	// Clients and guests decide how much there is of this, and what it says.
	quiet := slog.NewLogLogger(slog.DiscardHandler, slog.LevelDebug)
	p.reverse = httputil.ReverseProxy{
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
		FlushInterval: -1, ErrorLog: quiet, ErrorHandler: p.fail,
	}
	p.server = http.Server{
		Handler: p, BaseContext: func(net.Listener) context.Context { return ctx }, ErrorLog: quiet,
		ReadHeaderTimeout: min(headerLimit, cfg.stall), IdleTimeout: cfg.stall, MaxHeaderBytes: maxHeaders,
	}
	if listener = netutil.LimitListener(impatientListener{listener, cfg.stall}, maxClients); cfg.TLS != nil {
		listener = tls.NewListener(listener, cfg.TLS)
	}
	p.serving.Go(func() {
		if err := p.server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			cfg.Log.Error("an exposed port has stopped listening", "error", err)
		}
	})
	return p
}

// Close frees the port, and cuts every connection.
func (p *proxy) Close() {
	p.cancel()
	_ = p.server.Close()
	p.serving.Wait()
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.ContentLength != 0 {
		body := &impatientBody{ReadCloser: r.Body, control: http.NewResponseController(w), stall: p.cfg.stall}
		body.renew() // the server reads what nobody else does
		r = r.WithContext(r.Context())
		r.Body = body
	}
	if p.cfg.Public() || p.admit(w, r) {
		p.reverse.ServeHTTP(w, r)
	}
}

// admit reports whether a request is for the guest, and otherwise answers it.
func (p *proxy) admit(w http.ResponseWriter, r *http.Request) bool {
	rest, inQuery := takeToken(r.URL.RawQuery)
	token := cmp.Or(inQuery, r.Header.Get(tokenHeader))
	expires, err := checkToken(p.cfg.Key, token)
	if token == "" {
		// Another port's page may have planted one of the same name.
		for _, cookie := range r.CookiesNamed(p.cookie) {
			if _, err = checkToken(p.cfg.Key, cookie.Value); err == nil {
				break
			}
		}
		if err == nil && foreign(r) {
			err = errForeign
		}
	}
	if err != nil {
		p.cfg.Denied(r.RemoteAddr, err)
		refuse(w, &refusal{http.StatusUnauthorized, err.Error()})
		return false
	} else if inQuery == "" {
		return true
	}
	http.SetCookie(w, &http.Cookie{
		Name: p.cookie, Value: token, Path: "/", MaxAge: int(time.Until(expires).Seconds()) + 1,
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

func (p *proxy) fail(w http.ResponseWriter, _ *http.Request, err error) {
	known, ok := errors.AsType[*refusal](err)
	if !ok {
		known = &refusal{http.StatusBadGateway, "the sandbox broke the connection off, or did not answer in HTTP"}
	}
	refuse(w, known)
}

func refuse(w http.ResponseWriter, e *refusal) {
	w.Header().Set("Connection", "close")
	w.Header().Set("Cache-Control", "no-store")
	http.Error(w, fmt.Sprint("snapd: ", e.Message), e.Status)
}
