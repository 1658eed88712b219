package sandbox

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

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/ports"
)

const (
	portsFile   = "ports"
	portsFormat = 1

	// portChecks is how many leases pass between two looks at the records of the
	// sandboxes that have ports here, which another daemon may have changed.
	portChecks = 2
)

// savedPorts is portsFile, in the daemon's part of the state directory.
type savedPorts struct {
	Format    int      `json:"format"`
	Key       string   `json:"key"`       // from which those of the tokens come
	Sandboxes []string `json:"sandboxes"` // whose records may name this daemon
}

// portTable is the ports that this daemon listens on. A sandbox's part changes in
// its name's turn.
type portTable struct {
	key    string
	tls    *tls.Config
	broken error // why no port can be served

	stop     context.CancelFunc
	checking sync.WaitGroup

	mu        sync.Mutex
	sandboxes map[string]*exposedSandbox
}

type exposedSandbox struct {
	name       string
	requests   *semaphore.Weighted
	audit      audit.Limiter
	complaints rarely
	gates      map[string]*openGate // by the exposure's ID; guarded by the table's lock
}

type openGate struct {
	*ports.Gate
	public atomic.Bool
}

// rarely keeps strangers from filling the log.
type rarely struct{ last atomic.Int64 }

func (r *rarely) Do(f func()) {
	if now := time.Now().Unix(); r.last.Swap(now) != now {
		f()
	}
}

func (t *portTable) keyOf(e exposure) []byte {
	mac := hmac.New(sha256.New, []byte(t.key))
	mac.Write([]byte(e.ID))
	return mac.Sum(nil)
}

// openPorts listens again where the last daemon on this state directory did.
func (m *Manager) openPorts(ctx context.Context) {
	t := &m.ports
	t.sandboxes = map[string]*exposedSandbox{}
	if t.broken = m.loadPorts(); t.broken != nil {
		m.log.Error("no port can be exposed", "error", t.broken)
	}
	m.checkPorts(ctx)
	ctx, t.stop = context.WithCancel(m.ctx)
	t.checking.Go(func() {
		for ticks := time.Tick(portChecks * m.opts.Lease); ; m.checkPorts(ctx) {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
			}
		}
	})
}

func (m *Manager) loadPorts() error {
	if files := m.policy.TLS(); files.Cert != "" {
		cert, err := tls.LoadX509KeyPair(files.Cert, files.Key)
		if err != nil {
			return err
		}
		m.ports.tls = &tls.Config{Certificates: []tls.Certificate{cert}, MinVersion: tls.VersionTLS12}
	}
	path := filepath.Join(m.local.dir, portsFile)
	var saved savedPorts
	data, err := os.ReadFile(path)
	if err == nil {
		err = decodeFormat(data, portsFormat, &saved)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read %s, without which ports must be exposed anew: %w", path, err)
	}
	m.ports.key = cmp.Or(saved.Key, rand.Text())
	for _, name := range saved.Sandboxes {
		m.ports.sandboxes[name] = m.newExposed(name)
	}
	return nil
}

func (m *Manager) newExposed(name string) *exposedSandbox {
	return &exposedSandbox{name: name, requests: semaphore.NewWeighted(maxRequests), audit: audit.Limiter{Log: m.opts.Audit}, gates: map[string]*openGate{}}
}

