package snapshot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// survey is a listing of the packs, with the heads and pins that lead to all that is in use in them.
//
// What those do not lead to stays dead, whatever happens meanwhile and however long it takes.
// There are three reasons. The packs are listed before any head is read, so each pack's
// epoch has ended or is in a head. A writer reuses only what its head refers to, pins or
// may still publish. And a reference gets into another workspace only by a fork or a
// borrowing, whose head is written while the source still has the reference. So the heads are
// listed again until none is new or has borrowed more, and then neither can have been missed.
// If that does not happen soon, a watch makes them leave pins instead.
type survey struct {
	store *volume.Store
	packs []pack.Listed
	// forwarding was read after the packs were listed, and before any head.
	forwarding *pack.Forwarding
	// heads has the first version that was read of each generation, and no tombstones. latest is the
	// whole of the last listing.
	heads, latest []*volume.Head
	seen          map[generation]bool
	pins          []volume.Pin
	watch         volume.Token // zero if none was needed
}

// generation is a stretch of a workspace's life in which it gets no reference from another.
type generation struct {
	workspace  volume.Token
	borrowings uint64
}

const (
	// quietListings is how many listings of the heads come before a watch.
	quietListings = 4
	// maxWatchedListings bounds those during one. Only programs of format 1 make it need a second.
	maxWatchedListings = 100
)

func (c *collector) survey(ctx context.Context) (v *survey, err error) {
	s := c.scan
	v = &survey{store: s, latest: c.heads, seen: map[generation]bool{}}
	defer func() {
		if err == nil {
			c.heads = v.latest
		}
	}()
	if v.packs, err = s.Packs().List(ctx); err != nil {
		return nil, err
	}
	if v.forwarding, err = s.Packs().LoadForwarding(ctx); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(v.packs, func(p pack.Listed) bool { return !v.forwarding.Explains(p.ID) }) {
		return nil, fmt.Errorf("%s is missing or older than the packs beside it, so nothing was collected: %w", s.Key("packs/"+pack.ForwardingName), pack.ErrDamaged)
	}
	quiet := false
	for range quietListings {
		added, err := v.listHeads(ctx)
		if err == nil {
			err = c.needMemory(v.memory())
		}
		if err != nil {
			return nil, err
		}
		if quiet = len(added) == 0; quiet {
			break
		}
	}
	if !quiet && !c.opts.DryRun {
		return v, v.listUnderWatch(ctx)
	}
	v.pins, err = s.Pins(ctx)
	return v, err
}

// listHeads returns the heads of new generations. A new tombstone is among them, since its workspace
// may have been forked first.
func (v *survey) listHeads(ctx context.Context) (added []*volume.Head, err error) {
	if v.latest, err = v.store.Heads(ctx, v.latest); err != nil {
		return nil, err
	}
	for _, h := range v.latest {
		if g := (generation{h.ID, h.Borrowings}); !v.seen[g] {
			v.seen[g], added = true, append(added, h)
			if h.State != volume.Deleted {
				v.heads = append(v.heads, h)
			}
		}
	}
	return added, nil
}

// listUnderWatch lists the heads and the pins of a store that is never quiet.
func (v *survey) listUnderWatch(ctx context.Context) (err error) {
	watch, err := v.store.StartWatch(ctx)
	if err == nil {
		v.watch = watch.ID
		err = v.listWithoutFormat1(ctx)
		if err == nil {
			v.pins, err = v.store.Pins(ctx)
		}
		ending, done := outlast(ctx)
		defer done()
		err = errors.Join(err, v.store.DropPending(ending, watch))
	}
	if errors.Is(err, objstore.ErrConflict) {
		return errOvertaken
	}
	return err
}

// listWithoutFormat1 lists the heads until no new one was removed by a program of format 1, whose
// forks leave no pins.
func (v *survey) listWithoutFormat1(ctx context.Context) error {
	for range maxWatchedListings {
		if added, err := v.listHeads(ctx); err != nil || !slices.ContainsFunc(added, (*volume.Head).IsLongTombstone) {
			return err
		}
	}
	return fmt.Errorf("the namespace is %w by an older release, whose workspaces come and go too fast to get a full picture: upgrade it, or try again later", fs.ErrInUse)
}

// keeps reports whether a pin counts. One for a watch counts only for that watch, and does not expire.
func (v *survey) keeps(pin volume.Pin) bool {
	if pin.Watch != 0 {
		return pin.Watch == v.watch
	}
	return !time.Now().After(pin.Expires)
}

func (v *survey) memory() int64 {
	bytes := int64(len(v.packs)*packMemory + v.forwarding.Len()*forwardMemory + len(v.seen)*headMemory)
	for _, h := range v.heads {
		bytes += int64(len(h.Log))
	}
	return bytes
}
