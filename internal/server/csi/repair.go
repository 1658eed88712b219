package csi

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
)

const (
	repairEvery   = 10 * time.Second
	repairLimit   = 2 * time.Minute
	volumesAtOnce = 8
)

// watch mounts again what has died, as all mounts do with the driver's container. It
// gives a repair up, until the next round, once the store has made no progress for limit.
func (n *node) watch(ctx context.Context, every, limit time.Duration) {
	for {
		n.eachStaged("cannot repair a volume yet", func(v *staged) error {
			ctx, cancel := objstore.WithIdleTimeout(ctx, limit, context.DeadlineExceeded)
			defer cancel()
			return n.repair(ctx, v)
		})
		select {
		case <-ctx.Done():
			return
		case <-time.After(every):
		}
	}
}

// repair replaces dead mounts. A volume that has no mounts, as after a reboot,
// may be wanted on another node by now, so it only has its journal stored.
func (n *node) repair(ctx context.Context, v *staged) error {
	staging, _ := inspect(v.Volume, v.Path)
	if staging == alive && len(v.deadTargets()) == 0 {
		return nil
	}
	release, err := n.claims.take(v.Volume)
	if err != nil {
		return nil // a call is at work, and the next round sees what it leaves
	}
	defer release()
	// A call may have changed the volume before the claim.
	if v, err = n.load(v.Volume); v == nil {
		return err
	}
	targets := v.deadTargets()
	if staging, _ = inspect(v.Volume, v.Path); staging != dead && len(targets) == 0 {
		return n.store.Replay(ctx, v.Volume)
	}
	// Until this works the targets stay dead, which is better than an empty directory.
	if err := n.mount(ctx, v); err != nil {
		return err
	}
	for _, target := range targets {
		err = errors.Join(err, v.bind(target))
	}
	if err == nil {
		n.store.Log().Warn("repaired a volume; the containers that were using it must restart", "volume", v.Volume, "targets", targets)
	}
	return err
}

func (v *staged) deadTargets() (targets []string) {
	for target := range v.Targets {
		if there, _ := inspect(v.Volume, target); there == dead {
			targets = append(targets, target)
		}
	}
	return targets
}

// syncAll stores what has been written, since the mounts may end with the driver,
// and the node may never come back.
func (n *node) syncAll() {
	ctx, cancel := context.WithTimeout(context.Background(), stopLimit)
	defer cancel()
	n.eachStaged("cannot sync a volume; its journal stays on this node", func(v *staged) error {
		if there, err := inspect(v.Volume, v.Path); there == absent || v.ReadOnly {
			return err
		}
		return fs.Sync(ctx, v.Path)
	})
}

// eachStaged logs the failures of do with a message.
func (n *node) eachStaged(message string, do func(*staged) error) {
	var group errgroup.Group
	group.SetLimit(volumesAtOnce)
	for _, id := range n.stagedIDs() {
		group.Go(func() error {
			v, err := n.load(id)
			if v != nil {
				err = do(v)
			}
			if err != nil {
				n.store.Log().Error(message, "volume", id, "error", err)
			}
			return nil
		})
	}
	_ = group.Wait() // none fails
}
