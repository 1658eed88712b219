package sandbox

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/netmux"
	"wsfs/sandbox/internal/ports"
)

const (
	maxExposures = 32

	// maxRequests bounds those to all of a sandbox's ports. It leaves half of
	// maxCalls to the API.
	maxRequests = 128

	defaultTokenLife, maxTokenLife = time.Hour, 30 * 24 * time.Hour
)

// exposure is a guest's port on the host, as a record has it. The record decides
// whether it exists; one daemon serves it, and only that one can make its tokens.
type exposure struct {
	ID       string `json:"id"` // new each time that the port is opened, which ends older tokens
	Port     int    `json:"port"`
	Public   bool   `json:"public,omitempty"`
	Daemon   string `json:"daemon"` // identifies its state directory
	Host     string `json:"host"`
	HostPort int    `json:"host_port"`
	TLS      bool   `json:"tls,omitempty"`
}

func (e exposure) describe() client.Port {
	scheme := "http://"
	if e.TLS {
		scheme = "https://"
	}
	return client.Port{
		GuestPort: e.Port, Host: e.Host, Port: e.HostPort, TLS: e.TLS, Public: e.Public,
		URL: scheme + net.JoinHostPort(e.Host, strconv.Itoa(e.HostPort)) + "/",
	}
}

func (r *record) exposes(id string) bool {
	return r.State != client.Removing && slices.ContainsFunc(r.Ports, func(e exposure) bool { return e.ID == id })
}

func (r *record) portsBut(port int) []exposure {
	return slices.DeleteFunc(slices.Clone(r.Ports), func(e exposure) bool { return e.Port == port })
}

// Ports lists a sandbox's exposed ports, on whichever host.
func (m *Manager) Ports(ctx context.Context, name string) ([]client.Port, error) {
	r, err := m.existing(ctx, name)
	ports := []client.Port{}
	for _, e := range r.Ports {
		ports = append(ports, e.describe())
	}
	return ports, err
}

// Expose serves a guest's port on this host, at the address that it has here if
// it has one. The sandbox need not be running.
func (m *Manager) Expose(ctx context.Context, name string, port int, spec client.PortSpec) (client.Port, error) {
	switch ttl := spec.TTLSeconds; {
	case ttl != 0 && spec.Public:
		return client.Port{}, errcode.Errorf(errcode.Invalid, "a public port has no token to expire; leave the time out, or keep the port private")
	case ttl != 0 && (ttl < 1 || ttl > maxTokenLife.Seconds()):
		return client.Port{}, errcode.Errorf(errcode.Invalid, "a token is good for between 1s and %.0fh", maxTokenLife.Hours())
	case spec.Public:
		if err := m.policy.MayPublishPorts(); err != nil {
			return client.Port{}, err
		}
	}
	var e exposure
	err := m.changePorts(ctx, name, func(r record) (ports []exposure, err error) {
		if ports = r.portsBut(port); len(ports) >= maxExposures {
			return nil, errcode.Errorf(errcode.Limit, "sandbox %s has %d exposed ports; close one with `snapd unexpose`", name, maxExposures)
		}
		if e, err = m.openPort(r, port); err != nil {
			return nil, err
		}
		e.Public = spec.Public
		return slices.SortedFunc(slices.Values(append(ports, e)), func(a, b exposure) int { return a.Port - b.Port }), nil
	})
	if err != nil {
		return client.Port{}, err
	}
	p := e.describe()
	if !e.Public {
		p.Expires = time.Now().Add(cmp.Or(seconds(spec.TTLSeconds), defaultTokenLife)).UTC()
		p.Token = ports.Token(m.ports.keyOf(e), p.Expires)
		p.Query = client.PortTokenParameter + "=" + p.Token
		p.URL += "?" + p.Query
	}
	return p, nil
}

// Unexpose ends an exposure, on whichever host, if there is one.
func (m *Manager) Unexpose(ctx context.Context, name string, port int) error {
	return m.changePorts(ctx, name, func(r record) ([]exposure, error) { return r.portsBut(port), nil })
}

