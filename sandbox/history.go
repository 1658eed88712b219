package sandbox

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/compare"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/merge"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/pathfilter"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// Created is the name of the snapshot that every sandbox has: its workspace when it was made.
const Created = "created"

// History has the snapshots of one sandbox's workspace, private or named. Its calls see all that
// the jobs have written, and wake no sandbox. A path is relative to the workspace's root, or
// absolute as in the guest.
type History struct {
	*parts
	name string
	peer func(context.Context, *model.HeldElsewhereError) error
}

// History returns the history of a sandbox.
func (m *Manager) History(name string) History { return History{parts: m.parts, name: name} }

// WithPeers lets a diff or a merge read a second sandbox that another daemon holds. sync must have
// that daemon call Sync. Without it, such a call fails with the second one's *model.HeldElsewhereError.
func (h History) WithPeers(sync func(context.Context, *model.HeldElsewhereError) error) History {
	h.peer = sync
	return h
}

// Sync returns once the store has all that the jobs have written to the workspace.
func (h History) Sync(ctx context.Context) error {
	r, err := h.find(ctx, h.name)
	if err == nil {
		err = h.reach(ctx, r)
	}
	if err != nil {
		return err
	}
	return inTermsOf(control.Settle(ctx, h.store, r.WorkspaceName()), r)
}

// Snapshot keeps the workspace as it is now, and returns once that is in the store.
func (h History) Snapshot(ctx context.Context, name string, labels map[string]string) (info snapshot.Info, err error) {
	if err := checkOwnSnapshot(name); err != nil {
		return info, err
	}
	err = h.change(ctx, func(ctx context.Context, r record.Record) error {
		if err := checkPersisted(r); err != nil {
			return err
		}
		taken, err := control.Snapshot(ctx, h.store, r.WorkspaceName(), name, labels)
		info = describeSnapshot(r, taken)
		h.events.changed(r, model.EventSnapshot, name, err)
		return err
	})
	return info, err
}

// RemoveSnapshot removes a snapshot, unless the sandbox needs it.
func (h History) RemoveSnapshot(ctx context.Context, name string) error {
	if err := checkOwnSnapshot(name); err != nil {
		return err
	}
	return h.change(ctx, func(ctx context.Context, r record.Record) error {
		if name == workspaces.InitialName(r) {
			return checkOwnSnapshot(Created)
		}
		return control.RemoveSnapshot(ctx, h.store, r.WorkspaceName(), name)
	})
}

// checkOwnSnapshot fails unless users may give the name to a snapshot.
func checkOwnSnapshot(name string) error {
	if name == Created {
		return errcode.Errorf(errcode.Invalid, "the snapshot %q has the files that a sandbox began with, and comes and goes with it", Created)
	}
	return volume.CheckName("snapshot", name)
}

// Log lists the snapshots, the oldest first. With paths, it lists only those in which one of them changed.
func (h History) Log(ctx context.Context, paths ...string) ([]snapshot.Info, error) {
	r, err := h.find(ctx, h.name)
	if err != nil {
		return nil, err
	}
	all, err := h.workspaces.Log(ctx, r)
	all = slices.DeleteFunc(all, func(s volume.Snapshot) bool { return s.Kind == volume.KindJob })
	if err == nil && len(paths) > 0 {
		all, err = h.changing(ctx, r, all, paths)
	}
	if err != nil {
		return nil, inTermsOf(err, r)
	}
	list := make([]snapshot.Info, len(all))
	for i, s := range all {
		list[i] = describeSnapshot(r, s)
	}
	return list, nil
}

func (h History) changing(ctx context.Context, r record.Record, all []volume.Snapshot, paths []string) ([]volume.Snapshot, error) {
	paths, err := pathfilter.MountedAt(r.WorkspaceDir(), paths)
	if err == nil {
		err = h.records.HeldElsewhere(r)
	}
	if err != nil {
		return nil, err
	}
	now, err := control.Read(ctx, h.store, volume.Spec{Workspace: r.WorkspaceName()})
	if err != nil {
		return nil, err
	}
	defer now.Close()
	return compare.Changing(ctx, now, all, paths)
}

// describeSnapshot leaves Workspace empty if that is private.
func describeSnapshot(r record.Record, s volume.Snapshot) snapshot.Info {
	info := snapshot.Info{Name: s.Name, Kind: string(s.Kind), Created: s.Created, Labels: s.Labels, Bytes: s.Root.Bytes, Inodes: s.Root.Inodes}
	if r.HasNamedWorkspace() {
		info.Workspace = r.Workspace
	}
	if s.Name == workspaces.InitialName(r) {
		info.Name, info.Labels = Created, nil
	}
	return info
}

