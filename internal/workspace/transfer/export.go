package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// exportMemory bounds the data being uploaded or downloaded.
const exportMemory = 3 * s3io.UploadMemory

const (
	forceHint     = "; import it first, or use --force"
	changedDuring = "was changed by someone else during the export" + forceHint
)

type exporter struct {
	*job
	memory *semaphore.Weighted

	// Only the goroutine that runs plan uses these.
	steps   *steps
	listing *s3io.Listing
	inWay   []string // upcoming directories whose name an object has
	clashed bool     // a file had to wait for objects in its way
}

// outcome is what became of one key.
type outcome struct {
	report      *tarutil.Report // nil if nothing had to be done
	reason      string
	overwritten bool     // content is gone that the workspace never had
	pair        *pair    // for the record
	dropped     []string // headers of the old object
}

// Export keeps the contract of snapshot.Export.
func Export(ctx context.Context, s *volume.Store, spec volume.Spec, url string, opts Options) (Result, error) {
	j, err := newJob(ctx, s, url, opts, false)
	if err != nil {
		return Result{}, err
	}
	r, err := control.Read(ctx, s, spec)
	if err != nil {
		return Result{}, err
	}
	defer r.Close()
	if err := j.open(ctx, r); err != nil {
		return Result{}, err
	} else if j.dir == 0 {
		return Result{}, fmt.Errorf("directory %q in %s: %w", j.Path, spec, volume.ErrNotFound)
	}
	pass := func() (clashed bool, err error) {
		ex := &exporter{job: j, memory: semaphore.NewWeighted(exportMemory)}
		err = runSteps(ctx, width, ex.plan)
		if !j.DryRun {
			j.record.save(ctx, func(context.Context) (volume.Token, error) { return r.Point().Workspace, nil })
		}
		return ex.clashed, err
	}
	clashed, err := pass()
	if first := j.result; err == nil && clashed && first.Removed.Count > 0 && !j.DryRun {
		// What was in the way may be gone now. No key that this pass found taken may
		// be forced, since whoever wrote it did so during the export.
		j.result, j.Force = Result{Copied: first.Copied, Removed: first.Removed, Overwritten: first.Overwritten, Changed: first.Changed}, false
		_, err = pass()
		j.result.Unchanged = first.Unchanged
	}
	if err != nil {
		if done := j.result; !j.DryRun && done.Copied.Count+done.Removed.Count > 0 {
			err = fmt.Errorf("%w; %d objects are written and %d deleted, and a repeat does the rest", err, done.Copied.Count, done.Removed.Count)
		}
		return j.result, err
	}
	return j.result, j.result.conflictError()
}

func (ex *exporter) plan(s *steps) error {
	ex.steps, ex.listing = s, ex.objects.List(s.ctx, "")
	defer ex.listing.Close()
	return ex.rows(s.ctx, ex.listing, ex.visit)
}

func (ex *exporter) visit(r *row) error {
	ex.inWay = slices.DeleteFunc(ex.inWay, func(dir string) bool { return r.key > dir && !strings.HasPrefix(r.key, dir) })
	if r.unfit != "" {
		// Leave an object of that name alone: it is neither overwritten nor deleted.
		return ex.settle(r, outcome{report: &ex.result.LeftOut, reason: r.unfit})
	}
	switch {
	case r.file == nil && r.object == nil:
		return ex.steps.then(func() { ex.record.set(r.key, nil) })
	case r.file == nil:
		return ex.visitWithoutFile(r)
	case r.isDir() && (r.object != nil || r.file.Size > 0):
		return nil
	case r.object == nil:
		clash := slices.ContainsFunc(ex.inWay, func(dir string) bool { return strings.HasPrefix(r.key, dir) })
		if !clash && !r.isDir() {
			var err error
			if clash, err = ex.listing.Beneath(r.key); err != nil {
				return err
			}
		}
		if clash && (!ex.DryRun || !ex.Delete) {
			ex.clashed = true
			return ex.settle(r, outcome{report: &ex.result.Conflicts, reason: "would make one name both an object and a directory; use --delete"})
		}
	case r.objectUnchanged() && r.fileUnchanged():
		return ex.settle(r, outcome{})
	}
	return ex.start(r, ex.write)
}

// visitWithoutFile decides on an object that has no file.
func (ex *exporter) visitWithoutFile(r *row) error {
	if why := whyNoFile(r.object); why != "" && ex.Delete {
		return ex.settle(r, outcome{report: &ex.result.LeftOut, reason: why + ", so it is not deleted"})
	} else if why != "" {
		return nil
	}
	if n, _, err := ex.at(ex.steps.ctx, r.key); err != nil {
		return err
	} else if n.IsDir() {
		ex.inWay = append(ex.inWay, r.key+"/")
	}
	if !ex.Delete {
		return nil
	}
	return ex.start(r, ex.remove)
}

// settle queues the outcome of a key that needs no request.
func (ex *exporter) settle(r *row, o outcome) error {
	return ex.steps.then(func() { ex.finish(r, o) })
}

// start runs work for a key in the background, and queues its outcome.
func (ex *exporter) start(r *row, work func(context.Context, *row) (outcome, error)) error {
	var o outcome
	return ex.steps.add(func() (err error) {
		o, err = work(ex.steps.ctx, r)
		return err
	}, func() error {
		ex.finish(r, o)
		return nil
	})
}

