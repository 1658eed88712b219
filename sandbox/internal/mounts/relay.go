package mounts

import (
	"context"
	"errors"
	"syscall"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/bucketfs"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/saved"
)

const (
	// notifyBatch is about how many bytes of notifications go in one call.
	notifyBatch = 64 << 10

	// handleGrace is far more than taking a request needs, unless it is blocked.
	handleGrace = time.Second
)

// fuseServer is the host's side of one kernel connection: a *workspacefs.Conn or a
// *bucketfs.Conn, as for `wsfs mount`.
type fuseServer interface {
	Handle(request []byte, reply func([]byte))
	Drain(context.Context) error
	Close()
}

// relayed is the part that fuseWorkspace and bucketMount share. It carries the guest's FUSE
// requests from a link.Relay to a fuseServer.
type relayed struct {
	set *Set
	at  site

	cached cachedNodes

	// These are set by serve.
	server fuseServer
	relay  *link.Relay
}

func (r *relayed) site() site { return r.at }

// serve connects a server to the guest. If state is nil, it also makes the mount there. For
// an adopted guest, state is empty.
func (r *relayed) serve(ctx context.Context, server fuseServer, state *saved.Mount) error {
	var answers []link.Answer
	if state != nil {
		answers = state.Answers
	}
	handle := r.set.changes.watch(r.cached.watch(server.Handle))
	if r.at.readOnly {
		handle = r.auditWrites(handle)
	}
	r.server, r.relay = server, link.NewRelay(handle, answers)
	if err := r.reattach(ctx); err != nil || state != nil {
		return err
	}
	_, isBucket := server.(*bucketfs.Conn)
	spec := proto.Mount{Stream: r.at.stream, Path: r.at.path, ReadOnly: r.at.readOnly, Bucket: isBucket}
	return r.set.guest.Call(ctx, func(ctx context.Context) error { return r.set.guest.Agent.Mount(ctx, spec) })
}

// auditWrites records what a read-only mount refuses. Such a request comes only
// from a guest whose root has lifted its own kernel's refusal.
func (r *relayed) auditWrites(handle link.Handler) link.Handler {
	return func(request []byte, reply func([]byte)) {
		handle(request, func(answer []byte) {
			if len(answer) >= fusemsg.ReplyHeaderSize && fusemsg.Reply(answer).Errno() == syscall.EROFS {
				r.set.audit("write", r.at.path, errcode.Errorf(errcode.Forbidden, "the mount at %q was made read-only", r.at.path))
			}
			reply(answer)
		})
	}
}

func (r *relayed) reattach(context.Context) error {
	r.relay.Connect(guest.Dialer(r.set.guest.Machine, r.at.stream))
	return nil
}

// collect has nothing to do: a flush brings the guest's dirty pages.
func (r *relayed) collect(context.Context) error { return nil }

// drain stops taking requests, and returns the answers that the guest may lack.
func (r *relayed) drain(ctx context.Context) (*saved.Mount, error) {
	if err := r.set.guest.Call(ctx, r.relay.Disconnect, r.server.Drain); err != nil {
		return nil, err
	}
	return &saved.Mount{Answers: r.relay.Answers()}, nil
}

// notifyKernel sends FUSE notifications to the guest's kernel.
func (r *relayed) notifyKernel(ctx context.Context, messages [][]byte) error {
	var batch []byte
	for i, message := range messages {
		if batch = append(batch, message...); len(batch) < notifyBatch && i < len(messages)-1 {
			continue
		}
		err := r.set.guest.CallAcrossSaves(ctx, 0, func(ctx context.Context) error { return r.set.guest.Agent.Notify(ctx, r.at.stream, batch) })
		if errors.Is(err, link.ErrClosed) {
			return nil // a guest that has ended caches nothing
		} else if err != nil {
			return err
		}
		batch = batch[:0]
	}
	return nil
}

// close does not wait for the store. The relay may be blocked handing a request to a server
// whose workers all wait for the store; closing the server first ends their wait.
func (r *relayed) close() {
	if r.relay == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), handleGrace)
	defer cancel()
	if r.relay.Disconnect(ctx) != nil {
		r.server.Close()
		_ = r.relay.Disconnect(context.Background()) // fails only by its context
	}
	r.server.Close()
}
