package vfs

// Unwatched returns the same tree for the use of its Watcher, who is not told
// of a Replace there, and may make one even within Suspend or its resume. It
// must not be closed.
func (f *FS) Unwatched() *FS {
	return &FS{vol: f.vol, writer: f.writer, quota: f.quota, local: f.local, replaced: f.replaced}
}

// Announcing returns the same tree, whose transactions have announce as their
// volume.Tx.Announce. It must not be closed.
func (f *FS) Announcing(announce func(record uint64)) *FS {
	view := f.Unwatched()
	view.guard, view.announce = f.guard, announce
	return view
}
