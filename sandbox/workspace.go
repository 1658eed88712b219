package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
)

// workspace is a sandbox's workspace while this daemon holds it. All but sincePin
// and pin may be called on nil, which is what a sandbox on a bucket has.
type workspace struct {
	v    *vm
	name string
	fs   *vfs.FS // without a Writer if read-only

	// around is control.Hooks.Around, set by the mount that gives fs to the guest.
	around func(context.Context, control.Op, func() error) error
	server *control.Server // nil unless listening
	loss   error           // guarded by the sandbox's turn
}

// takeWorkspace takes the lease of a sandbox's workspace. With rejoin, it must be
// as a dead daemon left it.
func (v *vm) takeWorkspace(ctx context.Context, r record, rejoin bool) (err error) {
	if !r.hasWorkspace() {
		return nil
	}
	w := &workspace{v: v, name: r.mounted()}
	if source, err := volume.ParseSpec(r.Workspace); err == nil && source.Snapshot != "" && r.fresh() {
		// A read-only sandbox gets a fork too, which outlives the snapshot.
		if err := v.m.store.Fork(ctx, source, w.name); err != nil && !errors.Is(err, volume.ErrExists) {
			return err
		}
	}
	opts := volume.Options{Create: r.fresh(), Purpose: "sandbox " + r.Name, Lease: v.m.opts.Lease, Rejoin: rejoin}
	if err := opts.Session.UnmarshalText([]byte(r.ID)); err != nil {
		return fmt.Errorf("the ID of sandbox %s: %w", r.Name, err)
	}
	if r.ReadOnly {
		w.fs, err = v.m.openReadOnly(ctx, r, opts)
	} else {
		w.fs, err = v.m.openWritable(ctx, w.name, opts)
	}
	if busy, ok := errors.AsType[*volume.BusyError](err); ok {
		return workspaceBusy(busy.Holder, busy.Until)
	} else if err == nil {
		v.workspace = w
	}
	return err
}

// openWritable waits for a lease that the same sandbox had elsewhere. That ends a
// little after the one on its record, whether a pause releases both or they run out.
func (m *Manager) openWritable(ctx context.Context, name string, opts volume.Options) (*vfs.FS, error) {
	fs, err := vfs.Open(ctx, m.store, name, vfs.Options{Options: opts, Quota: m.opts.WorkspaceQuota})
	if busy, ok := errors.AsType[*volume.BusyError](err); ok && busy.Holder.Purpose == opts.Purpose && opts.Wait == 0 {
		opts.Wait = m.opts.Lease
		return m.openWritable(ctx, name, opts)
	}
	return fs, err
}

func workspaceBusy(holder volume.Holder, until time.Time) error {
	return errcode.Errorf(errcode.Busy, "its workspace is held by %s until %s, or for as long as that renews its lease; release it there",
		holder, until.Format(time.RFC3339))
}

