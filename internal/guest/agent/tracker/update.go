package tracker

import (
	"context"
	"fmt"
	"io"

	"wsfs/internal/guest/changes"
	"wsfs/tarutil"
)

// Update makes the directory match the host's archive, as tarutil.UpdateDir does. A patch is the
// paths to remove, and then an archive of what has changed. Nothing else may write meanwhile, or have
// written since the last Send.
func (t *Tracker) Update(ctx context.Context, src io.Reader, patch bool, mountPoints []string) (summary tarutil.Summary, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	dir := fmt.Sprintf("/proc/self/fd/%d", t.dir.Fd())
	opts := tarutil.UpdateOptions{MountPoints: mountPoints, Patch: patch, Beside: true}
	opts.Limits.Bytes, opts.AllowEmpty = 1<<62, true // the disk is the limit
	if patch {
		paths := changes.NewReader(src)
		err = paths.Each(func(r *changes.Record) error {
			opts.Removed = append(opts.Removed, string(r.Data))
			return nil
		})
		src = paths.Rest()
	}
	if err == nil {
		summary, err = tarutil.UpdateDirWith(ctx, src, dir, opts)
	}
	if err == nil && t.root != nil {
		t.accept(ctx, opts.Removed)
	}
	return summary, err
}

// accept brings the index up to date with what the host itself has put into the directory.
func (t *Tracker) accept(ctx context.Context, removed []string) {
	if t.newSender(ctx, nil).sendStill() != nil {
		t.forget() // so the host sends a listing
		return
	}
	for _, path := range removed {
		if d, name := t.resolve(path); d != nil { // it was kept for a mount, and is news to the host
			t.detach(d, name)
			d.markName(name)
		}
	}
	t.commit()
}
