package sandbox

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strconv"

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

// dial connects one request to a guest, which counts as in use until the connection is closed.
// It resumes a paused sandbox, also one that is paused while it connects.
func (s portServer) dial(ctx context.Context, name string, e record.Exposure, limiter *audit.Limiter) (io.ReadWriteCloser, error) {
	for {
		if err := s.wake(ctx, name, e, limiter); err != nil {
			return nil, err
		}
		v, err := s.lifecycle.use(ctx, name)
		if errcode.Of(err) == errcode.WrongState {
			continue
		} else if err != nil {
			return nil, err
		}
		if r := v.claim.Record(); !r.Exposes(e.ID) {
			v.activity.endCall()
			return nil, ports.ErrGone
		}
		conn, err := v.network.Dial(ctx, e.Port)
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

// wake returns once a sandbox runs here, and no pause that had begun is under way.
func (s portServer) wake(ctx context.Context, name string, e record.Exposure, limiter *audit.Limiter) error {
	if v, change := s.registry.lookup(name); v != nil && change == nil {
		return nil
	}
	var r record.Record
	err := s.registry.withLock(ctx, name, func(ctx context.Context) (err error) {
		r, err = s.lifecycle.recordOf(ctx, name)
		return err
	})
	switch {
	case err != nil || r.State == model.Running && s.records.IsOurs(r):
		return err
	case !r.Exposes(e.ID):
		return ports.ErrGone
	case r.State != model.Paused:
		return s.records.Refuse(r)
	}
	err = s.lifecycle.change(ctx, name, s.lifecycle.resume)
	entry := r.AuditEntry(s.policy.Name(), "daemon", "wake", err)
	entry.Target = strconv.Itoa(e.Port)
	limiter.Record(entry)
	return err
}