// savePorts is called with the table's lock held.
func (m *Manager) savePorts() error {
	path := filepath.Join(m.local.dir, portsFile)
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	err = json.NewEncoder(file).Encode(savedPorts{portsFormat, m.ports.key, slices.Sorted(maps.Keys(m.ports.sandboxes))})
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

// checkPorts brings the listeners into line with the records.
func (m *Manager) checkPorts(ctx context.Context) {
	m.ports.mu.Lock()
	names := slices.Collect(maps.Keys(m.ports.sandboxes))
	m.ports.mu.Unlock()
	var group errgroup.Group
	group.SetLimit(listReaders)
	for _, name := range names {
		group.Go(func() error {
			return m.change(ctx, name, func(context.Context) error {
				r, _, err := m.standing(ctx, name)
				if err == nil || r.State == removed {
					m.servePorts(r)
					return nil
				}
				return err
			})
		})
	}
	if err := group.Wait(); err != nil && ctx.Err() == nil && !errors.Is(err, errShutdown) {
		m.log.Warn("cannot tell which ports are exposed; trying again later", "error", err)
	}
}

// servePorts listens for just those exposures of a record that are this daemon's.
func (m *Manager) servePorts(r record) {
	t := &m.ports
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.sandboxes[r.Name]
	if s == nil {
		return
	}
	for id, g := range s.gates {
		if !r.exposes(id) {
			g.Close()
			delete(s.gates, id)
		}
	}
	needed := false
	for _, e := range r.Ports {
		if e.Daemon != m.local.id || !r.exposes(e.ID) {
			continue
		}
		if needed = true; s.gates[e.ID] == nil {
			listener, err := m.listenAt(e.HostPort)
			if err != nil {
				m.log.Warn("an exposed port cannot have its address back; exposing it again gives it another", "sandbox", r.Name, "port", e.Port, "error", err)
				continue
			}
			m.openGate(s, r, e, listener)
		}
		s.gates[e.ID].public.Store(e.Public && m.policy.MayPublishPorts() == nil)
	}
	if !needed {
		delete(t.sandboxes, r.Name)
		_ = m.savePorts() // a name too many costs the next daemon one read
	}
}

// openPort returns the exposure that this daemon serves for a port, or a new one,
// which servePorts closes unless the record has it by then.
func (m *Manager) openPort(r record, port int) (exposure, error) {
	t := &m.ports
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.broken != nil {
		return exposure{}, t.broken
	}
	s := t.sandboxes[r.Name]
	if s == nil {
		s = m.newExposed(r.Name)
		t.sandboxes[r.Name] = s
		if err := m.savePorts(); err != nil {
			delete(t.sandboxes, r.Name)
			return exposure{}, err
		}
	}
	e := exposure{ID: newID(), Port: port, Daemon: m.local.id, Host: cmp.Or(m.policy.Ports().Host, m.portAddress().String()), TLS: t.tls != nil}
	for _, old := range r.Ports {
		if old.Port == port && s.gates[old.ID] != nil {
			e.ID, e.HostPort = old.ID, old.HostPort
			return e, nil
		}
	}
	listener, err := m.listenAnywhere()
	if err != nil {
		return e, err
	}
	e.HostPort = listener.Addr().(*net.TCPAddr).Port
	m.openGate(s, r, e, listener)
	return e, nil
}

func (m *Manager) portAddress() netip.Addr {
	return cmp.Or(m.policy.Ports().Listen, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
}

func (m *Manager) listenAt(port int) (net.Listener, error) {
	return net.Listen("tcp", netip.AddrPortFrom(m.portAddress(), uint16(port)).String())
}

// listenAnywhere starts at random, so that an address is seldom another sandbox's
// soon after.
func (m *Manager) listenAnywhere() (net.Listener, error) {
	span := m.policy.Ports().Range
	size := span.Last - span.First + 1
	for i, start := 0, mrand.IntN(size); i < size; i++ {
		if listener, err := m.listenAt(span.First + (start+i)%size); !errors.Is(err, unix.EADDRINUSE) {
			return listener, err
		}
	}
	return nil, errcode.Errorf(errcode.Limit, "this host has no free port to expose another on; close one, or the operator can widen ports.range")
}

// openGate is called with the table's lock held. The gate starts out private.
func (m *Manager) openGate(s *exposedSandbox, r record, e exposure, listener net.Listener) {
	g := &openGate{}
	g.Gate = ports.Serve(listener, ports.Config{
		Key: m.ports.keyOf(e), Public: g.public.Load, TLS: m.ports.tls, Log: m.log.With("sandbox", r.Name, "port", e.Port),
		Dial: func(ctx context.Context) (io.ReadWriteCloser, error) { return m.dialExposed(ctx, s, e) },
		Denied: func(remote string, why error) {
			entry := m.entry("anonymous", "port-request", r, errcode.Errorf(errcode.Unauthorized, "%v", why))
			entry.Remote, entry.Target = remote, strconv.Itoa(e.Port)
			s.audit.Record(entry)
		},
	})
	s.gates[e.ID] = g
}

// closePorts follows the pauses of a shutdown.
func (m *Manager) closePorts() {
	t := &m.ports
	t.stop()
	t.checking.Wait()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.sandboxes {
		for _, g := range s.gates {
			g.Close()
		}
	}
}

// dropPorts ends the exposures of a sandbox that is being removed.
func (m *Manager) dropPorts(r record) { m.servePorts(record{Name: r.Name}) }
