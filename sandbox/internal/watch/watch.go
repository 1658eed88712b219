// Package watch turns the successive trees of a sandbox's workspace into a stream of changes. It keeps
// no changes: a cursor names trees in the store, from which any daemon works out the same ones again.
//
// Nothing pins those trees. The collector leaves one alone for its grace period after it was replaced.
package watch

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/storage/wire"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// Watch is one caller's stream.
type Watch struct {
	store *volume.Store
	path  string // from the workspace's root
	emit  func(model.FileChange) error

	at     cursor
	placed bool      // at has a tree
	toldAt time.Time // when the caller last got its position
}

// New checks that a sandbox can be watched as opts says. It makes no request.
func New(store *volume.Store, r record.Record, opts model.WatchOptions, emit func(model.FileChange) error) (_ *Watch, err error) {
	if !r.HasWorkspace() {
		return nil, errcode.Errorf(errcode.Invalid, "sandbox %s has a bucket as its workspace, whose changes cannot be watched", r.Name)
	} else if r.ReadOnly {
		return nil, errcode.Errorf(errcode.Invalid, "the workspace of sandbox %s is read-only, so it has no changes to watch", r.Name)
	}
	w := &Watch{store: store, emit: emit}
	if w.path, err = withinWorkspace(opts.Path, r.WorkspaceDir()); err != nil {
		return nil, err
	}
	scope := wire.Checksum(0, []byte(r.ID+"/"+w.path))
	if w.at.scope = scope; opts.Cursor == "" || opts.Cursor == model.CursorNow {
		return w, nil
	}
	if w.at, err = parseCursor(opts.Cursor); err == nil && w.at.scope != scope {
		err = errcode.Errorf(errcode.Invalid, "the cursor is from a watch of another path, or of another sandbox than the present %s", r.Name)
	}
	w.placed = true
	return w, err
}

func withinWorkspace(given, dir string) (string, error) {
	at := path.Clean(given)
	if rest, found := strings.CutPrefix(at+"/", dir+"/"); found {
		at = path.Clean(rest)
	}
	if path.IsAbs(at) || isWithin(at, "..") || strings.Contains(at, "\x00") {
		return "", errcode.Errorf(errcode.Invalid, "%.200q is not in the workspace, which is at %s; only that can be watched", given, dir)
	}
	return at, nil
}

// isWithin reports whether a path is dir, or is beneath it.
func isWithin(at, dir string) bool { return dir == "." || at == dir || strings.HasPrefix(at, dir+"/") }

// Tree returns the tree up to which the caller has all changes.
func (w *Watch) Tree() volume.Root { return w.at.tree }

// MoveTo emits the changes up to a tree, and now and then the position. Without a cursor, the first
// tree is where the watch begins.
func (w *Watch) MoveTo(ctx context.Context, tree volume.Root) (err error) {
	if !w.placed {
		w.at.tree, w.placed = tree, true
	}
	if w.at.told > 0 {
		err = w.compare(ctx, w.at.next)
	}
	if err == nil && w.at.tree.Ref != tree.Ref {
		err = w.compare(ctx, tree)
	}
	if errors.Is(err, pack.ErrDamaged) {
		w.at = cursor{scope: w.at.scope, tree: tree}
		err = w.send(model.FileChange{Type: model.EventMissed, Reason: "the store no longer has the files as they were at the cursor; list them again"})
	}
	if err == nil && time.Since(w.toldAt) >= model.Heartbeat {
		w.toldAt, err = time.Now(), w.send(model.FileChange{Type: model.EventPosition})
	}
	return err
}

func (w *Watch) send(change model.FileChange) error {
	change.Cursor = w.at.String()
	return w.emit(change)
}

