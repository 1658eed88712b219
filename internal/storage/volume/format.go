package volume

import (
	"context"
	"errors"

	"wsfs/internal/storage/objstore"
)

// A program of format 1 cannot follow a forwarded pack. So the collector keeps such a pack for as
// long as a head or a pin that those programs can open has a use for it.

// manyCommits is the number of commits after which a writer gives its head format 2. The collector
// cannot do that while the workspace is held, and the small packs of those commits must be able to go.
const manyCommits = 64

// OpenToFormat1 reports whether a program of format 1 can open the workspace, now or after its
// writer's next commit.
func (h *Head) OpenToFormat1() bool { return h.Format == FormatVersion || h.FormatForLog }

// RaiseFormat gives format 2 to the head of a workspace that nobody holds, and changes nothing that
// a user or a later writer could notice. It reports false if the head has a lease or has changed.
func (s *Store) RaiseFormat(ctx context.Context, h *Head) (bool, error) {
	if h.State != Live || h.Lease != nil {
		return false, nil
	}
	// With its own epoch here, a writer that is repeating its last PUT would write over this one.
	next := *h
	next.Format, next.FormatForLog, next.Epoch, next.Seq = NewestHead, false, NewToken(), h.Seq+1
	_, err := s.putHead(ctx, &next)
	if errors.Is(err, objstore.ErrConflict) {
		return false, nil
	}
	return err == nil, err
}
