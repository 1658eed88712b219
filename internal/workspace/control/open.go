package control

import (
	"context"
	"io"

	"wsfs/internal/workspace/vfs"
)

// Overwrite makes an open workspace hold the tree in an archive, and keeps no
// snapshot of what it held. An archive of the tree as it is changes nothing.
func Overwrite(ctx context.Context, fs *vfs.FS, src io.Reader, opts HydrateOptions) error {
	_, err := hydrate(ctx, fs, Request{Op: OpHydrate, Hydrate: opts, fresh: true}, src)
	return err
}