// compare emits the changes up to the next tree, except those that the cursor has passed. Each is held
// back until another follows, so that the cursor of the last needs only that tree.
func (w *Watch) compare(ctx context.Context, next volume.Root) error {
	differ, err := vfs.Diff(ctx, w.store.AtRoot(w.at.tree), w.store.AtRoot(next))
	if err != nil {
		return err
	}
	defer differ.Close()
	c := comparison{ctx: ctx, path: w.path, before: vfs.At(w.store, w.at.tree), after: vfs.At(w.store, next)}
	var held model.FileChange
	for count, passed := uint64(0), w.at.told; ; {
		diff, found, err := differ.Next()
		if err != nil {
			return err
		} else if !found {
			break
		}
		changes := c.changesOf(diff)
		if c.err != nil {
			return c.err
		}
		for _, change := range changes {
			if held.Type != "" {
				w.at.told, w.at.next = count, next
				if err := w.send(held); err != nil {
					return err
				}
			}
			if count++; count > passed {
				held = change
			}
		}
	}
	if w.at = (cursor{scope: w.at.scope, tree: next}); held.Type == "" {
		return nil
	}
	return w.send(held)
}

// comparison says what the differences between two trees mean for a watched path.
type comparison struct {
	ctx           context.Context
	path          string
	before, after *vfs.FS
	err           error // of the first look-up that has failed
}

func (c *comparison) changesOf(diff vfs.Difference) []model.FileChange {
	switch {
	case diff.From != "":
		return c.changesOfRename(diff)
	case !isWithin(diff.Path, c.path):
		return nil
	case diff.Before.Mode == 0 && diff.Path == ".":
		return nil // the workspace's first commit
	case diff.Before.Mode == 0 || diff.After.Mode == 0 || slices.Contains(diff.Fields, "type"):
		return slices.Concat(change(model.FileRemoved, diff.Path, diff.Before), change(model.FileCreated, diff.Path, diff.After))
	}
	return modifications(diff)
}

// changesOfRename makes a removal or a creation of a rename that has only one end within the watched path.
func (c *comparison) changesOfRename(diff vfs.Difference) (changes []model.FileChange) {
	from, to := isWithin(diff.From, c.path), isWithin(diff.Path, c.path)
	switch {
	case from && to && c.movedWithItsDir(diff):
		return modifications(diff)
	case from && to:
		changes = append(changes, model.FileChange{Type: model.FileRenamed, Path: diff.Path, From: diff.From, Dir: diff.After.IsDir()})
		changes = append(changes, modifications(diff)...)
	case from:
		changes = change(model.FileRemoved, diff.From, diff.Before)
	case to:
		changes = change(model.FileCreated, diff.Path, diff.After)
	}
	if from {
		// As when a log is rotated, another file may have taken the old name.
		return append(changes, change(model.FileCreated, diff.From, c.find(c.after, diff.From))...)
	}
	// A directory above the watched path takes that along.
	left, arrived := isWithin(c.path, diff.From), !to && isWithin(c.path, diff.Path)
	if left {
		changes = append(changes, change(model.FileRemoved, c.path, c.find(c.before, c.path))...)
	}
	if left || arrived {
		changes = append(changes, change(model.FileCreated, c.path, c.find(c.after, c.path))...)
	}
	return changes
}

// movedWithItsDir reports whether a file has another path only because a directory above it was renamed.
func (c *comparison) movedWithItsDir(diff vfs.Difference) bool {
	return path.Base(diff.From) == path.Base(diff.Path) && c.find(c.before, path.Dir(diff.From)).Ino == c.find(c.after, path.Dir(diff.Path)).Ino
}

// find returns the zero Inode if nothing is at a path.
func (c *comparison) find(tree *vfs.FS, at string) vfs.Inode {
	n, err := tree.Resolve(c.ctx, at)
	if err == nil {
		return n
	} else if err != syscall.ENOENT && err != syscall.ENOTDIR && err != syscall.ENAMETOOLONG && c.err == nil { //nolint:errorlint // one that is wrapped is from the host's disk
		c.err = err
	}
	return vfs.Inode{}
}

// change returns one change, or none if there is no such file.
func change(kind model.EventType, at string, file vfs.Inode) []model.FileChange {
	if file.Mode == 0 {
		return nil
	}
	return []model.FileChange{{Type: kind, Path: at, Dir: file.IsDir()}}
}

func modifications(diff vfs.Difference) (changes []model.FileChange) {
	has := func(field string) bool { return slices.Contains(diff.Fields, field) }
	if has("content") || has("mtime") {
		changes = change(model.FileWritten, diff.Path, diff.After)
	}
	if has("mode") || has("owner") || has("xattrs") {
		changes = append(changes, change(model.FileModeSet, diff.Path, diff.After)...)
	}
	return changes
}