// openReadOnly first gives a new sandbox's fork the directories that other
// mounts need, which the guest could not make.
func (m *Manager) openReadOnly(ctx context.Context, r record, opts volume.Options) (*vfs.FS, error) {
	if points := r.mountPoints(r.root()); r.fresh() && len(points) > 0 {
		fs, err := vfs.Open(ctx, m.store, r.mounted(), vfs.Options{Options: opts})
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
	point, err := m.store.Resolve(ctx, volume.Spec{Workspace: r.mounted()})
	if err != nil {
		return nil, err
	}
	reader, err := m.store.At(point)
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

func (w *workspace) writer() *volume.Writer {
	if w == nil {
		return nil
	}
	return w.fs.Writer()
}

// listen lets commands on this host reach the workspace. A sandbox is of use
// without that, so a failure is only logged.
func (w *workspace) listen() {
	if w.writer() == nil || w.server != nil {
		return
	}
	around := func(ctx context.Context, op control.Op, run func() error) error {
		w.v.commands.Add(1)
		defer w.v.commands.Add(-1)
		return w.around(ctx, op, run)
	}
	hooks := control.Hooks{Around: around}
	if w.v.claim.record().ModeInUse == client.Bridge {
		hooks.Survivor = w.v.machine.PID() // its disk has writes that no journal has
	}
	var err error
	if w.server, err = control.Serve(w.fs, volume.Spec{Workspace: w.name}, hooks); err != nil {
		w.v.log.Error("commands will find the workspace busy", "error", err)
	}
}

// stopListening ends the commands under way. Those that come later wait for
// the workspace's lease, or read its last commit.
func (w *workspace) stopListening() {
	if w != nil && w.server != nil {
		w.server.Close()
		w.server = nil
	}
}

// leaveToSuccessor is stopListening for a VM that runs on. In bridge mode, commands
// then wait for the daemon that adopts it.
func (w *workspace) leaveToSuccessor() {
	if w != nil && w.server != nil {
		w.server.Leave()
	}
	w.stopListening()
}

// sync returns once the store has all the guest's writes.
func (w *workspace) sync(ctx context.Context) error {
	if w == nil {
		return nil
	}
	return w.noteLoss(w.fs.Sync(ctx))
}

// noteLoss takes the report of a write that was lost to damaged data out of err. The
// call that returned it has done its own work in full, and so the change of state goes
// on. The report becomes a notice, and is kept for takeLoss.
func (w *workspace) noteLoss(err error) error {
	if !errors.Is(err, volume.ErrWriteLost) {
		return err
	}
	w.v.claim.notify("%v", err)
	w.loss = err
	return nil
}

// takeLoss returns, once, the report that noteLoss has kept.
func (w *workspace) takeLoss() (loss error) {
	if w != nil {
		loss, w.loss = w.loss, nil
	}
	return loss
}

// close commits the workspace and releases its lease.
func (w *workspace) close(ctx context.Context) error {
	if w == nil {
		return nil
	}
	return w.noteLoss(w.fs.Close(ctx))
}

// pinLabel marks a pause's snapshot with the ID of its sandbox.
const pinLabel = "sandbox-id"

// pin commits, and keeps the tree as a snapshot for the resume. A read-only
// workspace cannot change, and gets none.
func (w *workspace) pin(ctx context.Context) (name string, err error) {
	if w.writer() == nil {
		return "", nil
	}
	r := w.v.claim.record()
	name = volume.GeneratedName("pause")
	labels := map[string]string{"sandbox": r.Name, pinLabel: r.ID}
	_, err = w.writer().Snapshot(ctx, volume.Snapshot{Name: name, Kind: volume.KindPause, Labels: labels})
	return name, w.noteLoss(err)
}

// sincePin returns the tree that a pause pinned, and whether the workspace
// differs from it.
func (w *workspace) sincePin(ctx context.Context, name string) (before volume.Root, changed bool, err error) {
	if w.writer() == nil {
		return before, false, nil
	}
	pin, err := w.writer().FindSnapshot(ctx, name)
	if errors.Is(err, volume.ErrNotFound) {
		return before, false, errOtherWorkspace(w.v.name)
	} else if err == nil {
		err = w.writer().Commit(ctx)
	}
	now, release := w.writer().Hold()
	release()
	return pin.Root, now != pin.Root, err
}

func errOtherWorkspace(sandbox string) error {
	return cannotResume(sandbox, errors.New("its workspace is not the one that it was paused with"))
}

func (r *record) pins(s volume.Snapshot) bool {
	id := s.Labels[pinLabel]
	return s.Kind == volume.KindPause && (id == r.ID || id != "" && id == r.PinnedBy)
}

// dropPins removes the snapshots of a sandbox's earlier pauses. One that stays
// only takes space, until the next call.
func (w *workspace) dropPins(ctx context.Context) {
	if w.writer() == nil {
		return
	}
	r := w.v.claim.record()
	if err := removeSnapshots(ctx, w.writer(), r.pins); err != nil {
		w.v.log.Warn("cannot remove the snapshot of a pause", "error", err)
	}
}

// unpin is dropPins for a sandbox that does not run. It needs the workspace's
// lease only if there is a pin.
func (m *Manager) unpin(ctx context.Context, r record) error {
	if !r.hasWorkspace() {
		return nil
	}
	if err := m.dropSnapshots(ctx, r, r.pins); err != nil {
		return fmt.Errorf("remove the snapshot of its pause: %w", err)
	}
	return nil
}

// canUnpin returns who keeps unpin from the lease that it needs.
func (m *Manager) canUnpin(ctx context.Context, r record) error {
	head, err := m.store.ReadHead(ctx, r.mounted())
	if err != nil || head.State != volume.Live || head.Lease == nil || !head.Lease.Standing() {
		return err
	}
	all, err := m.store.Snapshots(ctx, head.Snapshots)
	if err == nil && slices.ContainsFunc(all, r.pins) {
		return workspaceBusy(head.Lease.Holder, head.Lease.Expires)
	}
	return err
}

// snapshotsOf returns nothing for a workspace that does not exist.
func (m *Manager) snapshotsOf(ctx context.Context, name string) ([]volume.Snapshot, error) {
	head, err := m.store.ReadHead(ctx, name)
	if err != nil || head.State != volume.Live {
		return nil, err
	}
	return m.store.Snapshots(ctx, head.Snapshots)
}

func (m *Manager) dropSnapshots(ctx context.Context, r record, doomed func(volume.Snapshot) bool) error {
	if all, err := m.snapshotsOf(ctx, r.mounted()); err != nil || !slices.ContainsFunc(all, doomed) {
		return err
	}
	w, err := m.store.Open(ctx, r.mounted(), volume.Options{Purpose: "sandbox " + r.Name})
	if err != nil {
		return err
	}
	return errors.Join(removeSnapshots(ctx, w, doomed), w.Close(ctx))
}
