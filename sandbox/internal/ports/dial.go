package ports

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/throttle"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

const (
	// maxRequests bounds the requests to all of a sandbox's ports. It is half of the calls
	// that a sandbox takes, which leaves the rest to the API.
	maxRequests = 128

	// A request follows its sandbox for moveLeases leases and moveMargin. Daemons look for moving
	// sandboxes once a lease. It rests for moveRest between its later looks.
	moveLeases, moveMargin, moveRest = 2, time.Minute, 100 * time.Millisecond
)

// Guests is the sandboxes, as a Router needs them.
type Guests interface {
	// RecordIfRunning returns the record of a sandbox that runs here. It makes no request to the store.
	RecordIfRunning(name string) (record.Record, bool)

	// Dial waits for a change that is under way, and connects to a guest if allowed accepts its record.
	// It returns ErrNotHere if the sandbox does not run here. It makes no request to the store.
	Dial(ctx context.Context, name string, port int, allowed func(record.Record) error) (io.ReadWriteCloser, error)

	// Wake tries to resume a paused sandbox. After nil, its record says where it is. ErrNotHere means that
	// this daemon leaves it to the others. Strangers can cause it, so it writes to the audit log through the limiter.
	Wake(ctx context.Context, name, id string, port int, limiter *audit.Limiter) error
}

// ErrNotHere is an error of Guests.
var ErrNotHere = errors.New("the sandbox does not run here")

// connect connects one request to a guest. from is nil if it has come from another daemon.
func (rt *Router) connect(ctx context.Context, s *target, from *http.Request, v model.PortVisit) (io.ReadWriteCloser, error) {
	if !s.requests.TryAcquire(1) {
		return nil, errBusy
	}
	raw, err := rt.follow(ctx, s, from, v)
	if err != nil {
		s.requests.Release(1)
		return nil, err
	}
	conn := &guestConn{exposure: v.Exposure}
	conn.ReadWriteCloser = AfterClose(raw, func() {
		s.requests.Release(1)
		rt.mu.Lock()
		defer rt.mu.Unlock()
		delete(s.conns, conn)
	})
	rt.mu.Lock()
	s.conns[conn] = true
	rt.mu.Unlock()
	// CutClosed may have come just too early for it.
	if r, runs := rt.cfg.Guests.RecordIfRunning(s.name); runs && r.ID == s.id && !r.Exposes(v.Exposure) {
		_ = conn.Close()
		return nil, ErrGone
	}
	return conn, nil
}

// allows returns why a record does not let a visit in.
func (rt *Router) allows(r record.Record, v model.PortVisit) error {
	exposures := r.ExposuresOf(v.Port)
	switch {
	case r.ID != v.SandboxID || !slices.ContainsFunc(exposures, func(e record.Exposure) bool { return e.ID == v.Exposure }):
		return ErrGone
	case v.Token == "" && !rt.isPublic(exposures[0]):
		return errNoToken
	}
	return nil
}

// follow finds a sandbox, waits while it moves, and wakes it if it is paused. A request from another
// daemon is not passed on: that daemon gets errMoved, and looks again.
func (rt *Router) follow(ctx context.Context, s *target, from *http.Request, v model.PortVisit) (io.ReadWriteCloser, error) {
	allowed := func(r record.Record) error { return rt.allows(r, v) }
	var unreachable string // the last holder that did not answer
	var cause error
	for looks, began := 0, time.Now(); time.Since(began) < moveLeases*rt.cfg.Lease+moveMargin; looks++ {
		if looks > 2 {
			if err := throttle.Sleep(ctx, moveRest); err != nil {
				return nil, err
			}
		}
		conn, err := rt.cfg.Guests.Dial(ctx, s.name, v.Port, func(r record.Record) error {
			if r.ID != s.id {
				return ErrNotHere
			}
			return allowed(r)
		})
		if !errors.Is(err, ErrNotHere) {
			return conn, err
		}

		// The holder checks for itself, so the first look need not read the record.
		var r record.Record
		if last := s.lastRead.Load(); looks == 0 && from != nil && last != nil && rt.holderOf(*last) != nil && time.Now().Before(last.Lease.Expires) {
			r = *last
		} else if r, err = rt.read(ctx, s); err != nil {
			return nil, err
		}
		if err := allowed(r); err != nil {
			return nil, err
		}

		holder, relay := rt.holderOf(r), rt.relay.Load()
		switch {
		case holder != nil && from == nil:
			return nil, errMoved
		case holder != nil && relay == nil:
			return nil, holder
		case holder != nil && holder.Daemon == unreachable:
			return nil, fmt.Errorf("the daemon on host %q cannot be reached: %w", holder.Host, cause)
		case holder != nil:
			conn, err := (*relay)(from, holder, v)
			if status := statusOf(err); err == nil || status != 0 && status != errMoved.Status {
				return conn, err
			} else if status == 0 {
				unreachable, cause = holder.Daemon, err // it may have just released the sandbox, and exited
			}
		case r.Lease != nil: // it has begun to come up here
		case r.State != model.Paused:
			return nil, rt.cfg.Records.Refuse(r)
		default:
			err := s.wakes.Do(ctx, func() error { return rt.cfg.Guests.Wake(rt.cfg.Context, s.name, s.id, v.Port, &s.audit) })
			if left := errors.Is(err, ErrNotHere); left && from == nil {
				return nil, errMoved
			} else if err != nil && !left {
				return nil, err
			}
		}
	}
	return nil, errStillMoving
}

// holderOf returns nil unless another daemon holds the sandbox.
func (rt *Router) holderOf(r record.Record) *model.HeldElsewhereError {
	holder, _ := errors.AsType[*model.HeldElsewhereError](rt.cfg.Records.HeldElsewhere(r))
	return holder
}

// guestConn is a connection that an exposure has let in.
type guestConn struct {
	io.ReadWriteCloser
	exposure string
}

// AfterClose returns conn, changed so that its first Close also calls done.
func AfterClose(conn io.ReadWriteCloser, done func()) io.ReadWriteCloser {
	return &watchedConn{conn, sync.OnceFunc(done)}
}

type watchedConn struct {
	io.ReadWriteCloser
	done func()
}

func (c *watchedConn) Close() error {
	defer c.done()
	return c.ReadWriteCloser.Close()
}
