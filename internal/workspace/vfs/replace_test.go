package vfs

import (
	"syscall"
	"testing"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

// A takeover snapshot has such a tree if the first writer had stored nothing.
func TestTreeWithNoInodeGetsARoot(t *testing.T) {
	f, ctx := openOn(t, testenv.NewMemory(), 0), t.Context()
	must(0, f.Replace(ctx, nil, func(volume.Root) (volume.Root, error) { return volume.Root{}, nil }))
	must(f.Create(ctx, RootIno, "file", Inode{Mode: syscall.S_IFREG | 0o644}))
	if got := f.Usage().Inodes; got != 2 {
		t.Errorf("the totals count %d inodes, want the root and the file", got)
	}
}
