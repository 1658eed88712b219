package testenv

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/signer"
)

// Fault says which requests a Proxy disturbs, and how.
type Fault struct {
	Method string // empty for any
	Path   string // a part of the path or the query; empty for any
	Skip   int    // matching requests to let through first
	Times  int    // matching requests to disturb after those; zero for all

	Latency          time.Duration // before the request is passed on
	BytesPerSecond   int64         // a slow link, shared by the bodies of all matching requests and replies
	Buffer           bool          // first take the request's whole body at full speed, as nginx does
	Down             bool          // drop the connection without passing the request on
	Status           int           // answer with this status without passing the request on
	CutReply         bool          // drop the connection halfway through the reply's body
	LoseReply        bool          // pass the request on, then drop the connection
	IgnoreConditions bool          // remove If-Match and If-None-Match
	IgnoreHeader     string        // remove this header
	CheckEarly       string        // check this condition header before the Latency, and then write without it
}

// Proxy is a loopback HTTP proxy that disturbs the requests to a bucket.
type Proxy struct {
	Env *Env // the same bucket, reached through the proxy

	target    *url.URL
	server    *http.Server
	transport *http.Transport
	served    chan struct{}

	mu       sync.Mutex // guards the fields below and those of the rules
	rules    []*rule
	requests map[request]int
	rounds   int // the longest chain of requests that have ended
}

type request struct{ method, uri string }

func (r request) matches(method, path string) bool {
	return (method == "" || method == r.method) && strings.Contains(r.uri, path)
}

type rule struct {
	Fault
	seen int
	free time.Time // when the capped link will have carried what it was given
}

// NewProxy starts a proxy that passes everything on until Set is called.
func NewProxy(env *Env) (*Proxy, error) {
	target, err := url.Parse(env.Config.Endpoint)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	through := *env
	through.Config.Endpoint = "http://" + listener.Addr().String()
	p := &Proxy{
		Env:       &through,
		target:    target,
		transport: &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true},
		served:    make(chan struct{}),
		requests:  map[request]int{},
	}
	p.server = &http.Server{Handler: http.HandlerFunc(p.serve), ReadHeaderTimeout: time.Minute, ConnState: limitBuffer}
	go func() {
		defer close(p.served)
		_ = p.server.Serve(listener) // until Close
	}()
	return p, nil
}

// limitBuffer keeps the kernel from accepting megabytes on the proxy's behalf.
// Like a real link, a capped proxy then acknowledges bytes as it carries them.
func limitBuffer(conn net.Conn, state http.ConnState) {
	if state == http.StateNew {
		_ = conn.(*net.TCPConn).SetReadBuffer(128 << 10) // fails only on a closed connection
	}
}

// Close drops all connections. The port then refuses new ones.
func (p *Proxy) Close() {
	_ = p.server.Close()
	<-p.served
	p.transport.CloseIdleConnections()
}

// Set replaces the faults for the requests to come; with none, the proxy is
// healthy again. A request gets the first fault that applies to it.
func (p *Proxy) Set(faults ...Fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.rules = nil
	for _, f := range faults {
		p.rules = append(p.rules, &rule{Fault: f})
	}
}

// Count returns how many requests have arrived that match, as in a Fault.
func (p *Proxy) Count(method, path string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	total := 0
	for r, n := range p.requests {
		if r.matches(method, path) {
			total += n
		}
	}
	return total
}

// ResetCounts forgets the requests so far.
func (p *Proxy) ResetCounts() {
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.requests)
	p.rounds = 0
}

// Rounds returns the length of the longest chain of requests in which each began after the one
// before had ended. Nobody can have waited for more round trips than that.
func (p *Proxy) Rounds() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.rounds
}

func (p *Proxy) endRound(round int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// A round that began before ResetCounts does not count.
	if round == p.rounds+1 {
		p.rounds = round
	}
}

// admit counts a request and chooses its rule.
func (p *Proxy) admit(r request) *rule {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.requests[r]++
	for _, rule := range p.rules {
		if !r.matches(rule.Method, rule.Path) {
			continue
		}
		if rule.seen++; rule.seen > rule.Skip && (rule.Times == 0 || rule.seen <= rule.Skip+rule.Times) {
			return rule
		}
	}
	return &rule{}
}

