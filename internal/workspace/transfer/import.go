package transfer

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
)

const (
	// importMemory bounds the first pieces of objects that have been fetched ahead.
	importMemory = 64 << 20
	// maxVersions is how often an object may change under an import.
	maxVersions = 4
)

type importer struct {
	*job
	ctx       context.Context // of the whole import
	workspace string
	out       *editStream // nil until the first edit

	// Only the goroutine that runs plan uses these.
	steps   *steps
	listing *s3io.Listing
	memory  *semaphore.Weighted
	open    []openDir // the tree's directories that lead to the current key
}

type openDir struct {
	key   string
	stays bool // something beneath it is not removed
}

// Import keeps the contract of snapshot.Import.
func Import(ctx context.Context, s *volume.Store, workspace, url string, opts Options) (Result, error) {
	j, err := newJob(ctx, s, url, opts, !opts.Delete)
	if err != nil {
		return Result{}, err
	}
	im := &importer{job: j, ctx: ctx, workspace: workspace, memory: semaphore.NewWeighted(importMemory)}
	r, err := control.Read(ctx, s, volume.Spec{Workspace: workspace})
	if err == nil {
		defer r.Close()
		err = j.open(ctx, r)
	} else if errors.Is(err, volume.ErrNotFound) {
		j.result.Created, err = true, nil
	}
	if err == nil {
		err = im.commit(runSteps(ctx, width, im.plan))
	}
	if err != nil {
		return Result{}, err
	}
	if !j.DryRun {
		j.record.save(ctx, func(ctx context.Context) (volume.Token, error) {
			point, err := s.Resolve(ctx, volume.Spec{Workspace: workspace})
			return point.Workspace, err
		})
	}
	return j.result, j.result.conflictError()
}

// edits starts the import in the workspace, at the first call. An import that finds
// nothing to change thus needs no lease.
func (im *importer) edits() *editStream {
	if im.out == nil {
		im.out = startEdits(im.ctx, im.store, im.workspace)
	}
	return im.out
}

func (im *importer) edit(kind vfs.EditKind, r *row, clears bool) error {
	if im.DryRun {
		return nil
	}
	return im.edits().edit(vfs.Edit{Kind: kind, Path: im.path(r.key), Seen: r.digest, Clears: clears})
}

// commit makes the edits, or drops them if failure is not nil.
func (im *importer) commit(failure error) error {
	if im.out == nil {
		return failure
	}
	imported, err := im.out.finish(failure)
	im.result.Created, im.result.Kept = imported.Created, imported.Kept
	unseen := imported.Overwritten
	for _, n := range unseen.First {
		note(&im.result.Overwritten, strings.TrimPrefix(n.Path, im.Path+"/"), 0, n.Reason)
	}
	im.result.Overwritten.Count += unseen.Count - int64(len(unseen.First))
	return err
}

// plan adds the steps for every key.
func (im *importer) plan(s *steps) error {
	im.steps, im.listing = s, im.objects.List(s.ctx, im.hidden)
	defer im.listing.Close()
	// A mistyped prefix must not pass for an empty one.
	if first, err := im.listing.Peek(); err != nil {
		return err
	} else if first == nil && im.record.pairs()() == nil {
		return fmt.Errorf("objects beneath %q: %w; name a prefix that has some, not a single object", im.url, volume.ErrNotFound)
	}
	if im.dir == 0 {
		if err := s.add(nil, func() error { return im.edit(vfs.PutDir, &row{}, false) }); err != nil {
			return err
		}
	}
	if err := im.rows(s.ctx, im.listing, im.visit); err != nil {
		return err
	}
	return im.leave("")
}

// leave closes the directories that do not lead to key, and with Delete removes
// those in which nothing stays.
func (im *importer) leave(key string) error {
	for len(im.open) > 0 {
		dir := im.open[len(im.open)-1]
		if strings.HasPrefix(key, dir.key) {
			break
		}
		im.open = im.open[:len(im.open)-1]
		if dir.stays {
			im.stay()
		} else if err := im.remove(vfs.RemoveDir, &row{key: dir.key}); err != nil {
			return err
		}
	}
	return nil
}

// stay keeps the directories that lead to the current key.
func (im *importer) stay() {
	if len(im.open) > 0 {
		im.open[len(im.open)-1].stays = true
	}
}

func (im *importer) visit(r *row) error {
	if err := im.leave(r.key); err != nil {
		return err
	}
	if im.Delete && r.file != nil && r.isDir() {
		im.open = append(im.open, openDir{key: r.key})
	}
	switch {
	case r.object != nil:
		im.stay()
		return im.visitObject(r)
	case r.file == nil:
		return im.steps.then(func() { im.record.set(r.key, nil) })
	case !im.Delete:
	case r.unfit != "":
		im.stay()
	case !r.isDir():
		return im.remove(vfs.RemoveFile, r)
	}
	return nil
}

