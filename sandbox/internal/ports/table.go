// Package ports serves the ports that guests expose. A sandbox's record says which those
// are, and a Table keeps this daemon's listeners in line with the records.
package ports

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	mrand "math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/atomicfile"
	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

const (
	savedFile   = "ports"
	savedFormat = 1
)

// savedTable is the content of savedFile, in the state directory.
type savedTable struct {
	Format    int      `json:"format"`
	Key       string   `json:"key"`       // the keys of the tokens are derived from it
	Sandboxes []string `json:"sandboxes"` // those whose records may name this daemon
}

// Config is what a Table needs.
type Config struct {
	Dir    *statedir.Dir
	Policy *policy.Live
	Audit  *audit.Log
	Log    *slog.Logger

	// Dial connects one request to a guest, and resumes its sandbox if need be. It returns
	// ErrGone if the record no longer has the exposure. Strangers can cause what it does,
	// so it writes to the audit log through the limiter.
	Dial func(ctx context.Context, sandbox string, e record.Exposure, limiter *audit.Limiter) (io.ReadWriteCloser, error)
}

// Table is the ports that this daemon listens on. Serve and Open need the sandbox's lock.
type Table struct {
	cfg    Config
	key    string
	tls    *tls.Config
	broken error // why no port can be served

	mu        sync.Mutex
	sandboxes map[string]*exposedSandbox
}

type exposedSandbox struct {
	name       string
	requests   *semaphore.Weighted
	audit      audit.Limiter
	lastLogged atomic.Int64         // the second of the last warning
	ports      map[string]*openPort // by the exposure's ID; guarded by Table.mu
}

type openPort struct {
	*proxy
	public atomic.Bool
}

// Load returns the table that the last daemon on the state directory left. It listens
// nowhere until Serve is called for each of its Sandboxes.
func Load(cfg Config) *Table {
	t := &Table{cfg: cfg, sandboxes: map[string]*exposedSandbox{}}
	if t.broken = t.load(); t.broken != nil {
		cfg.Log.Error("no port can be exposed", "error", t.broken)
	}
	return t
}

func (t *Table) load() (err error) {
	if t.tls, err = t.cfg.Policy.ServerTLS(); err != nil {
		return err
	}
	path := filepath.Join(t.cfg.Dir.Path, savedFile)
	var saved savedTable
	data, err := os.ReadFile(path)
	if err == nil {
		err = record.Decode(data, savedFormat, &saved)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read %s, without which ports must be exposed anew: %w", path, err)
	}
	t.key = cmp.Or(saved.Key, rand.Text())
	for _, name := range saved.Sandboxes {
		t.add(name)
	}
	return nil
}

// add needs t.mu.
func (t *Table) add(name string) *exposedSandbox {
	t.sandboxes[name] = &exposedSandbox{
		name: name, requests: semaphore.NewWeighted(maxRequests),
		audit: audit.Limiter{Log: t.cfg.Audit}, ports: map[string]*openPort{},
	}
	return t.sandboxes[name]
}

// save needs t.mu.
func (t *Table) save() error {
	text, err := json.Marshal(savedTable{savedFormat, t.key, slices.Sorted(maps.Keys(t.sandboxes))})
	if err != nil {
		return err
	}
	return atomicfile.WriteFile(filepath.Join(t.cfg.Dir.Path, savedFile), text)
}

// Sandboxes names those that may have ports here.
func (t *Table) Sandboxes() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Keys(t.sandboxes))
}

// Serve listens for exactly those exposures of a record that are this daemon's.
func (t *Table) Serve(r record.Record) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.sandboxes[r.Name]
	if s == nil {
		return
	}
	for id, port := range s.ports {
		if !r.Exposes(id) {
			port.Close()
			delete(s.ports, id)
		}
	}
	needed := false
	for _, e := range r.Ports {
		if e.Daemon != t.cfg.Dir.ID || !r.Exposes(e.ID) {
			continue
		}
		needed = true
		if s.ports[e.ID] == nil {
			listener, err := t.listenAt(e.HostPort)
			if err != nil {
				t.cfg.Log.Warn("an exposed port cannot have its address back; exposing it again gives it another",
					"sandbox", r.Name, "port", e.Port, "error", err)
				continue
			}
			t.startProxy(s, r, e, listener)
		}
		s.ports[e.ID].public.Store(e.Public && t.cfg.Policy.Now().MayPublishPorts() == nil)
	}
	if !needed {
		delete(t.sandboxes, r.Name)
		_ = t.save() // a name too many costs the next daemon one read
	}
}

// Drop closes the ports of a sandbox that is being removed.
func (t *Table) Drop(name string) { t.Serve(record.Record{Name: name}) }

// Open returns the exposure that this daemon serves for a guest's port, or opens a new
// one. The next Serve closes a new one unless the record has it by then.
func (t *Table) Open(r record.Record, port int) (record.Exposure, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.broken != nil {
		return record.Exposure{}, t.broken
	}
	s := t.sandboxes[r.Name]
	if s == nil {
		s = t.add(r.Name)
		if err := t.save(); err != nil {
			delete(t.sandboxes, r.Name)
			return record.Exposure{}, err
		}
	}
	e := record.Exposure{
		ID: record.NewID(), Port: port, Daemon: t.cfg.Dir.ID,
		Host: cmp.Or(t.cfg.Policy.Now().Ports().Host, t.address().String()), TLS: t.tls != nil,
	}
	for _, old := range r.Ports {
		if old.Port == port && s.ports[old.ID] != nil {
			e.ID, e.HostPort = old.ID, old.HostPort
			return e, nil
		}
	}
	listener, err := t.listenAnywhere()
	if err != nil {
		return e, err
	}
	e.HostPort = listener.Addr().(*net.TCPAddr).Port
	t.startProxy(s, r, e, listener)
	return e, nil
}

func (t *Table) address() netip.Addr {
	return cmp.Or(t.cfg.Policy.Now().Ports().Listen, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
}

func (t *Table) listenAt(port int) (net.Listener, error) {
	return net.Listen("tcp", netip.AddrPortFrom(t.address(), uint16(port)).String())
}

// listenAnywhere starts its search at random, so that an address seldom goes to another
// sandbox soon after one has given it up.
func (t *Table) listenAnywhere() (net.Listener, error) {
	span := t.cfg.Policy.Now().Ports().Range
	size := span.Last - span.First + 1
	for i, start := 0, mrand.IntN(size); i < size; i++ {
		if listener, err := t.listenAt(span.First + (start+i)%size); !errors.Is(err, unix.EADDRINUSE) {
			return listener, err
		}
	}
	return nil, errcode.Errorf(errcode.Limit, "this host has no free port to expose another on; close one, or the operator can widen ports.range")
}

// startProxy needs t.mu. The port starts out private.
func (t *Table) startProxy(s *exposedSandbox, r record.Record, e record.Exposure, listener net.Listener) {
	port := &openPort{}
	port.proxy = serveProxy(listener, proxyConfig{
		Key: t.keyOf(e), Public: port.public.Load, TLS: t.tls, Log: t.cfg.Log.With("sandbox", r.Name, "port", e.Port),
		Dial: func(ctx context.Context) (io.ReadWriteCloser, error) { return t.dial(ctx, s, e) },
		Denied: func(remote string, why error) {
			entry := r.AuditEntry(t.cfg.Policy.Name(), "anonymous", "port-request", errcode.Errorf(errcode.Unauthorized, "%w", why))
			entry.Remote, entry.Target = remote, strconv.Itoa(e.Port)
			s.audit.Record(entry)
		},
	})
	s.ports[e.ID] = port
}

// Close stops listening.
func (t *Table) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.sandboxes {
		for _, port := range s.ports {
			port.Close()
		}
	}
}

func (t *Table) keyOf(e record.Exposure) []byte {
	mac := hmac.New(sha256.New, []byte(t.key))
	mac.Write([]byte(e.ID))
	return mac.Sum(nil)
}

// Describe returns an exposure as callers see it, without a token.
func Describe(e record.Exposure) model.Port {
	scheme := "http://"
	if e.TLS {
		scheme = "https://"
	}
	return model.Port{
		GuestPort: e.Port, Host: e.Host, Port: e.HostPort, TLS: e.TLS, Public: e.Public,
		URL: scheme + net.JoinHostPort(e.Host, strconv.Itoa(e.HostPort)) + "/",
	}
}

// DescribeWithToken is Describe with a new token, for an exposure of this daemon's.
func (t *Table) DescribeWithToken(e record.Exposure, ttl time.Duration) model.Port {
	p := Describe(e)
	p.Expires = time.Now().Add(ttl).UTC()
	p.Token = makeToken(t.keyOf(e), p.Expires)
	p.Query = tokenParameter + "=" + p.Token
	p.URL += "?" + p.Query
	return p
}
