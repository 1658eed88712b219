package sandbox

import (
	"context"
	"errors"
	"io"
	"sync"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/netmux"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// maxConnections bounds a sandbox's connections from Connect. Each is one of its maxCalls, so that
// some of those remain when its exposed ports are busy too.
const maxConnections = 96

// Conn is a TCP connection to a guest. One goroutine may read while another writes.
type Conn interface {
	// Close resets the connection, unless CloseWrite came first.
	io.ReadWriteCloser
	// CloseWrite ends the data, and leaves the other direction open.
	CloseWrite() error
	// Context ends when either side has closed it, or the VM has left. There may still be data to read.
	Context() context.Context
}

// Wake returns once a sandbox runs here. It resumes one that is paused, unless its AutoResume is "never".
func (m *Manager) Wake(ctx context.Context, name string) error { return m.lifecycle.wake(ctx, name) }

func (l *lifecycle) wake(ctx context.Context, name string) error {
	for {
		if _, change := l.registry.lookup(name); change != nil { // it may be a pause
			if err := await(ctx, change); err != nil {
				return err
			}
		}
		err := l.withGuest(ctx, name, func(*vm) error { return nil })
		if wrong, ok := errors.AsType[*model.StateError](err); !ok || wrong.State != model.Paused {
			return err
		}
		err = l.change(ctx, name, func(ctx context.Context, r record.Record, v *vm) error {
			if v == nil && !r.WakesForPorts() {
				return l.records.Refuse(r)
			}
			return l.resume(ctx, r, v)
		})
		if err != nil {
			return err
		}
	}
}

// Connect opens a connection to a port of the guest, which need not be exposed. It wakes a paused
// sandbox, which then counts as in use until Close.
func (p Ports) Connect(ctx context.Context, port int) (Conn, error) {
	if port < 1 || port > 65535 {
		return nil, errcode.Errorf(errcode.Invalid, "a port is between 1 and 65535")
	}
	if err := p.parts.lifecycle.wake(ctx, p.sandbox); err != nil {
		return nil, err
	}
	v, err := p.parts.lifecycle.use(ctx, p.sandbox)
	if err != nil {
		return nil, err
	}
	release := sync.OnceFunc(func() {
		v.connections.Add(-1)
		v.activity.endCall()
	})
	conn, err := (*netmux.Conn)(nil), error(netmux.Busy)
	if v.connections.Add(1) <= maxConnections {
		if conn, err = v.network.Dial(ctx, port); err == nil {
			return guestConn{conn, release}, nil
		}
	}
	release()
	switch _, refused := errors.AsType[netmux.Refusal](err); {
	case v.guest.Err() != nil:
		return nil, v.guest.Err()
	case errors.Is(err, netmux.Busy):
		return nil, errcode.Errorf(errcode.Limit, "sandbox %s takes %d connections at once; close some", p.sandbox, maxConnections)
	case refused:
		return nil, errcode.Errorf(errcode.NotFound, "nothing listens on port %d in sandbox %s", port, p.sandbox)
	}
	return nil, v.guest.CallError(err)
}

type guestConn struct {
	*netmux.Conn
	release func()
}

func (c guestConn) Close() error {
	defer c.release()
	return c.Conn.Close()
}
