package sandbox

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/ports"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// portCheckLeases is how many leases pass between two looks at the records of the sandboxes
// that have ports here, which another daemon may have changed.
const portCheckLeases = 2

// portServer joins the table of exposed ports to the sandboxes behind them.
type portServer struct{ *parts }

// start listens again where the last daemon on this state directory did.
func (s portServer) start(ctx context.Context) {
	s.checkRecords(ctx)
	s.tasks.others.Go(func() {
		for s.tasks.sleep(portCheckLeases * s.opts.Lease) {
			s.checkRecords(s.tasks.untilStop)
			s.ports.Router.ForgetIdle()
		}
	})
}

// checkRecords brings the listeners into line with the records.
func (s portServer) checkRecords(ctx context.Context) {
	var group errgroup.Group
	group.SetLimit(record.Readers)
	for _, name := range s.ports.Sandboxes() {
		group.Go(func() error {
			return s.registry.withLock(ctx, name, func(context.Context) error {
				r, err := s.lifecycle.recordOf(ctx, name)
				if err == nil {
					s.ports.Serve(r)
				}
				return err
			})
		})
	}
	if err := group.Wait(); err != nil && ctx.Err() == nil && !errors.Is(err, errShutdown) {
		s.log.Warn("cannot tell which ports are exposed; trying again later", "error", err)
	}
}

// RecordIfRunning implements ports.Guests.
func (s portServer) RecordIfRunning(name string) (record.Record, bool) {
	if v := s.registry.vm(name); v != nil {
		return v.claim.Record(), true
	}
	return record.Record{}, false
}

// Dial implements ports.Guests. The guest counts as in use until the connection is closed.
func (s portServer) Dial(ctx context.Context, name string, port int, allowed func(record.Record) error) (io.ReadWriteCloser, error) {
	for {
		v, change := s.registry.lookup(name)
		if change != nil {
			if err := await(ctx, change); err != nil {
				return nil, err
			}
			v = s.registry.vm(name)
		}
		if v == nil {
			return nil, ports.ErrNotHere
		} else if err := allowed(v.claim.Record()); err != nil {
			return nil, err
		}
		if begun, err := v.activity.beginCall(name); err != nil {
			return nil, err
		} else if !begun {
			continue
		}
		conn, err := v.network.Dial(ctx, port)
		if err == nil {
			return ports.AfterClose(conn, v.activity.endCall), nil
		}
		v.activity.endCall()
		// Try again only if the VM has left. One that has died stays registered for a moment.
		if now, change := s.registry.lookup(name); v.guest.Err() == nil || now == v && change == nil {
			return nil, cmp.Or(v.guest.Err(), err)
		}
	}
}

// Wake implements ports.Guests.
func (s portServer) Wake(ctx context.Context, name, id string, port int, limiter *audit.Limiter) error {
	err := s.lifecycle.change(ctx, name, func(ctx context.Context, r record.Record, v *vm) error {
		if v != nil || r.ID != id || r.State != model.Paused {
			return nil
		} else if !r.WakesForPorts() {
			return s.records.Refuse(r)
		}
		err := s.lifecycle.resume(ctx, r, nil)
		switch {
		case errors.Is(err, ErrDraining):
			return cmp.Or(s.leaveToOthers(ctx, r), ports.ErrNotHere)
		case errors.Is(err, record.ErrStale):
			return err
		case errcode.Of(err) == errcode.Busy && time.Since(r.Changed).Abs() < handOverLimit:
			return nil // the daemon that paused it has yet to release the workspace
		}
		entry := r.AuditEntry(s.policy.Name(), "daemon", "wake", err)
		entry.Target = strconv.Itoa(port)
		limiter.Record(entry)
		return err
	})
	if _, elsewhere := errors.AsType[*model.HeldElsewhereError](err); elsewhere {
		return nil
	} else if errors.Is(err, errShutdown) {
		return ports.ErrNotHere
	}
	return err
}

// leaveToOthers has a daemon that is not drained resume a paused sandbox, as after a drain's own pause.
func (s portServer) leaveToOthers(ctx context.Context, r record.Record) error {
	if r.Moving {
		return nil
	}
	// The first reminder keeps it from being left moving with none. A daemon may drop that before the record is written.
	err := s.records.Remind(ctx, r.Name, r.Changed)
	if err == nil {
		err = s.lifecycle.editStored(ctx, r, func(r *record.Record) { r.Moving = true })
	}
	if err == nil {
		err = s.records.Remind(ctx, r.Name, r.Changed)
	}
	return err
}
