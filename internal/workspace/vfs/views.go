package vfs

// Unwatched returns the same tree for its Watcher's own use. A Replace on the result does
// not call the Watcher, so the Watcher may make one even within Suspend or resume. The
// result must not be closed.
func (f *FS) Unwatched() *FS {
	return &FS{vol: f.vol, writer: f.writer, quota: f.quota, local: f.local, sweeps: f.sweeps, replaced: f.replaced}
}

// Announcing returns the same tree, whose transactions have announce as their
// volume.Tx.Announce. It must not be closed.
func (f *FS) Announcing(announce func(record uint64)) *FS {
	view := f.Unwatched()
	view.rules, view.announce = f.rules, announce
	return view
}
