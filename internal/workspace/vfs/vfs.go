// Package vfs is the filesystem core: the POSIX rules of a workspace, over the
// ordered map of package volume. It addresses files by inode number, and knows
// nothing of kernels or mounts.
//
// It checks no permissions, which is the job of the kernel in front of it. Every call is
// atomic, unless it frees more than 4 GiB of a file. A call that POSIX refuses returns a
// bare syscall.Errno, and an inode that does not exist is ESTALE. Every call that takes a
// context honours pack.NoWait, except those that work on a whole tree.
package vfs

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"syscall"

	"wsfs/internal/base/keylock"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
)

// FS is a tree of files. It is safe for concurrent use.
type FS struct {
	vol    volume.Volume  // a *volume.Writer, Reader or Draft, or a *following
	writer *volume.Writer // nil unless vol is one
	quota  int64
	local  bool    // Fsync stops at the local disk
	sweeps *sweeps // nil in a tree that is being built

	rules    *ruleChecker   // nil unless it is from WithRules
	owners   OwnerMap       // zero unless it is from Showing
	announce func(uint64)   // nil unless it is from Announcing
	replaced *atomic.Uint64 // counts the calls of Replace; set with writer

	replacing keylock.Mutex // held through Replace; guards watcher
	watcher   Watcher
}

// Options says how to open a workspace.
type Options struct {
	volume.Options
	// Quota bounds the bytes of file data; zero means no bound. Past it, growth
	// fails with ENOSPC.
	Quota int64
	// FsyncLocal makes Fsync wait for the local disk and not for the store.
	FsyncLocal bool
}

// New returns the tree in a Reader or a Draft.
func New(vol volume.Volume) *FS { return &FS{vol: vol, sweeps: new(sweeps)} }

// At returns a read-only view of a stored tree, which the caller keeps from the
// collector.
func At(s *volume.Store, root volume.Root) *FS { return New(s.AtRoot(root)) }

// Open opens a workspace for writing. The root of a new one belongs to this process's
// user. Files that were unlinked but open under an earlier writer are removed, unless
// that writer's session continues.
func Open(ctx context.Context, s *volume.Store, name string, opts Options) (*FS, error) {
	opts.Pageable = pageable
	w, err := s.Open(ctx, name, opts.Options)
	if err != nil {
		return nil, err
	}
	f := &FS{vol: w, writer: w, quota: opts.Quota, local: opts.FsyncLocal, sweeps: new(sweeps), replaced: new(atomic.Uint64)}
	if err = f.ensureRoot(ctx); err == nil && !w.SessionGoesOn() {
		err = f.Sweep(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, w.Close(ctx))
	}
	return f, nil
}

// ensureRoot makes the root directory of a tree that has no inode at all. That is the tree of a
// new workspace, and of a snapshot or a fork taken before its first writer had stored anything.
func (f *FS) ensureRoot(ctx context.Context) error {
	if f.Usage().Inodes > 0 {
		return nil
	}
	return f.update(ctx, func(t *txn) error {
		t.add(newRoot(Owner{uint32(os.Geteuid()), uint32(os.Getegid())}, t.now))
		return nil
	})
}

// Writer returns the workspace beneath an FS from Open, and otherwise nil.
func (f *FS) Writer() *volume.Writer { return f.writer }

// Store returns the store that holds the tree.
func (f *FS) Store() *volume.Store { return f.vol.Store() }

// Sync returns once the store has every change so far. It is for commands: see
// volume.Writer.Sync.
func (f *FS) Sync(ctx context.Context) error {
	if f.writer == nil {
		return nil
	}
	return f.writer.Sync(ctx)
}

// Fsync serves fsync(2). It waits until the store has every change so far, to any file.
// With Options.FsyncLocal it waits only for the local disk.
func (f *FS) Fsync(ctx context.Context) error {
	if f.writer == nil {
		return nil
	}
	return f.writer.Fsync(ctx, f.local)
}

// Close commits and releases the workspace, or ends a Reader.
func (f *FS) Close(ctx context.Context) error {
	switch vol := f.vol.(type) {
	case *volume.Writer:
		return vol.Close(ctx)
	case *volume.Reader:
		vol.Close()
	case *following:
		vol.close()
	}
	return nil
}

// Usage returns the totals of the tree.
func (f *FS) Usage() (usage volume.Usage) {
	_ = f.vol.View(context.Background(), func(tx *volume.Tx) error { // reads nothing, so cannot fail
		usage = tx.Usage
		return nil
	})
	return usage
}

// Space returns what the tree holds and how much more it can take. Without a quota, that
// is the free space of a directory store; a bucket has no limit, and gets a nominal one.
func (f *FS) Space() (used, free volume.Usage) {
	used, free = f.Usage(), volume.Usage{Bytes: 1 << 50, Inodes: 1 << 40}
	var disk syscall.Statfs_t
	if url := f.Store().Config().Store.URL; !objstore.IsS3URL(url) && syscall.Statfs(url, &disk) == nil {
		free.Bytes = int64(disk.Bavail) * disk.Bsize
	}
	if f.quota > 0 {
		free.Bytes = min(free.Bytes, max(0, f.quota-used.Bytes))
		free.Inodes = max(0, inodeQuota(f.quota)-used.Inodes)
	}
	return used, free
}
