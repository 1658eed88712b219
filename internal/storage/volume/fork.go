package volume

import (
	"context"
	"errors"
	"fmt"

	"wsfs/internal/storage/objstore"
)

// Fork makes a workspace that starts as what from names in the store, and
// shares its data. It has no snapshots. If it has users' files, it keeps that tree as an ancestor.
func (s *Store) Fork(ctx context.Context, from Spec, name string) error {
	return s.forkSpec(ctx, from, name, HasUsersFiles(name))
}

// ForkUnrelated is Fork for a workspace that keeps no ancestors.
func (s *Store) ForkUnrelated(ctx context.Context, from Spec, name string) error {
	return s.forkSpec(ctx, from, name, false)
}

func (s *Store) forkSpec(ctx context.Context, from Spec, name string, related bool) error {
	return s.fork(ctx, name, related, func() (Point, error) { return s.Resolve(ctx, from) }, func(h *Head) {
		if !IsInternal(from.Workspace) {
			h.Origin = from.String()
		}
	})
}

func (s *Store) fork(ctx context.Context, name string, related bool, source func() (Point, error), adjust func(*Head)) error {
	exists := fmt.Errorf("workspace %s %w: choose another name, or remove it first", name, ErrExists)
	h, err := s.ReadHead(ctx, name)
	if err != nil {
		return err
	}
	if h.State == Live {
		return exists
	}
	pending := false
	_, err = s.protectCopy(ctx, source, func(p Point) error {
		// Each try has a new ID, so that a running collector sees it as a new head.
		h, pending = h.successor(Pending), true
		h.Root, h.Log, h.Applied, h.NextIno, h.Committed = p.Root, p.Log, p.Applied, p.NextIno, h.Created
		h.Format = p.Format
		if related {
			h.Format, h.Ancestors = NewestHead, p.forkAncestors() // a collector of format 1 would not keep them
		}
		_, err := s.putHead(ctx, h)
		return err
	})
	if err == nil {
		h.State, h.Seq = Live, h.Seq+1
		adjust(h)
		var found *Head
		found, err = s.putHead(ctx, h)
		if found != nil && found.ID == h.ID && found.State == Live {
			return nil // the reply was lost, and somebody is using the fork already
		}
	} else if pending {
		_ = s.DropPending(ctx, h) // or else the collector will
	}
	if errors.Is(err, objstore.ErrConflict) {
		return fmt.Errorf("workspace %s is %w: something else changed it during the fork; try again", name, ErrInUse)
	}
	return err
}

// DropPending replaces a pending head by a tombstone, unless it has changed.
func (s *Store) DropPending(ctx context.Context, h *Head) error {
	_, err := s.putHead(ctx, h.successor(Deleted))
	return err
}
