package api

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

// Daemons of different releases exchange these, so they cannot change.
const (
	// daemonHeader names the daemon that a request is meant for, by its sign. In the
	// reply to a greeting it is that daemon's countersign.
	daemonHeader = "Snapd-Daemon"
	// callerHeader is the address from which a forwarded call first came.
	callerHeader = "Snapd-Caller"
)

// greetLimit is how long a daemon has to show that it is there.
const greetLimit = 5 * time.Second

// sign and countersign are a challenge and its response, by which greet recognises a daemon.
// Both are derived from its ID, which only those who can read the store know. Neither can be
// derived from the other.
func sign(id string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte("sign "+id))) }
func countersign(id string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte("countersign "+id)))
}

// ParseAdvertised reads the URL at which daemons reach another. Its error does not
// quote the text, which may hold a password.
func ParseAdvertised(text string) (*url.URL, error) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.User != nil ||
		u.Path != "" && u.Path != "/" || u.RawQuery != "" || u.Fragment != "" {
		return nil, errors.New("give http://HOST:PORT or https://HOST:PORT")
	}
	if ip, err := netip.ParseAddr(u.Hostname()); err == nil && ip.Unmap().IsUnspecified() {
		return nil, errors.New("give one address of this host, not all of them")
	}
	return &url.URL{Scheme: u.Scheme, Host: u.Host}, nil
}

// Why a holder is not even tried.
var (
	errNoURL     = errors.New("it advertises no address")
	errLoopback  = errors.New("it advertises a loopback address of another machine")
	errCleartext = errors.New("it advertises plain HTTP, over which a daemon with TLS sends no key")
)

// peers reaches other daemons, always directly: proxy variables are ignored.
type peers struct {
	near, far *http.Transport // for holders that share our loopback, and for others; far refuses loopback
	log       *slog.Logger
	forwarded atomic.Int64
}

func newPeers(log *slog.Logger) *peers {
	transport := func(control func(_, address string, _ syscall.RawConn) error) *http.Transport {
		// A host that dies during a call is noticed within 20 s.
		alive := net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 5 * time.Second, Count: 3}
		return &http.Transport{
			DialContext:         (&net.Dialer{Timeout: greetLimit, KeepAliveConfig: alive, Control: control}).DialContext,
			TLSClientConfig:     &tls.Config{MinVersion: tls.VersionTLS12},
			TLSHandshakeTimeout: greetLimit,
			MaxIdleConns:        256, MaxIdleConnsPerHost: 16, IdleConnTimeout: 30 * time.Second,
			ExpectContinueTimeout: time.Hour, // an upload waits for a pause or a resume that is under way
			DisableCompression:    true,
		}
	}
	return &peers{log: log, near: transport(nil), far: transport(func(_, address string, _ syscall.RawConn) error {
		if to, err := netip.ParseAddrPort(address); err != nil || to.Addr().IsLoopback() || to.Addr().Unmap().IsUnspecified() {
			return errLoopback
		}
		return nil
	})}
}

func (p *peers) transport(holder *model.HeldElsewhereError) *http.Transport {
	if holder.Near {
		return p.near
	}
	return p.far
}

// greet makes sure, before any key is sent, that the holder's address answers and is
// still that daemon's. frontDoor.probe answers it. A call may rightly take hours, so only
// the greeting has a timeout.
func (p *peers) greet(r *http.Request, holder *model.HeldElsewhereError) error {
	to, err := ParseAdvertised(holder.URL)
	if err != nil {
		return errNoURL
	} else if r.TLS != nil && to.Scheme != "https" {
		return errCleartext
	}
	ctx, cancel := context.WithTimeoutCause(r.Context(), greetLimit, fmt.Errorf("no answer within %v", greetLimit))
	defer cancel()
	greeting, err := http.NewRequestWithContext(ctx, http.MethodHead, to.String()+livePath, nil)
	if err != nil {
		return err
	}
	greeting.Header.Set(daemonHeader, sign(holder.Daemon))
	reply, err := p.transport(holder).RoundTrip(greeting)
	if errors.Is(err, errLoopback) {
		return errLoopback
	} else if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.Header.Get(daemonHeader) != countersign(holder.Daemon) {
		return errors.New("something else now answers at its address")
	}
	return nil
}

// unreachableError reports that a holder has not answered its greeting.
type unreachableError struct {
	holder *model.HeldElsewhereError
	cause  error
}

// notTried reports whether the holder's address is of no use to this daemon.
func (e *unreachableError) notTried() bool {
	return errors.Is(e.cause, errNoURL) || errors.Is(e.cause, errLoopback) || errors.Is(e.cause, errCleartext)
}

func (e *unreachableError) ErrorCode() errcode.Code {
	if e.notTried() {
		return errcode.Busy
	}
	return errcode.Unavailable
}

