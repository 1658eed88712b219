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

// watch remounts volumes whose mounts have died, as they all do when the driver's container
// restarts. If the store makes no progress for limit, it postpones that repair to the next round.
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

// repair replaces dead mounts. A volume with no mounts at all, as after a reboot, may be needed on
// another node by now, so repair only commits its journal.
func (n *node) repair(ctx context.Context, v *staged) error {
	staging, _ := inspect(v.Volume, v.Path)
	if staging == alive && len(v.deadTargets()) == 0 {
		return nil
	}
	release, err := n.locks.take(v.Volume)
	if err != nil {
		return nil // a call is working on the volume; the next round checks again
	}
	defer release()
	// A call may have changed the volume before we locked it.
	if v, err = n.load(v.Volume); v == nil {
		return err
	}
	targets := v.deadTargets()
	staging, _ = inspect(v.Volume, v.Path)
	if staging != dead && len(targets) == 0 {
		return n.store.Replay(ctx, v.Volume)
	}
	// Until this succeeds the targets stay dead, which is safer than showing an empty directory.
	if err := n.mount(ctx, v); err != nil {
		return err
	}
	for _, target := range targets {
		err = errors.Join(err, v.bind(target))
	}
	if err == nil {
		n.store.Log().Warn("repaired a volume; containers that use it without mount propagation must restart", "volume", v.Volume, "targets", targets)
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

// syncAll commits every volume, because the mounts may end with the driver and the node may never
// come back.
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

// eachStaged calls do for every staged volume, and logs each failure with message.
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