// changePorts stores the exposures that edit returns, and then serves just those.
func (m *Manager) changePorts(ctx context.Context, name string, edit func(record) ([]exposure, error)) error {
	return m.change(ctx, name, func(ctx context.Context) error {
		r, v, err := m.standing(ctx, name)
		if err != nil {
			return err
		} else if v == nil && r.Lease != nil || r.State == client.Removing {
			return refusal(r)
		}
		m.servePorts(r)
		defer func() { m.servePorts(r) }()
		ports, err := edit(r)
		if err != nil || slices.Equal(ports, r.Ports) {
			return err
		}
		set := func(r *record) { r.Ports = ports }
		if v != nil {
			err = v.claim.update(ctx, set)
		} else if c, refused := m.claim(ctx, r, func(*record) {}); refused != nil {
			return refused
		} else {
			err = c.release(ctx, set)
		}
		if err == nil {
			set(&r)
		}
		return err
	})
}

var (
	errPortGone = &ports.Error{Status: http.StatusGone, Message: "this port is no longer exposed here"}
	errPortBusy = &ports.Error{Status: http.StatusTooManyRequests, Message: "the sandbox has too many requests under way"}
)

// dialExposed connects one request to a guest, which counts as in use until the
// connection is closed.
func (m *Manager) dialExposed(ctx context.Context, s *exposedSandbox, e exposure) (io.ReadWriteCloser, error) {
	if !s.requests.TryAcquire(1) {
		return nil, errPortBusy
	}
	conn, done, err := m.reach(ctx, s, e)
	if err == nil {
		return &requestConn{conn, sync.OnceFunc(func() { done(); s.requests.Release(1) })}, nil
	}
	s.requests.Release(1)
	// Whoever uses a port need not know the daemon's affairs.
	message := "the sandbox cannot be reached; the daemon's log says why"
	switch _, refused := errors.AsType[netmux.Refusal](err); {
	case errors.Is(err, errPortGone), errcode.Of(err) == errcode.NotFound:
		return nil, errPortGone
	case errors.Is(err, netmux.Busy), errcode.Of(err) == errcode.Limit:
		return nil, errPortBusy
	case refused:
		return nil, &ports.Error{Status: http.StatusBadGateway, Message: "nothing listens on port " + strconv.Itoa(e.Port) + " in the sandbox"}
	case errcode.Of(err) == errcode.Busy:
		message = "another daemon has the sandbox or its workspace; expose the port there"
	case errcode.Of(err) == errcode.WrongState:
		message = "the sandbox is not running; `snapd start` boots it"
	default:
		s.complaints.Do(func() {
			m.log.Warn("a request cannot reach an exposed port", "sandbox", s.name, "port", e.Port, "error", err)
		})
	}
	return nil, &ports.Error{Status: http.StatusServiceUnavailable, Message: message}
}

// reach wakes a paused sandbox, also one that is paused under its hands.
func (m *Manager) reach(ctx context.Context, s *exposedSandbox, e exposure) (*netmux.Conn, func(), error) {
	for {
		if err := m.wake(ctx, s, e); err != nil {
			return nil, nil, err
		}
		v, done, err := m.use(ctx, s.name)
		if errcode.Of(err) == errcode.WrongState {
			continue
		} else if err != nil {
			return nil, nil, err
		}
		if r := v.claim.record(); !r.exposes(e.ID) {
			done()
			return nil, nil, errPortGone
		}
		conn, err := v.dialPort(ctx, e.Port)
		if err == nil {
			return conn, done, nil
		}
		// A VM that has ended is still listed for a moment.
		if done(); v.fate() == nil || m.vm(s.name) == v && m.turnOf(s.name) == nil {
			return nil, nil, cmp.Or(v.fate(), err)
		}
	}
}

func (m *Manager) turnOf(name string) chan struct{} {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.turns[name]
}

// wake returns once a sandbox runs here, and no pause that had begun is under way.
func (m *Manager) wake(ctx context.Context, s *exposedSandbox, e exposure) error {
	if m.turnOf(s.name) == nil && m.vm(s.name) != nil {
		return nil
	}
	var r record
	var v *vm
	err := m.change(ctx, s.name, func(ctx context.Context) (err error) {
		r, v, err = m.standing(ctx, s.name)
		return err
	})
	switch {
	case err != nil || v != nil:
		return err
	case !r.exposes(e.ID):
		return errPortGone
	case r.State != client.Paused:
		return refusal(r)
	}
	err = m.resumeForCall(ctx, s.name)
	entry := m.entry("daemon", "wake", r, err)
	entry.Target = strconv.Itoa(e.Port)
	s.audit.Record(entry)
	return err
}

type requestConn struct {
	*netmux.Conn
	done func()
}

func (c *requestConn) Close() error {
	defer c.done()
	return c.Conn.Close()
}
