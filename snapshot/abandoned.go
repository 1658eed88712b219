package snapshot

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
)

// dropAbandoned removes what keeps garbage alive for processes that have been silent for the grace
// period: unfinished forks and expired leases. It also ends the watch of an earlier collector. It uses
// conditional PUTs, so a process that wakes up finds out. It reports whether it has changed a head.
func (c *collector) dropAbandoned(ctx context.Context, v *survey) (changed bool, _ error) {
	nextPack := map[uint64]uint32{}
	for _, p := range v.packs {
		nextPack[p.ID.Epoch] = max(nextPack[p.ID.Epoch], p.ID.Seq+1)
	}
	for _, h := range v.latest {
		var err error
		switch {
		case h.State == volume.Pending && h.ID != v.watch && (h.Name == volume.WatchName || time.Since(h.Created) > c.opts.Grace+volume.DefaultLease):
			err = c.store.DropPending(ctx, h)
		case !c.opts.Unattended && h.Lease != nil && time.Since(h.Lease.Expires) > c.opts.Grace && (nextPack[uint64(h.Epoch)] > h.Lease.Packs || len(h.Lease.Pinned) > 0):
			var w *volume.Writer
			w, err = c.store.Open(ctx, h.Name, volume.Options{Purpose: "gc", KeepsTree: true})
			if err == nil {
				err, c.result.Revoked = w.Close(ctx), append(c.result.Revoked, h.Name)
			}
		default:
			continue
		}
		if _, woke := errors.AsType[*volume.BusyError](err); err != nil && !woke && !errors.Is(err, objstore.ErrConflict) && !errors.Is(err, fs.ErrNotFound) {
			return changed, err
		}
		changed = true
	}
	return changed, nil
}

// dropPins deletes the pins that have expired, and those whose watch has ended.
func (c *collector) dropPins(ctx context.Context, pins []volume.Pin) error {
	var watching volume.Token
	if slices.ContainsFunc(pins, func(pin volume.Pin) bool { return pin.Watch != 0 }) {
		// A collector that has overtaken this one may be at work.
		h, err := c.store.ReadHead(ctx, volume.WatchName)
		if err != nil {
			return err
		}
		watching = h.ID // a tombstone has an ID of its own
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxDeletes)
	for _, pin := range pins {
		if pin.Watch == 0 && time.Since(pin.Expires) > 0 || pin.Watch != 0 && pin.Watch != watching {
			group.Go(func() error { return c.store.Objects().Delete(ctx, pin.Key) })
		}
	}
	return group.Wait()
}