func (im *importer) remove(kind vfs.EditKind, r *row) error {
	return im.steps.add(nil, func() error {
		size := int64(0)
		if kind == vfs.RemoveFile {
			size = int64(r.file.Size)
			if !r.fileUnchanged() {
				note(&im.result.Overwritten, r.key, size, "had content that was never exported, and is removed")
			}
			im.record.set(r.key, nil)
		}
		note(&im.result.Removed, r.key, size, "has no object")
		return im.edit(kind, r, false)
	})
}

// visitObject decides on a key that has an object.
func (im *importer) visitObject(r *row) error {
	size, why := r.object.Size, whyNoFile(r.object)
	if why == "" && !r.isDir() {
		if beneath, err := im.listing.Beneath(r.key); err != nil {
			return err
		} else if beneath {
			why = "is also the directory of other keys"
		}
	}
	if why != "" {
		return im.steps.then(func() { note(&im.result.LeftOut, r.key, size, why) })
	}

	var clash bool
	if r.file == nil || !r.file.IsRegular() && !r.file.IsDir() {
		there, obstructed, err := im.at(im.steps.ctx, r.key)
		if err != nil {
			return err
		}
		clash, r.file = obstructed || there.Ino != 0, nil
	}
	switch {
	case clash && !im.Delete && !im.Force:
		return im.steps.then(func() {
			note(&im.result.Conflicts, r.key, size, "has something of another type in its way; move that, or use --force")
		})
	case r.isDir() && r.file != nil:
		return nil
	case r.isDir():
		return im.steps.add(nil, func() error {
			im.copied(r, 0, clash)
			return im.edit(vfs.PutDir, r, clash)
		})
	case r.file != nil && r.objectUnchanged() && (r.fileUnchanged() || !im.Force):
		return im.steps.then(func() { im.unchanged(r, r.fileUnchanged()) })
	case im.DryRun && !r.mayBeKnown():
		return im.steps.then(func() { im.copied(r, size, clash) })
	}
	return im.copy(r, clash)
}

func (im *importer) unchanged(r *row, same bool) {
	if same {
		im.result.Unchanged++
	} else {
		note(&im.result.Newer, r.key, int64(r.file.Size), "was changed only in the workspace")
	}
}

func (im *importer) copied(r *row, size int64, clash bool) {
	why := "is new"
	switch {
	case clash:
		note(&im.result.Overwritten, r.key, 0, "had something of another type in its way")
	case r.file != nil:
		why = "has changed"
		if !r.fileUnchanged() {
			note(&im.result.Overwritten, r.key, int64(r.file.Size), "had content that was never exported")
		}
	}
	note(&im.result.Copied, r.key, size, why)
}

// copy fetches the first piece of an object ahead, and the rest when its step finishes.
func (im *importer) copy(r *row, clash bool) error {
	ctx, weight := im.steps.ctx, min(r.object.Size, pieceSize)
	if err := im.memory.Acquire(ctx, weight); err != nil {
		return err
	}
	im.advance(0, r.object.Size)
	var v version
	var gone bool
	fetch := func() (err error) {
		v, err = im.fetch(ctx, *r.object)
		gone = errors.Is(err, objstore.ErrNotFound)
		if gone {
			return nil
		}
		return err
	}
	return im.steps.add(fetch, func() (err error) {
		defer im.memory.Release(weight)
		for try := 1; !gone && ctx.Err() == nil; try++ {
			err = im.put(ctx, r, v, clash)
			if !errors.Is(err, s3io.ErrChanged) {
				return err
			}
			if try == maxVersions {
				return fmt.Errorf("%w, %d times over, so nothing is imported; try again once it is at rest", err, try)
			}
			if err = fetch(); err != nil {
				return err
			}
		}
		note(&im.result.LeftOut, r.key, 0, "was deleted during the import")
		return nil
	})
}

// put gives the file one version of its object, unless the bytes turn out to be what the
// file or the record has.
func (im *importer) put(ctx context.Context, r *row, v version, clash bool) error {
	// An object that is in memory whole is compared first, so that an unchanged one is
	// never sent to the workspace.
	whole := v.Size <= pieceSize
	take, stage := discard, func() error { return im.edits().stage(im.path(r.key), v.Size, v.Modified) }
	if !whole && !im.DryRun {
		if err := stage(); err != nil {
			return err
		}
		take = im.out.data
	}
	got, err := im.read(ctx, v, func(data []byte) error {
		im.advance(int64(len(data)), 0)
		return take(data)
	})
	if err != nil {
		return err
	}
	im.record.set(r.key, got)
	if same := got.digest == r.digest; same || r.file != nil && r.last != nil && got.digest == r.last.digest && !im.Force {
		im.unchanged(r, same)
		return nil
	}
	if whole && !im.DryRun {
		if err := stage(); err != nil {
			return err
		} else if err := im.out.data(v.first); err != nil {
			return err
		}
	}
	im.copied(r, v.Size, clash)
	return im.edit(vfs.PutFile, r, clash)
}
