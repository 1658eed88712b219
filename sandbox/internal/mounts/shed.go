package mounts

import "context"

// ShedCaches has a guest that is frozen and flushed drop the clean pages that it has of its
// mounts, so that a save need not store them.
func (set *Set) ShedCaches(ctx context.Context) error { return nil }