// drop ends a handler and its connection.
func drop() { panic(http.ErrAbortHandler) }

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) {
	rule := p.admit(request{r.Method, r.RequestURI})
	defer p.endRound(p.Rounds() + 1)
	if rule.Buffer {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			drop()
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
	}
	if rule.CheckEarly != "" && r.Header.Get(rule.CheckEarly) != "" && !p.holds(r, rule.CheckEarly) {
		_, _ = io.Copy(io.Discard, r.Body)
		refuse(w, http.StatusPreconditionFailed)
		return
	}
	if wait(r.Context(), rule.Latency) != nil || rule.Down {
		drop()
	}
	if rule.Status != 0 {
		_, _ = io.Copy(io.Discard, p.throttle(r.Context(), r.Body, rule)) // or the client might see a reset instead
		refuse(w, rule.Status)
		return
	}

	resp, err := p.transport.RoundTrip(p.outgoing(r, rule))
	if err != nil {
		drop()
	}
	defer resp.Body.Close()
	if rule.LoseReply {
		_, _ = io.Copy(io.Discard, resp.Body)
		drop()
	}
	maps.Copy(w.Header(), resp.Header)
	w.Header().Del("Connection")
	w.WriteHeader(resp.StatusCode)
	body := p.throttle(r.Context(), resp.Body, rule)
	if rule.CutReply {
		if n, _ := io.CopyN(w, body, resp.ContentLength/2); n > 0 {
			_ = http.NewResponseController(w).Flush()
		}
		drop()
	}
	if _, err := io.Copy(w, body); err != nil {
		drop()
	}
}

// holds reports whether a request's If-Match or If-None-Match holds at this moment.
func (p *Proxy) holds(r *http.Request, header string) bool {
	bucket, key, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	object, err := p.Env.Client.StatObject(r.Context(), bucket, key, minio.StatObjectOptions{})
	if header == "If-None-Match" {
		return err != nil
	}
	return err == nil && r.Header.Get(header) == `"`+object.ETag+`"`
}

// outgoing keeps the Host header, which the signature covers.
func (p *Proxy) outgoing(r *http.Request, rule *rule) *http.Request {
	out := r.Clone(r.Context())
	out.RequestURI = ""
	out.URL.Scheme, out.URL.Host = p.target.Scheme, p.target.Host
	// MinIO hangs up unannounced after refusing a conditional write. Reusing that
	// connection would inject a fault that nobody asked for.
	out.Close = r.Method == http.MethodPut && r.Header.Get("If-Match")+r.Header.Get("If-None-Match") != ""
	if r.ContentLength != 0 {
		out.Body = io.NopCloser(p.throttle(r.Context(), r.Body, rule))
	}
	ignored := []string{rule.IgnoreHeader, rule.CheckEarly}
	if rule.IgnoreConditions {
		ignored = append(ignored, "If-Match", "If-None-Match")
	}
	if !slices.ContainsFunc(ignored, func(name string) bool { return out.Header.Get(name) != "" }) {
		return out
	}
	// The removed headers were signed, so the request must be signed anew.
	for _, name := range append(ignored, "Authorization", "Content-Length") {
		out.Header.Del(name)
	}
	cfg := p.Env.Config
	return signer.SignV4(*out, cfg.Keys.AccessKey, cfg.Keys.SecretKey, cfg.Keys.SessionToken, cfg.Region)
}

var errorCodes = map[int]string{
	http.StatusForbidden:           "AccessDenied",
	http.StatusConflict:            "ConditionalRequestConflict",
	http.StatusInternalServerError: "InternalError",
	http.StatusServiceUnavailable:  "SlowDown",
}

func refuse(w http.ResponseWriter, status int) {
	code, ok := errorCodes[status]
	if !ok {
		code = strings.ReplaceAll(http.StatusText(status), " ", "")
	}
	w.Header().Set("Content-Type", "application/xml")
	w.WriteHeader(status)
	fmt.Fprintf(w, "<Error><Code>%s</Code><Message>injected by the test proxy</Message></Error>", code)
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func (p *Proxy) throttle(ctx context.Context, r io.Reader, rule *rule) io.Reader {
	if rule.BytesPerSecond == 0 {
		return r
	}
	// Oversleeping by up to this much is made up for, which keeps high rates exact.
	const slack = 10 * time.Millisecond
	return readerFunc(func(buf []byte) (int, error) {
		// Short turns let a small request through between the large ones.
		n, err := r.Read(buf[:min(int64(len(buf)), rule.BytesPerSecond/100+1)])
		p.mu.Lock()
		if earliest := time.Now().Add(-slack); rule.free.Before(earliest) {
			rule.free = earliest
		}
		rule.free = rule.free.Add(time.Duration(n) * time.Second / time.Duration(rule.BytesPerSecond))
		delay := time.Until(rule.free)
		p.mu.Unlock()
		if err := wait(ctx, delay); err != nil {
			return 0, err
		}
		return n, err
	})
}

func wait(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		return nil
	}
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
