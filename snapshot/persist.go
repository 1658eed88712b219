package snapshot

import (
	"context"
	"io"

	"wsfs/fs"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// PersistOptions configures Persist. The zero value is ready to use.
type PersistOptions struct {
	tarutil.WriteOptions
	// Progress, if set, is told how many of the tree's bytes have been dealt with.
	Progress func(done, total int64)
}

// Persist writes spec to dst as an archive of one point in time. It needs no mount, and
// does not block the workspace's writer. The same snapshot gives the same bytes. After an
// error, dst holds an unfinished archive that no reader of ours accepts.
func Persist(ctx context.Context, s *fs.Store, spec string, dst io.Writer, opts PersistOptions) (tarutil.Summary, error) {
	r, err := read(ctx, s, spec)
	if err != nil {
		return tarutil.Summary{}, err
	}
	defer r.Close()
	return ops.Persist(ctx, vfs.New(r), dst, ops.PersistOptions(opts))
}
