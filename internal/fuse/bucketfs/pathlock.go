package bucketfs

import (
	"context"
	"slices"
	"strings"

	"wsfs/internal/storage/pack"
)

// lockMode says whether a path lock keeps others out.
type lockMode bool

const (
	shared    lockMode = false
	exclusive lockMode = true
)

// pathLock is a lock on some paths, which is held while work on them waits for the bucket.
// An exclusive one keeps all other locks off its paths and off everything beneath them.
// Locks are granted in the order in which they were asked for.
type pathLock struct {
	paths    []string // from nodeTable.lockPath
	mode     lockMode
	released chan struct{}
}

// excludes reports whether a is exclusive and covers a path of b.
func (a *pathLock) excludes(b *pathLock) bool {
	return a.mode == exclusive && slices.ContainsFunc(a.paths, func(outer string) bool {
		return slices.ContainsFunc(b.paths, func(inner string) bool { return strings.HasPrefix(inner, outer) })
	})
}

// pathLocks is the set of locks that are held or waited for.
type pathLocks map[*pathLock]bool

// add queues a lock, and returns the earlier ones that it must wait for.
func (locks pathLocks) add(lock *pathLock) (earlier []*pathLock) {
	for other := range locks {
		if lock.excludes(other) || other.excludes(lock) {
			earlier = append(earlier, other)
		}
	}
	locks[lock] = true
	return earlier
}

// exclusiveBeneath reports whether there is an exclusive lock at or beneath a path.
func (locks pathLocks) exclusiveBeneath(path string) bool {
	whole := &pathLock{paths: []string{path}, mode: exclusive}
	for other := range locks {
		if other.mode == exclusive && whole.excludes(other) {
			return true
		}
	}
	return false
}

// exclusiveOver reports whether there is an exclusive lock at or above a path.
func (locks pathLocks) exclusiveOver(path string) bool {
	inner := &pathLock{paths: []string{path}}
	for other := range locks {
		if other.excludes(inner) {
			return true
		}
	}
	return false
}

// lockPaths waits for a lock on some places. The caller holds neither a path lock nor mu.
func (s *state) lockPaths(ctx context.Context, mode lockMode, places ...place) (unlock func(), err error) {
	currentPaths := func() []string {
		paths := make([]string, len(places))
		for i, p := range places {
			paths[i] = s.nodes.lockPath(p)
		}
		return paths
	}
	for {
		s.mu.Lock()
		lock := &pathLock{currentPaths(), mode, make(chan struct{})}
		earlier := s.locks.add(lock)
		s.mu.Unlock()
		unlock = func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.locks, lock)
			close(lock.released)
		}
		if len(earlier) == 0 {
			return unlock, nil
		}
		for _, other := range earlier {
			if err := await(ctx, other.released); err != nil {
				unlock()
				return nil, err
			}
		}
		// A rename that we waited for may have given the places other paths.
		s.mu.Lock()
		moved := !slices.Equal(lock.paths, currentPaths())
		s.mu.Unlock()
		if !moved {
			return unlock, nil
		}
		unlock()
	}
}

// withPathLock runs fn under a lock on one place.
func (s *state) withPathLock(ctx context.Context, mode lockMode, p place, fn func() error) error {
	unlock, err := s.lockPaths(ctx, mode, p)
	if err != nil {
		return err
	}
	defer unlock()
	return fn()
}

// await waits until done is closed. It honours pack.NoWait.
func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	default:
	}
	if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	}
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
