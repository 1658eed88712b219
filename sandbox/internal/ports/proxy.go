package ports

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

const maxHeaders = 64 << 10

// quiet discards what clients and guests can make package http log.
var quiet = slog.NewLogLogger(slog.DiscardHandler, slog.LevelDebug)

// passToGuest passes one request or upgraded connection through, without its tokens. If it returns an
// error, the client still needs an answer.
func passToGuest(w http.ResponseWriter, r *http.Request, at entrance, tokenHeaders []string, conn io.ReadWriteCloser) (err error) {
	guest := &transportConn{ReadWriteCloser: conn}
	proxy := httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", "guest"
			r.Out.URL.RawQuery, _ = takeToken(r.In.URL.RawQuery)
			if r.SetXForwarded(); at.secure {
				r.Out.Header.Set("X-Forwarded-Proto", "https")
			}
			scrub(r.Out.Header, tokenHeaders)
		},
		ModifyResponse: func(r *http.Response) error {
			r.Header["Set-Cookie"] = slices.DeleteFunc(r.Header["Set-Cookie"], isOurCookie)
			if slices.ContainsFunc(r.Header["Clear-Site-Data"], clearsCookies) {
				r.Header.Del("Clear-Site-Data")
			}
			if at.named {
				keepToOwnHost(r.Header)
			}
			return nil
		},
		Transport: withoutInterimReplies{&http.Transport{
			DialContext: func(context.Context, string, string) (net.Conn, error) { return guest, nil },
			// An idle connection would keep the sandbox awake, and a server with one thread busy.
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxHeaders,
		}},
		FlushInterval: -1, ErrorLog: quiet,
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) {
			if err = errNoAnswer; guest.answered.Load() {
				err = errNotHTTP
			}
		},
	}
	proxy.ServeHTTP(w, r)
	return err
}

// withoutInterimReplies drops a guest's replies of status 1xx, but for an upgrade. ReverseProxy would pass on
// any number of them, with headers that ModifyResponse never sees, and would forget our own cookie.
type withoutInterimReplies struct{ http.RoundTripper }

func (t withoutInterimReplies) RoundTrip(r *http.Request) (*http.Response, error) {
	if trace := httptrace.ContextClientTrace(r.Context()); trace != nil {
		trace.Got1xxResponse = nil
	}
	return t.RoundTripper.RoundTrip(r)
}

// clearsCookies reports whether a Clear-Site-Data would take the cookies of the host's other ports too.
func clearsCookies(value string) bool {
	return strings.Contains(strings.ToLower(value), "cookies") || strings.Contains(value, "*")
}

// keepToOwnHost takes from a reply what would change the cookies of the other names in the domain.
func keepToOwnHost(h http.Header) {
	for i, cookie := range h["Set-Cookie"] {
		parts := strings.Split(cookie, ";")
		attributes := slices.DeleteFunc(parts[1:], func(attribute string) bool {
			name, _, _ := strings.Cut(attribute, "=")
			return strings.EqualFold(strings.TrimSpace(name), "Domain")
		})
		h["Set-Cookie"][i] = strings.Join(parts[:1+len(attributes)], ";")
	}
	h.Del("Clear-Site-Data")
}

// transportConn is as much of a net.Conn as http.Transport uses.
type transportConn struct {
	io.ReadWriteCloser
	answered atomic.Bool
}

func (c *transportConn) Read(p []byte) (int, error) {
	n, err := c.ReadWriteCloser.Read(p)
	if n > 0 {
		c.answered.Store(true)
	}
	return n, err
}

func (*transportConn) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (*transportConn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (*transportConn) SetDeadline(time.Time) error      { return errors.ErrUnsupported }
func (*transportConn) SetReadDeadline(time.Time) error  { return errors.ErrUnsupported }
func (*transportConn) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }
