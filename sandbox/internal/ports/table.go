// Package ports serves the ports that guests expose. A sandbox's record says which those are. A request
// comes to a port's name beneath the domain, on any daemon, or to a port of one daemon's host. A Table
// keeps those listeners in line with the records. Its Router lets a request in, and takes it to the guest.
package ports

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	mrand "math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/atomicfile"
	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/policy"
)

const (
	savedFile   = "ports"
	savedFormat = 1
)

// savedTable is the content of savedFile, in the state directory.
type savedTable struct {
	Format    int      `json:"format"`
	Key       string   `json:"key"`       // signs the tokens of callers with no API key
	Sandboxes []string `json:"sandboxes"` // those whose records may name this daemon
}

// Config is what a Table needs.
type Config struct {
	Context context.Context // ends with the daemon
	Dir     *statedir.Dir
	StoreID string
	Records *record.Store
	Guests  Guests
	Lease   time.Duration
	Policy  *policy.Live
	Audit   *audit.Log
	Log     *slog.Logger
}

// Table is the ports that this daemon listens on. Serve and Open need the sandbox's lock.
type Table struct {
	Router *Router
	Index  *Index

	cfg    Config
	keys   *keys
	tls    *tls.Config
	broken error // why no port can be served

	mu        sync.Mutex
	keySaved  bool
	sandboxes map[string]listeners // by name
}

// listeners is those of one sandbox, by the exposure's ID.
type listeners map[string]*ownPort

// Load returns the table that the last daemon on the state directory left. It listens
// nowhere until Serve is called for each of its Sandboxes.
func Load(cfg Config) *Table {
	k := &keys{own: rand.Text(), storeID: cfg.StoreID, policy: cfg.Policy}
	t := &Table{
		Router: &Router{cfg: cfg, keys: k, targets: map[sandboxRef]*target{}}, Index: newIndex(cfg.Context, cfg.Records),
		cfg: cfg, keys: k, sandboxes: map[string]listeners{},
	}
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
	t.keys.own, t.keySaved = cmp.Or(saved.Key, t.keys.own), saved.Key != ""
	for _, name := range saved.Sandboxes {
		t.sandboxes[name] = listeners{}
	}
	return nil
}

// save needs t.mu.
func (t *Table) save() error {
	text, err := json.Marshal(savedTable{savedFormat, t.keys.own, slices.Sorted(maps.Keys(t.sandboxes))})
	if err == nil {
		err = atomicfile.WriteFile(filepath.Join(t.cfg.Dir.Path, savedFile), text)
	}
	t.keySaved = t.keySaved || err == nil
	return err
}

// PrepareToSign makes sure that the next daemon will take the tokens that a key signs.
func (t *Table) PrepareToSign(key policy.TokenKey) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case key != policy.TokenKey{} || t.keySaved:
		return nil
	case t.broken != nil:
		return t.broken
	}
	return t.save()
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
	for id, port := range s {
		if !slices.ContainsFunc(r.Ports, func(e record.Exposure) bool { return e.ID == id && e.HostPort == port.number && t.isOurs(r, e) }) {
			port.Close()
			delete(s, id)
		}
	}
	needed := false
	for _, e := range r.Ports {
		if needed = needed || t.isOurs(r, e); !t.isOurs(r, e) || s[e.ID] != nil {
			continue
		}
		listener, err := t.listenAt(e.HostPort)
		if err != nil {
			t.cfg.Log.Warn("an exposed port cannot have its address back; exposing it again gives it another",
				"sandbox", r.Name, "port", e.Port, "error", err)
			continue
		}
		s[e.ID] = t.serve(r, e, listener)
	}
	if !needed {
		delete(t.sandboxes, r.Name)
		_ = t.save() // a name too many costs the next daemon one read
	}
}

func (t *Table) isOurs(r record.Record, e record.Exposure) bool {
	return e.Daemon == t.cfg.Dir.ID && r.Exposes(e.ID)
}

// Drop closes the ports of a sandbox that is being removed.
func (t *Table) Drop(name string) { t.Serve(record.Record{Name: name}) }

// Open gives an exposure the port of this host that it has, or a new one. The next Serve closes
// a new one unless the record has it by then.
func (t *Table) Open(r record.Record, e *record.Exposure) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.broken != nil {
		return t.broken
	}
	s := t.sandboxes[r.Name]
	if s == nil {
		s = listeners{}
		t.sandboxes[r.Name] = s
		if err := t.save(); err != nil {
			delete(t.sandboxes, r.Name)
			return err
		}
	}
	if s[e.ID] == nil {
		listener, err := t.listenAnywhere()
		if err != nil {
			return err
		}
		s[e.ID] = t.serve(r, *e, listener)
	}
	e.Daemon, e.HostPort, e.TLS = t.cfg.Dir.ID, s[e.ID].number, t.tls != nil
	e.Host = cmp.Or(t.cfg.Policy.Now().Ports().Host, t.address().String())
	return nil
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

func (t *Table) serve(r record.Record, e record.Exposure, listener net.Listener) *ownPort {
	ref, at := sandboxRef{r.Name, r.ID}, entrance{port: e.Port, cookie: cookiePrefix + strconv.Itoa(portOf(listener)), secure: t.tls != nil}
	return serveOwnPort(listener, t.tls, t.cfg.Log.With("sandbox", r.Name, "port", e.Port), func(w http.ResponseWriter, r *http.Request) {
		t.Router.serve(w, r, ref, at)
	})
}

// Close stops listening.
func (t *Table) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.sandboxes {
		for _, port := range s {
			port.Close()
		}
	}
}
