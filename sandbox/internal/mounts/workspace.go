package mounts

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/model"
)

// Workspace is a sandbox's workspace while this daemon holds it. Its exported methods may
// be called on nil, which is what a sandbox on a bucket has.
type Workspace struct {
	set  *Set
	name string
	fs   *vfs.FS // has no Writer if it is read-only

	// around brings the guest's writes into the workspace, and runs a command such as
	// `wsfs snapshot`. Set.build sets it to the aroundCommand of fuseWorkspace or of bridge.
	around   func(context.Context, control.Op, func() error) error
	commands atomic.Int32 // how many are under way

	// mirror, which only a bridge has, runs for as long as commands are let in.
	mirror func(context.Context)

	// These are guarded by the sandbox's lock.
	server     *control.Server // nil unless listening
	stopMirror func()          // set with server
	loss       error
}

// TakeWorkspace takes the lease of the sandbox's workspace. With rejoin, it fails unless
// the workspace is as a dead daemon left it.
func (set *Set) TakeWorkspace(ctx context.Context, rejoin bool) (err error) {
	r := set.claim.Record()
	if !r.HasWorkspace() {
		return nil
	}
	w := &Workspace{set: set, name: r.WorkspaceName()}
	if source, err := volume.ParseSpec(r.Workspace); err == nil && source.Snapshot != "" && r.NeverRan() {
		// A read-only sandbox gets a fork too, which outlives the snapshot.
		if err := set.provider.volumes.Fork(ctx, source, w.name); err != nil && !errors.Is(err, volume.ErrExists) {
			return err
		}
	}
	opts := volume.Options{Create: r.NeverRan(), Purpose: workspaces.Purpose(r.Name), Lease: set.provider.workspaces.Lease, Rejoin: rejoin}
	if err := opts.Session.UnmarshalText([]byte(r.ID)); err != nil {
		return fmt.Errorf("the ID of sandbox %s: %w", r.Name, err)
	}
	if r.ReadOnly {
		w.fs, err = set.provider.openReadOnly(ctx, r, opts)
	} else {
		w.fs, err = set.provider.workspaces.OpenWritable(ctx, w.name, opts)
	}
	if busy, ok := errors.AsType[*volume.BusyError](err); ok {
		return workspaces.Busy(busy.Holder, busy.Until)
	} else if err == nil {
		set.Workspace = w
	}
	return err
}

// openReadOnly first gives a new sandbox's fork the directories that other
// mounts need, which the guest could not make.
func (p *Provider) openReadOnly(ctx context.Context, r record.Record, opts volume.Options) (*vfs.FS, error) {
	if points := r.MountPointsBeneath(r.WorkspaceDir()); r.NeverRan() && len(points) > 0 {
		fs, err := vfs.Open(ctx, p.volumes, r.WorkspaceName(), vfs.Options{Options: opts})
		if err != nil {
			return nil, err
		}
		for _, point := range points {
			err = errors.Join(err, makeDirs(ctx, fs, point))
		}
		if err = errors.Join(err, fs.Close(ctx)); err != nil {
			return nil, err
		}
	}
	point, err := p.volumes.Resolve(ctx, volume.Spec{Workspace: r.WorkspaceName()})
	if err != nil {
		return nil, err
	}
	reader, err := p.volumes.At(point)
	if err != nil {
		return nil, err
	}
	return vfs.New(reader), nil
}

func makeDirs(ctx context.Context, fs *vfs.FS, path string) error {
	dir := uint64(vfs.RootIno)
	for name := range strings.SplitSeq(path, "/") {
		n, err := fs.Lookup(ctx, dir, name)
		if errors.Is(err, syscall.ENOENT) {
			n, err = fs.Create(ctx, dir, name, vfs.Inode{Mode: syscall.S_IFDIR | 0o755})
		}
		if err != nil {
			return fmt.Errorf("make the mount point %q: %w", path, err)
		}
		dir = n.Ino
	}
	return nil
}

func (w *Workspace) writer() *volume.Writer {
	if w == nil {
		return nil
	}
	return w.fs.Writer()
}

// KeepInitial keeps the workspace's tree as the sandbox's initial one, unless it has one. It
// returns what the record's Initial is to be.
func (w *Workspace) KeepInitial(ctx context.Context, r record.Record) (record.Initial, error) {
	if w.writer() == nil || r.Initial != record.InitialPending {
		return r.Initial, nil
	}
	return workspaces.KeepInitial(ctx, w.writer(), r)
}

