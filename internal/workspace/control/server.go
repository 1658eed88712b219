package control

import (
	"context"
	"fmt"
	"math"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
)

// freezeLimit is how long a caller of WhileSettled that is stuck can keep a guest frozen.
const freezeLimit = time.Minute

// Hooks connects a Server to whatever uses the workspace. All are optional.
type Hooks struct {
	// Mountpoint is where this host has the workspace mounted.
	Mountpoint string
	// Around wraps each operation that commits or replaces the tree. It can collect
	// what a guest has written, and freeze the guest, before it calls run. A sandbox sets
	// it, in Workspace.Listen of package mounts.
	Around func(ctx context.Context, op Op, run func() error) error
	// Changed is told of each operation that another process has asked for, and that was to replace
	// the tree or to take a user's snapshot. snapshot is the one that it names, or a merge's source.
	// A merge that has changed nothing is left out.
	Changed func(op Op, snapshot string, err error)
	// Unmount serves OpUnmount. It may call Stop.
	Unmount func(ctx context.Context, force bool) error
	// Describe completes a Status.
	Describe func(*Status)
	// Survivor is the ID of a process that outlives this one: a mount's keeper, or a VM.
	// It may have writes that only this process's successor can collect. So if this
	// process dies while Survivor lives, callers wait for the successor, and fail if
	// none comes. It takes effect with Listen.
	Survivor int
}

// Server runs callers' operations on one open workspace, or on one bucket mount.
type Server struct {
	name      string        // of the workspace
	workspace ops.Workspace // zero for a bucket mount
	hooks     Hooks
	status    func() Status
	sync      func(context.Context) error

	ctx     context.Context // ends when the Server stops
	cancel  context.CancelCauseFunc
	running *semaphore.Weighted // each operation holds a weight of one, so that Stop can wait for all

	// Listen sets these.
	socket       string
	listener     net.Listener
	presence     *os.File // nil unless the workspace is writable
	presencePath string
	handlers     sync.WaitGroup // the goroutines that serve the socket
}

func newServer(hooks Hooks, status func() Status, sync func(context.Context) error) *Server {
	s := &Server{hooks: hooks, status: status, sync: sync, running: semaphore.NewWeighted(math.MaxInt64)}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s
}

// Register returns a Server for fs, which spec names. From then on, this process's
// calls with the same volume.Store run on fs. Register makes no socket, file or
// goroutine: other processes can call only after Listen. Close the Server before fs.
func Register(fs *vfs.FS, spec volume.Spec, hooks Hooks) *Server {
	s := newServer(hooks, func() Status { return workspaceStatus(fs, spec) }, fs.Sync)
	s.name, s.workspace = spec.Workspace, ops.Workspace{FS: fs, Mountpoint: hooks.Mountpoint}
	if fs.Writer() != nil {
		fs.Store().Servers().Store(s.name, s)
	}
	return s
}

// registered returns the Server through which this process holds a workspace. It returns
// nil if there is none, or if another writer has taken the workspace over.
func registered(store *volume.Store, name string) *Server {
	value, _ := store.Servers().Load(name)
	s, found := value.(*Server)
	if !found || s.workspace.FS.Writer().Status().Lost {
		return nil
	}
	return s
}

// Serve is Register and then Listen.
func Serve(fs *vfs.FS, spec volume.Spec, hooks Hooks) (*Server, error) {
	s := Register(fs, spec, hooks)
	if err := s.Listen(); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// ServeBucket listens for a bucket mount, which can only be synced and unmounted.
func ServeBucket(stateDir string, hooks Hooks, status func() Status, sync func(context.Context) error) (*Server, error) {
	s := newServer(hooks, status, sync)
	if err := s.listen(stateDir, "bucket-"); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Stop cancels the operations under way and refuses new ones. Once it returns, the
// Server does not use the filesystem. Callers then read the workspace from the store,
// as soon as its journal has been committed.
func (s *Server) Stop() {
	removePresence(s.presencePath, s.presence)
	s.Leave()
}

// Leave is Stop for a holder that will have a successor. If there is a Hooks.Survivor,
// callers wait for the successor as they do after a crash, even if Stop or Close follows.
func (s *Server) Leave() {
	if fs := s.workspace.FS; fs != nil {
		fs.Store().Servers().CompareAndDelete(s.name, s)
	}
	s.cancel(volume.ErrClosed)
	_ = s.presence.Close() // it may be nil, or closed already
	s.closeSocket()
	_ = s.running.Acquire(context.Background(), math.MaxInt64) // waits for the operations
	s.running.Release(math.MaxInt64)
}

// Close is Stop that also waits until every caller on the socket has had its reply.
func (s *Server) Close() {
	s.Stop()
	s.handlers.Wait()
}

// runLocal runs an operation for a caller in this process. It first flushes the mount, as
// Client.do does for a caller in another. Once the operation has replaced the tree, it
// finishes even if ctx ends, so that the caller learns the true outcome.
func (s *Server) runLocal(ctx context.Context, op Op, operation func(context.Context) error) error {
	if dir := s.hooks.Mountpoint; dir != "" {
		commit := func(ctx context.Context) error { return s.run(ctx, OpCommit, s.workspace.FS.Writer().Commit) }
		if err := Flush(ctx, dir, commit); err != nil {
			return err
		}
	}
	err := s.run(ctx, op, operation)
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// run runs an operation for any caller, within Hooks.Around. The operation's context
// also ends when the Server stops.
func (s *Server) run(ctx context.Context, op Op, operation func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.ctx, func() { cancel(context.Cause(s.ctx)) })()
	_ = s.running.Acquire(context.Background(), 1) // fails only by its context
	defer s.running.Release(1)

	var err error
	switch {
	case s.ctx.Err() != nil:
		err = context.Cause(s.ctx)
	case s.hooks.Around != nil && op.usesTree():
		err = s.hooks.Around(ctx, op, func() error { return operation(ctx) })
	default:
		err = operation(ctx)
	}
	if err != nil && s.ctx.Err() != nil {
		return fmt.Errorf("%w: its holder let go of it during the command: %w", volume.ErrClosed, err)
	}
	return err
}

// commitThen commits, and runs fn while Hooks.Around is still in force. It returns nil
// exactly if fn has run. A slow fn delays neither Stop nor, past freezeLimit, a guest.
func (s *Server) commitThen(ctx context.Context, fn func()) error {
	var done chan struct{}
	err := s.runLocal(ctx, OpCommit, func(ctx context.Context) error {
		if err := s.workspace.FS.Writer().Commit(ctx); err != nil {
			return err
		}
		done = make(chan struct{})
		go func() {
			defer close(done)
			fn()
		}()
		stayFrozen(ctx, done)
		return nil
	})
	if done == nil {
		return err
	}
	<-done
	return nil
}

// stayFrozen keeps an operation within Hooks.Around until done is closed or ctx ends,
// and for at most freezeLimit.
func stayFrozen(ctx context.Context, done <-chan struct{}) {
	select {
	case <-done:
	case <-ctx.Done():
	case <-time.After(freezeLimit):
	}
}