func (e *unreachableError) Error() string {
	where := fmt.Sprintf("sandbox %s is %s on host %q", e.holder.Sandbox, e.holder.State, e.holder.Host)
	ends := e.holder.Expires.Format(time.RFC3339)
	if e.notTried() {
		return fmt.Sprintf("%s, and the call cannot be passed on: %v; ask the daemon that holds it, "+
			"or give that an --advertise that the others can use; if it has died, its lease ends at %s", where, e.cause, ends)
	}
	return fmt.Sprintf("%s, whose daemon cannot be reached: %v; if that has died, its lease ends at %s, "+
		"and any daemon can then start the sandbox", where, e.cause, ends)
}

var errMoved = errors.New("the sandbox has moved")

// forward passes a call to a holder that has been greeted, and returns errAnswered once it has
// relayed the reply. It returns errMoved if that daemon no longer has the sandbox, and the call
// can be made again.
func (p *peers) forward(call *call, holder *model.HeldElsewhereError) error {
	to, err := ParseAdvertised(holder.URL)
	if err != nil {
		return err
	}
	request, r := call.forwardable, call.forwardable.r
	body := &relayedBody{src: r.Body, conn: http.NewResponseController(call), slow: request.slow}
	reply := &relayedReply{ResponseWriter: call, interim: http.Header{}}
	defer body.finish()
	if request.upload {
		_ = body.conn.SetReadDeadline(time.Time{}) // each read sets its own
	}
	proxy := httputil.ReverseProxy{
		Transport: p.transport(holder),
		ErrorLog:  slog.NewLogLogger(p.log.Handler(), slog.LevelDebug),
		Rewrite: func(pr *httputil.ProxyRequest) {
			out := pr.Out
			out.URL.Scheme, out.URL.Host, out.Host = to.Scheme, to.Host, ""
			out.Header.Set(daemonHeader, sign(holder.Daemon))
			out.Header.Set(callerHeader, r.RemoteAddr)
			if origin, err := url.Parse(out.Header.Get("Origin")); err == nil && origin.Host == r.Host {
				out.Header.Del("Origin") // a WebSocket's would look foreign there
			}
			out.Header.Del("Cookie") // a browser adds the session's even to a call with a key
			out.Header.Del("Expect")
			switch {
			case request.upload && out.Body != nil:
				// Nothing is read before the holder asks for it.
				out.Header.Set("Expect", "100-continue")
				out.Body = io.NopCloser(body)
			case len(request.body) > 0:
				out.Body, out.ContentLength, out.TransferEncoding = io.NopCloser(bytes.NewReader(request.body)), int64(len(request.body)), nil
			default:
				out.Body, out.ContentLength, out.TransferEncoding = nil, 0, nil
			}
		},
		ModifyResponse: func(answer *http.Response) error {
			if answer.StatusCode == http.StatusMisdirectedRequest {
				return errMoved
			}
			p.forwarded.Add(1)
			reply.begun, call.audited = true, true // the holder writes the audit entry
			keepInert(answer.Header, call.Header())
			clear(call.Header())
			if answer.Close && request.upload { // or the reply would wait for the rest of the upload
				call.Header().Set("Connection", "close")
			}
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failed error) { err = failed },
	}
	proxy.ServeHTTP(reply, r)
	switch {
	case err == nil || reply.begun:
		call.answered = true
		return errAnswered
	case errors.Is(err, errMoved) && !body.finish():
		return errMoved
	}
	return newProblem(client.CodeUnavailable, "the call to the daemon of sandbox %s on host %q broke off, and may have taken effect: %v",
		holder.Sandbox, holder.Host, err)
}

// relayedBody is an upload on its way to the holder. The transport reads it in a
// goroutine of its own, which may outlast the reply.
type relayedBody struct {
	src  io.Reader
	conn *http.ResponseController
	slow bool

	mu             sync.Mutex
	used, finished bool
}

func (b *relayedBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.finished {
		return 0, http.ErrBodyReadAfterClose
	}
	b.used = true
	if b.slow {
		return b.src.Read(p)
	}
	return readMoving(b.conn, b.src, p)
}

// finish ends the reading, and reports whether there has been any.
func (b *relayedBody) finish() (used bool) {
	for !b.mu.TryLock() {
		// A sender that is idle must not hold up the holder's reply.
		_ = b.conn.SetReadDeadline(time.Now())
		time.Sleep(time.Millisecond)
	}
	defer b.mu.Unlock()
	b.finished = true
	return b.used
}

// relayedReply is the holder's reply on its way to the caller.
type relayedReply struct {
	http.ResponseWriter
	interim http.Header // of the holder's "100 Continue", which is not for the caller
	begun   bool
}

func (r *relayedReply) Header() http.Header {
	if !r.begun {
		return r.interim
	}
	return r.ResponseWriter.Header()
}

func (r *relayedReply) WriteHeader(status int) {
	if status >= http.StatusOK {
		r.ResponseWriter.WriteHeader(status)
	}
}

func (r *relayedReply) Write(b []byte) (int, error) {
	if !isStream(r.Header()) {
		_ = http.NewResponseController(r.ResponseWriter).SetWriteDeadline(time.Now().Add(stallLimit))
	}
	return r.ResponseWriter.Write(b)
}

// Unwrap is for http.ResponseController.
func (r *relayedReply) Unwrap() http.ResponseWriter { return r.ResponseWriter }