// Listen lets commands on this host, such as `wsfs snapshot`, reach the workspace, and starts a
// bridge's mirror. If it fails, the daemon's own commands still work, and so does the mirror.
func (w *Workspace) Listen() error {
	if w.writer() == nil || w.server != nil {
		return nil
	}
	hooks := control.Hooks{Around: func(ctx context.Context, op control.Op, run func() error) error {
		w.commands.Add(1)
		defer w.commands.Add(-1)
		return w.around(ctx, op, run)
	}}
	hooks.Changed = func(op control.Op, target string, err error) {
		w.set.provider.CommandRan(w.set.claim.Record(), op, target, err)
	}
	if w.set.claim.Record().ModeInUse == model.Bridge {
		hooks.Survivor = w.set.guest.Machine.PID() // its disk has writes that no journal has
	}
	w.server = control.Register(w.fs, volume.Spec{Workspace: w.name}, hooks)
	w.stopMirror = w.startMirror()
	if w.set.provider.NoControlSocket {
		return nil
	}
	return w.server.Listen()
}

func (w *Workspace) startMirror() (stop func()) {
	if w.mirror == nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(w.set.guest.Context())
	ended := make(chan struct{})
	w.set.guest.Go(func() {
		defer close(ended)
		w.mirror(ctx)
	})
	return func() {
		cancel()
		<-ended
	}
}

// HasCommands reports whether such a command is under way.
func (w *Workspace) HasCommands() bool { return w != nil && w.commands.Load() > 0 }

// Bytes returns how much file data the workspace has.
func (w *Workspace) Bytes() int64 {
	if w == nil {
		return 0
	}
	return w.fs.Usage().Bytes
}

// AwaitStored returns once the store has all that the guest has sent to the host. Unlike
// Sync, it needs no lock, and leaves the report of a lost write in place.
func (w *Workspace) AwaitStored(ctx context.Context) error {
	if w.writer() == nil {
		return nil
	}
	return w.writer().AwaitStored(ctx)
}

// StopListening ends the mirror, and the commands under way. Those that come later wait for
// the workspace's lease, or read its last commit.
func (w *Workspace) StopListening() {
	if w != nil && w.server != nil {
		w.stopMirror()
		w.server.Close()
		w.server = nil
	}
}

// LeaveToSuccessor is StopListening for a VM that runs on. In bridge mode, commands
// then wait for the daemon that adopts it.
func (w *Workspace) LeaveToSuccessor() {
	if w != nil && w.server != nil {
		w.server.Leave()
	}
	w.StopListening()
}

// Sync returns once the store has all that the guest has sent to the host.
func (w *Workspace) Sync(ctx context.Context) error {
	if w == nil {
		return nil
	}
	return w.noteLoss(w.fs.Sync(ctx))
}

// noteLoss takes the report of a write that was lost to damaged data out of err. The
// call that returned it has done its own work in full, and so the change of state goes
// on. The report becomes a notice, and is kept for TakeLoss.
func (w *Workspace) noteLoss(err error) error {
	if !errors.Is(err, volume.ErrWriteLost) {
		return err
	}
	w.set.claim.Notify("%v", err)
	w.loss = err
	return nil
}

// TakeLoss returns, once, the report that noteLoss has kept.
func (w *Workspace) TakeLoss() (loss error) {
	if w != nil {
		loss, w.loss = w.loss, nil
	}
	return loss
}

// close commits the workspace and releases its lease.
func (w *Workspace) close(ctx context.Context) error {
	if w == nil {
		return nil
	}
	return w.noteLoss(w.fs.Close(ctx))
}

// snapshotForPause commits, and takes the pause snapshot. A read-only workspace cannot
// change, so it gets none.
func (w *Workspace) snapshotForPause(ctx context.Context) (name string, err error) {
	if w.writer() == nil {
		return "", nil
	}
	snapshot := workspaces.NewPauseSnapshot(w.set.claim.Record())
	_, err = w.writer().Snapshot(ctx, snapshot)
	return snapshot.Name, w.noteLoss(err)
}

// sincePause returns the tree of a pause snapshot, and whether the workspace differs from it.
func (w *Workspace) sincePause(ctx context.Context, name string) (before volume.Root, changed bool, err error) {
	if w.writer() == nil {
		return before, false, nil
	}
	snapshot, err := w.writer().FindSnapshot(ctx, name)
	if errors.Is(err, volume.ErrNotFound) {
		return before, false, saved.OtherWorkspace(w.set.guest.Sandbox)
	} else if err == nil {
		err = w.writer().Commit(ctx)
	}
	now, release := w.writer().Pin()
	release()
	return snapshot.Root, now != snapshot.Root, err
}

// Snapshots returns the snapshots of a writable workspace.
func (w *Workspace) Snapshots(ctx context.Context) ([]volume.Snapshot, error) {
	if w.writer() == nil {
		return nil, nil
	}
	return w.writer().Snapshots(ctx)
}

// DropPauseSnapshots removes the snapshots of the sandbox's earlier pauses. One that stays
// after a failure only takes space, until the next call.
func (w *Workspace) DropPauseSnapshots(ctx context.Context) {
	if w.writer() == nil {
		return
	}
	r := w.set.claim.Record()
	if err := workspaces.RemoveSnapshots(ctx, w.writer(), workspaces.PauseSnapshotsOf(r)); err != nil {
		w.set.provider.volumes.Log().Warn("cannot remove the snapshot of a pause", "sandbox", r.Name, "error", err)
	}
}
