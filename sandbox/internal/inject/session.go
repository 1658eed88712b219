package inject

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/policy"
)

const (
	maxHeaders = 64 << 10 // bytes, of a request or a reply

	// These bound HTTP/2: the requests of one connection, and what is buffered of them and of each reply.
	maxStreams, maxFrame, requestWindow, replyWindow = 100, 16 << 10, 256 << 10, 1 << 20

	handshakeLimit = 30 * time.Second
	idleLimit      = 2 * time.Minute

	// freshLimit is how long a server is trusted to keep a connection on which nothing was sent.
	freshLimit = 5 * time.Second
)

// quiet is for net/http, whose messages quote what a guest or a server has sent.
var quiet = slog.NewLogLogger(slog.DiscardHandler, slog.LevelDebug)

// session is one connection of the guest.
type session struct {
	*Proxy
	to        policy.Destination
	transport *http.Transport
	scrubber  atomic.Pointer[scrubber]
}

// Serve ends TLS on a guest's connection to target, which is HOST:PORT, and forwards its requests
// until it or ctx ends. server is a connection to that target, and dial makes more. Serve closes them all.
func (p *Proxy) Serve(ctx context.Context, target string, guest, server net.Conn, dial func(context.Context) (net.Conn, error)) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer server.Close()
	defer guest.Close()
	defer context.AfterFunc(ctx, func() { _ = guest.Close() })()
	to, err := policy.ParseDestination(target)
	if err != nil {
		p.cfg.Audit(target, err)
		return
	}
	s := &session{Proxy: p, to: to}
	s.transport = s.newTransport(ctx, server, dial)
	defer s.transport.CloseIdleConnections()

	secure := tls.Server(&closingConn{guest, cancel}, &tls.Config{
		GetCertificate: s.certificate, NextProtos: []string{"h2", "http/1.1"}, SessionTicketsDisabled: true,
	})
	web := http.Server{
		Handler: s, BaseContext: func(net.Listener) context.Context { return ctx }, ErrorLog: quiet,
		MaxHeaderBytes: maxHeaders, IdleTimeout: idleLimit, DisableGeneralOptionsHandler: true,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams, MaxReadFrameSize: maxFrame,
			MaxReceiveBufferPerConnection: requestWindow, MaxReceiveBufferPerStream: requestWindow,
		},
	}
	_ = web.Serve(&oneListener{ctx: ctx, conn: secure}) // its error only says that ctx has ended
}

func (s *session) certificate(hello *tls.ClientHelloInfo) (certificate *tls.Certificate, err error) {
	var authority *Authority
	if hello.ServerName != "" && !s.isNamedBy(hello.ServerName) {
		err = errcode.Errorf(errcode.Forbidden, "the connection is to %s, but its TLS handshake names %.100q", s.to, hello.ServerName)
	} else if authority, err = s.cfg.Authority(); err == nil {
		certificate, err = authority.issue(s.to.Host)
	}
	if err != nil {
		s.cfg.Audit(s.to.String(), err)
	}
	return certificate, err
}

// isNamedBy reports whether HOST or HOST:PORT is where the session leads.
func (s *session) isNamedBy(name string) bool {
	named, err := policy.ParseDestination(name)
	return err == nil && named.Host == s.to.Host && (named.Port == 0 || named.Port == s.to.Port)
}

// address returns where the session leads, as HOST:PORT.
func (s *session) address() string { return net.JoinHostPort(s.to.Host, strconv.Itoa(s.to.Port)) }

// dialError is a failure to connect. Nothing was sent, so its text holds no secret.
type dialError struct{ error }

func (e dialError) Unwrap() error { return e.error }

// newTransport returns a transport that reaches only the session's server, and verifies it.
func (s *session) newTransport(ctx context.Context, first net.Conn, dial func(context.Context) (net.Conn, error)) *http.Transport {
	var taken atomic.Bool
	began := time.Now()
	return &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			if !taken.Swap(true) {
				if time.Since(began) < freshLimit {
					return first, nil
				}
				_ = first.Close()
			}
			conn, err := dial(ctx)
			if err != nil {
				return nil, dialError{err}
			}
			stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
			return &closingConn{conn, func() { stop() }}, nil
		},
		TLSClientConfig:     &tls.Config{ServerName: s.to.Host, RootCAs: s.cfg.roots, ClientSessionCache: tls.NewLRUClientSessionCache(1)},
		TLSHandshakeTimeout: handshakeLimit, ForceAttemptHTTP2: true, DisableCompression: true, MaxResponseHeaderBytes: maxHeaders,
		IdleConnTimeout: idleLimit, ExpectContinueTimeout: time.Second,
		// net/http logs what arrives on an idle HTTP/1 connection, which may be the end of an echo.
		// So none is kept. HTTP/2 has a pool of its own.
		MaxIdleConnsPerHost: -1,
		HTTP2:               &http.HTTP2Config{MaxReadFrameSize: maxFrame, MaxReceiveBufferPerStream: replyWindow},
	}
}

// closingConn also calls closed at each Close.
type closingConn struct {
	net.Conn
	closed func()
}

func (c *closingConn) Close() error {
	defer c.closed()
	return c.Conn.Close()
}

// oneListener hands out one connection, and then waits until ctx ends.
type oneListener struct {
	ctx   context.Context
	conn  net.Conn
	first sync.Once
}

func (l *oneListener) Accept() (conn net.Conn, _ error) {
	if l.first.Do(func() { conn = l.conn }); conn != nil {
		return conn, nil
	}
	<-l.ctx.Done()
	return nil, net.ErrClosed
}

func (l *oneListener) Close() error   { return nil }
func (l *oneListener) Addr() net.Addr { return l.conn.LocalAddr() }
