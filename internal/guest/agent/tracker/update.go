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
	opts := tarutil.ReadOptions{Limits: tarutil.Limits{Bytes: 1 << 62}, AllowEmpty: true} // the disk is the limit
	var removed []string
	if patch {
		paths := changes.NewReader(src)
		err = paths.Each(func(r *changes.Record) error {
			removed = append(removed, string(r.Data))
			return nil
		})
		if err == nil {
			summary, err = tarutil.PatchDir(ctx, paths.Rest(), dir, opts, mountPoints, removed)
		}
	} else {
		summary, err = tarutil.UpdateDir(ctx, src, dir, opts, mountPoints)
	}
	if err == nil && t.root != nil {
		t.accept(ctx, removed)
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