func (ex *exporter) finish(r *row, o outcome) {
	var size int64
	if r.file == nil {
		size = r.object.Size
	} else if r.file.IsRegular() {
		size = int64(r.file.Size)
	}
	if o.report != nil {
		note(o.report, r.key, size, o.reason)
	} else if !r.isDir() {
		ex.result.Unchanged++
	}
	if o.overwritten {
		note(&ex.result.Overwritten, r.key, r.object.Size, "had content that was never imported")
	}
	if o.report == &ex.result.Copied && r.file.IsRegular() && r.file.Nlink > 1 {
		note(&ex.result.Changed, r.key, size, "is a hard link, and becomes an object of its own")
	}
	if len(o.dropped) > 0 {
		note(&ex.result.Changed, r.key, size, "no longer has "+strings.Join(o.dropped, ", ")+", which described its old content")
	}
	if !r.isDir() && (o.pair != nil || o.report == &ex.result.Removed) {
		ex.record.set(r.key, o.pair)
	}
}

// reserve waits until there is memory to move an object of that size.
func (ex *exporter) reserve(ctx context.Context, size int64) (release func(), err error) {
	weight := min(2*size, s3io.UploadMemory)
	return func() { ex.memory.Release(weight) }, ex.memory.Acquire(ctx, weight)
}

// inspect reads an object to see what it holds. It returns nil if that is gone,
// or keeps changing.
func (ex *exporter) inspect(ctx context.Context, object objstore.Info) (*pair, error) {
	release, err := ex.reserve(ctx, object.Size)
	if err != nil {
		return nil, err
	}
	defer release()
	var got *pair
	v, err := ex.fetch(ctx, object)
	if err == nil {
		got, err = ex.read(ctx, v, discard)
	}
	if errors.Is(err, objstore.ErrNotFound) || errors.Is(err, s3io.ErrChanged) {
		return nil, nil
	}
	return got, err
}

// write uploads a file. It does not if the object has the same bytes already, or, without
// Force, if someone else has changed the object.
func (ex *exporter) write(ctx context.Context, r *row) (o outcome, err error) {
	o = outcome{report: &ex.result.Copied, reason: "is new"}
	old := ""
	if r.object != nil {
		o.reason, old = "has changed", r.object.ETag
		unchanged := r.objectUnchanged()
		if !unchanged && r.mayBeKnown() {
			got, err := ex.inspect(ctx, *r.object)
			if err != nil || got != nil && got.digest == r.digest {
				return outcome{pair: got}, err
			}
			unchanged = got != nil && got.etag == old && r.last != nil && got.digest == r.last.digest
		}
		switch {
		case unchanged:
		case ex.Force:
			o.overwritten = true
		case r.fileUnchanged():
			return outcome{report: &ex.result.Newer, reason: "was changed only in the bucket"}, nil
		case r.last == nil:
			return outcome{report: &ex.result.Conflicts, reason: "has an object with other content, which was never imported" + forceHint}, nil
		default:
			return outcome{report: &ex.result.Conflicts, reason: "was changed on both sides" + forceHint}, nil
		}
	}
	if ex.DryRun {
		return o, nil
	}

	written, err := ex.upload(ctx, r, old)
	o.pair, o.dropped = &pair{etag: written.ETag, size: int64(r.file.Size), digest: r.digest}, written.Dropped
	switch {
	case errors.Is(err, objstore.ErrInvalidKey):
		return outcome{report: &ex.result.LeftOut, reason: "has a name that the server refuses"}, nil
	case !errors.Is(err, objstore.ErrConflict):
		return o, err
	case r.isDir():
		return o, nil
	}
	// The conflicting object may be our own, from an attempt whose reply was lost.
	o.pair, err = ex.inspect(ctx, objstore.Info{Key: r.key, Size: o.pair.size})
	if o.pair == nil || o.pair.digest != r.digest {
		o = outcome{report: &ex.result.Conflicts, reason: changedDuring}
	}
	return o, err
}

func (ex *exporter) upload(ctx context.Context, r *row, old string) (s3io.Written, error) {
	size := int64(r.file.Size) // a directory gets here only if it is empty
	ex.advance(0, size)
	release, err := ex.reserve(ctx, size)
	if err != nil {
		return s3io.Written{}, err
	}
	defer release()
	again := false
	return ex.objects.Put(ctx, r.key, old, size, func(w io.Writer) error {
		if again {
			ex.advance(0, size)
		}
		again = true
		buf := make([]byte, min(size, vfs.MaxWrite))
		for offset := int64(0); offset < size; offset += int64(len(buf)) {
			n, err := ex.tree.Read(ctx, r.file.Ino, uint64(offset), buf)
			if err != nil {
				return fmt.Errorf("read %q: %w", ex.path(r.key), err)
			}
			if _, err := w.Write(buf[:n]); err != nil {
				return err
			}
			ex.advance(int64(n), 0)
		}
		return nil
	})
}

// remove deletes an object that has no file, unless its bytes are someone else's.
func (ex *exporter) remove(ctx context.Context, r *row) (o outcome, err error) {
	unchanged := r.isDir() || r.objectUnchanged()
	if !unchanged && r.last != nil && r.last.size == r.object.Size {
		got, err := ex.inspect(ctx, *r.object)
		if err != nil {
			return o, err
		}
		unchanged = got != nil && got.etag == r.object.ETag && got.digest == r.last.digest
	}
	if !unchanged && !ex.Force {
		return outcome{report: &ex.result.Conflicts, reason: "has no file, but its content was never imported" + forceHint}, nil
	}
	if !ex.DryRun {
		err = ex.objects.Remove(ctx, r.key, r.object.ETag)
	}
	if errors.Is(err, objstore.ErrConflict) {
		return outcome{report: &ex.result.Conflicts, reason: changedDuring}, nil
	}
	return outcome{report: &ex.result.Removed, reason: "has no file", overwritten: !unchanged}, err
}