// RestoreOptions says what History.Restore brings back.
type RestoreOptions struct {
	Snapshot string   // any point; of a checkpoint, only the workspace's files come back
	Paths    []string // only what is at or beneath them; everything if there are none
}

// Restore puts the workspace back to a point. The result's Kept names a new snapshot that keeps what it
// replaced, and may be empty if nothing differed. The result lists paths with opts.Paths. A running
// guest sees the files on return, and any other when it next runs.
func (h History) Restore(ctx context.Context, opts RestoreOptions) (restored snapshot.Merged, err error) {
	if err := validatePoint(opts.Snapshot); err != nil {
		return restored, err
	}
	point, err := h.snapshotAt(ctx, h.name, opts.Snapshot) // before the lock, which reading a job's entry may take
	if err != nil {
		return restored, err
	}
	err = h.change(ctx, func(ctx context.Context, r record.Record) error {
		source, err := h.locate(ctx, sandboxTree{r, point})
		if err != nil {
			return err
		}
		if restored, err = h.restore(ctx, r, source, opts.Paths); restored.Kept != "" {
			h.events.changed(r, model.EventRestore, opts.Snapshot, err)
		}
		return source.reword(err)
	})
	if err != nil {
		return snapshot.Merged{}, err
	}
	return restored, nil
}

func (h History) restore(ctx context.Context, r record.Record, from storedTree, paths []string) (_ snapshot.Merged, err error) {
	if len(paths) == 0 && from.checkpoint != nil && from.checkpoint.Checkpoint.SandboxID != r.ID {
		paths = []string{"."} // its inode numbers may mean other files to this guest, so go file by file
	}
	if len(paths) > 0 {
		paths, err = pathfilter.MountedAt(r.WorkspaceDir(), paths)
		// The other paths are to stay as the jobs left them, so the workspace must have that.
		if err = cmp.Or(err, checkPersisted(r)); err != nil {
			return snapshot.Merged{}, err
		}
	}
	var result merge.Result
	switch workspace := r.WorkspaceName(); {
	case from.Workspace != workspace:
		result, err = control.RestoreBorrowed(ctx, h.store, workspace, from.Spec, paths, func() error { return h.confirm(ctx, from) })
	case len(paths) > 0:
		result, err = control.RestorePaths(ctx, h.store, workspace, from.Snapshot, paths)
	default:
		result.Kept, err = control.Restore(ctx, h.store, workspace, from.Snapshot)
	}
	return snapshot.Merged(result), err
}

// Merge is snapshot.Merge into this sandbox. from and opts.Base are SANDBOX or SANDBOX@SNAPSHOT.
func (h History) Merge(ctx context.Context, from string, opts snapshot.MergeOptions) (merged snapshot.Merged, err error) {
	merge := func(ctx context.Context, r record.Record) (err error) {
		merged, err = h.merge(ctx, r, from, opts)
		return err
	}
	if !opts.DryRun {
		err = h.change(ctx, merge)
		return merged, err
	}
	r, err := h.find(ctx, h.name)
	if err = cmp.Or(err, checkWritable(r)); err == nil {
		err = merge(ctx, r)
	}
	return merged, err
}

func (h History) merge(ctx context.Context, into record.Record, from string, opts snapshot.MergeOptions) (_ snapshot.Merged, err error) {
	involved := []record.Record{into}
	defer func() { err = inTermsOf(err, involved...) }()
	locate := func(text string) (volume.Spec, error) {
		t, err := h.findTree(ctx, text)
		if err != nil {
			return volume.Spec{}, err
		} else if strings.Contains(t.point, ":") {
			return volume.Spec{}, errcode.Errorf(errcode.Invalid, "a merge takes a sandbox or one of its snapshots, which %s is not", t)
		}
		involved = append(involved, t.of)
		stored, err := h.locate(ctx, t)
		return stored.Spec, err
	}
	how := ops.MergeOptions{Prefer: opts.Prefer, Exclude: opts.Exclude, DryRun: opts.DryRun}
	if err = h.reach(ctx, into); err == nil {
		how.Paths, err = pathfilter.MountedAt(into.WorkspaceDir(), opts.Paths)
	}
	if err == nil {
		how.From, err = locate(from)
	}
	if err == nil && opts.Base != "" {
		how.Base, err = locate(opts.Base)
	}
	if err != nil {
		return snapshot.Merged{}, err
	}
	result, err := control.Merge(ctx, h.store, into.WorkspaceName(), how)
	if result.Kept != "" {
		h.events.changed(into, model.EventMerge, from, err)
	}
	return snapshot.Merged(result), err
}

