package bucketfs

import (
	"bytes"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"sync"
	"sync/atomic"
	"testing"

	"wsfs/internal/testenv"
)

// The moments at which a server can die.
const (
	beforeStep  = "before a step of the recovery log"
	afterStep   = "after a step of the recovery log"
	beforeWrite = "before a write to the bucket"
	afterWrite  = "after a write to the bucket"
	beforeReply = "before a reply"
)

// mortal is a kernel whose servers die. A server's successor gets a copy of its
// directory as of that moment, and from then on nobody hears from it.
type mortal struct {
	*kernel
	outsider
	unique uint64
	life   *life
	deaths map[string]int

	mu      sync.Mutex
	fatal   func(moment string) bool
	written map[string]int // how often each object was made, since the last request

	forwarding sync.Mutex // held while the bucket has a request
	meanwhile  func()     // runs once, between a death and the adoption
	intercept  func(*http.Request)
}

type life struct {
	conn   atomic.Pointer[Conn]
	server *httptest.Server
	dir    string
	next   atomic.Pointer[string] // the successor's directory, once it is dead
}

func newMortal(t *testing.T) *mortal {
	m := &mortal{outsider: outsider{t, testenv.S3(t)}, deaths: map[string]int{}, written: map[string]int{}}
	m.kernel = &kernel{t: t, through: m.deliver}
	c, err := New(t.Context(), m.newLife(t.TempDir()))
	check(t, err)
	m.watch(c)
	t.Cleanup(m.bury)
	m.must(opInit, 0, words(7, 38, 1<<17, 0))
	return m
}

func (m *mortal) newLife(dir string) Options {
	t, l := m.outsider.t, &life{dir: dir}
	target, err := url.Parse(m.env.Config.Endpoint)
	check(t, err)
	forward := httputil.NewSingleHostReverseProxy(target)
	forward.ErrorLog = log.New(io.Discard, "", 0)
	l.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.forwarding.Lock()
		defer m.forwarding.Unlock()
		writes := r.Method != http.MethodGet && r.Method != http.MethodHead
		if writes && m.intercept != nil {
			m.intercept(r)
		}
		if l.next.Load() != nil || writes && m.passLocking(l, beforeWrite) {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		answer := httptest.NewRecorder()
		forward.ServeHTTP(answer, r)
		if whole := r.Method == http.MethodPut != r.URL.Query().Has("uploadId"); writes && whole && answer.Code == http.StatusOK {
			m.mu.Lock()
			m.written[r.URL.Path]++
			m.mu.Unlock()
		}
		if writes {
			m.passLocking(l, afterWrite)
		}
		for name, values := range answer.Header() {
			w.Header()[name] = values
		}
		w.WriteHeader(answer.Code)
		_, _ = w.Write(answer.Body.Bytes())
	}))
	m.life = l
	opts := options(t, m.env.Config)
	opts.Dir, opts.Config.Endpoint = dir, l.server.URL
	return opts
}

func (m *mortal) watch(c *Conn) {
	l := m.life
	c.mu.Lock()
	defer c.mu.Unlock()
	c.aroundStep = func(write func()) {
		m.pass(l, beforeStep)
		write()
		m.pass(l, afterStep)
	}
	m.Conn = c
	l.conn.Store(c)
}

// pass reports whether a server is dead after a moment. It expects state.mu to be held.
func (m *mortal) pass(l *life, moment string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if l.next.Load() != nil || m.fatal == nil || !m.fatal(moment) {
		return l.next.Load() != nil
	}
	m.deaths[moment]++
	next := m.outsider.t.TempDir()
	if err := os.CopyFS(next, os.DirFS(l.dir)); err != nil {
		m.outsider.t.Error(err)
	}
	if moment == beforeStep {
		steps, _ := os.ReadFile(filepath.Join(next, logName))
		_ = os.WriteFile(filepath.Join(next, logName), append(steps, `{"number":99999,"gone":[1]}`...), 0o600)
	}
	l.next.Store(&next)
	return true
}

func (m *mortal) passLocking(l *life, moment string) bool {
	c := l.conn.Load()
	if c == nil {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.log.changed {
		m.outsider.t.Error("a recorded field was changed outside state.update")
	}
	return m.pass(l, moment)
}

func (m *mortal) setFatal(fatal func(moment string) bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fatal = fatal
}

// dieOnce has the server die at the next such moment.
func (m *mortal) dieOnce(at string) {
	m.setFatal(func(moment string) bool {
		if moment == at {
			m.fatal = nil
		}
		return moment == at
	})
}

func (m *mortal) bury() {
	m.Close()
	m.life.server.Close()
}

func (m *mortal) adopt() {
	m.bury()
	if m.meanwhile != nil {
		m.meanwhile()
		m.meanwhile = nil
	}
	c, err := Adopt(m.outsider.t.Context(), m.newLife(*m.life.next.Load()))
	check(m.outsider.t, err)
	m.watch(c)
}

// deliver sends a request to one server after another, until one has answered it
// and come to rest.
func (m *mortal) deliver(request []byte, reply func([]byte)) {
	m.unique += 2
	m.mu.Lock()
	clear(m.written)
	m.mu.Unlock()
	for answered := false; ; m.adopt() {
		if l := m.life; !answered {
			numbered := bytes.Clone(request)
			order.PutUint64(numbered[8:], m.unique)
			m.Handle(numbered, func(b []byte) {
				if answered = !m.passLocking(l, beforeReply); answered {
					reply(append(append(bytes.Clone(b[:8]), request[8:16]...), b[16:]...))
				}
			})
		}
		if m.drain(); m.life.next.Load() == nil {
			break
		}
	}
	for key, count := range m.written {
		if count > 1 {
			m.outsider.t.Errorf("opcode %d wrote %s %d times", order.Uint32(request[4:]), key, count)
		}
	}
	checkLog(m.outsider.t, m.Conn)
}

// checkLog finds a change that was made without telling the recovery log.
func checkLog(t testing.TB, c *Conn) {
	t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	past, err := readLog(filepath.Join(c.opts.Dir, logName))
	check(t, err)
	if len(past.nodes) != len(c.nodes.byID) || len(past.handles) != len(c.handles.byID) || len(past.intents) != len(c.intents.byRequest) {
		t.Fatalf("the recovery log has %d nodes, %d handles and %d intents, not %d, %d and %d",
			len(past.nodes), len(past.handles), len(past.intents), len(c.nodes.byID), len(c.handles.byID), len(c.intents.byRequest))
	}
	for id, n := range c.nodes.byID {
		if got := past.nodes[id]; got != nil && got.Spool != nil {
			got.Size = n.Size // its file tells
		}
		if want := n.saved(); !reflect.DeepEqual(past.nodes[id], &want) {
			t.Fatalf("the recovery log has %+v, not %+v", past.nodes[id], want)
		}
	}
	for id, h := range c.handles.byID {
		got, want := past.handles[id], h.saved()
		if got.Listing != nil && got.Listing.First == want.Listing.First && len(got.Listing.Entries) == len(want.Listing.Entries) {
			got.Listing = want.Listing
		}
		if got != want {
			t.Fatalf("the recovery log has %+v, not %+v", got, want)
		}
	}
}