// DiffOptions says what History.Diff compares. The zero value gives all that the sandbox has
// changed since it was made.
type DiffOptions struct {
	// From is a point in the sandbox's history. The default is Created, or with To its files as they are now.
	From string
	// To is SANDBOX or SANDBOX@POINT. The default is this sandbox's files as they are now.
	To string
	snapshot.DiffOptions
}

// Diff is snapshot.Compare for sandboxes.
func (h History) Diff(ctx context.Context, opts DiffOptions, fn func(snapshot.Change) error) error {
	r, err := h.find(ctx, h.name)
	if err != nil {
		return err
	}
	if opts.Paths, err = pathfilter.MountedAt(r.WorkspaceDir(), opts.Paths); err != nil {
		return err
	}
	from, to := sandboxTree{r, opts.From}, sandboxTree{r, ""}
	if opts.To != "" {
		if to, err = h.findTree(ctx, opts.To); err != nil {
			return err
		}
	} else if opts.From == "" {
		from.point = Created
	}
	// The call may have to go to this sandbox's holder, which is best found out before any work.
	if slices.ContainsFunc([]sandboxTree{from, to}, func(t sandboxTree) bool { return t.of.ID == r.ID && t.needsHolder() }) {
		if err := h.records.HeldElsewhere(r); err != nil {
			return err
		} else if r.Lease != nil && isJobPoint(to.point) && h.records.HeldElsewhere(to.of) != nil {
			return errcode.Errorf(errcode.Invalid, "sandboxes %s and %s run on different daemons, and only its own knows a sandbox's jobs; "+
				"compare %s with a snapshot or a checkpoint, or pause one of them", r.Name, to.of.Name, to)
		}
	}
	before, err := h.read(ctx, from)
	if err != nil {
		return err
	}
	defer before.Close()
	after, err := h.read(ctx, to)
	if err != nil {
		return err
	}
	defer after.Close()
	return inTermsOf(snapshot.CompareTrees(ctx, before, after, opts.DiffOptions, fn), r, to.of)
}

// ReadDir is snapshot.ReadDir for a point, or without one for the files as they are now. As there,
// a path starts at the workspace's root even if it is absolute.
func (h History) ReadDir(ctx context.Context, point, dir string, fn func(snapshot.File) error) error {
	return h.withTree(ctx, point, func(t snapshot.Tree) error { return t.ReadDir(ctx, dir, fn) })
}

// ReadFile is snapshot.ReadFile, with a point and a path as for ReadDir.
func (h History) ReadFile(ctx context.Context, point, name string, dst io.Writer) error {
	return h.withTree(ctx, point, func(t snapshot.Tree) error { return t.ReadFile(ctx, name, dst) })
}

func (h History) withTree(ctx context.Context, point string, fn func(snapshot.Tree) error) error {
	r, err := h.find(ctx, h.name)
	if err != nil {
		return err
	}
	t := sandboxTree{r, point}
	reader, err := h.read(ctx, t)
	if err != nil {
		return err
	}
	defer reader.Close()
	return fn(snapshot.Tree{Reader: reader, Name: t.String()})
}

// change runs do under the sandbox's lock. If the sandbox has no VM, it also claims the record, so
// that other daemons pass their calls here, and do not find the workspace busy.
func (h History) change(ctx context.Context, do func(context.Context, record.Record) error) error {
	return h.lifecycle.change(ctx, h.name, func(ctx context.Context, r record.Record, v *vm) error {
		switch err := cmp.Or(h.checkHasHistory(r), checkWritable(r)); {
		case err != nil:
			return err
		case v != nil:
			v.activity.touch()
			return inTermsOf(do(ctx, r), r)
		case r.State != model.Paused && r.State != model.Stopped:
			return h.records.Refuse(r)
		}
		c, err := h.lifecycle.claim(ctx, r, nil)
		if err != nil {
			return err
		}
		if err = h.workspaces.AwaitReleased(ctx, r); err == nil {
			err = do(ctx, r)
		}
		return errors.Join(inTermsOf(err, r), errcode.Opaque(c.Release(ctx, nil)))
	})
}

func checkWritable(r record.Record) error {
	if r.ReadOnly {
		return errcode.Errorf(errcode.Forbidden, "the workspace of sandbox %s is read-only", r.Name)
	}
	return nil
}
