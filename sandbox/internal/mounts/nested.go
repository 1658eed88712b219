package mounts

import (
	"context"
	"errors"
	"slices"
	"strings"
)

// A bucket may be mounted beneath the workspace. While the workspace's tree is read or
// replaced as a whole, the guest parks such mounts: it moves them aside.

// park parks the mounts beneath dir, innermost first. The jobs must stay frozen until
// putBack has been called, which must be done after an error too.
func (set *Set) park(ctx context.Context, dir string) (putBack func() error, err error) {
	var parked []site
	putBack = func() (err error) {
		for _, at := range slices.Backward(parked) {
			err = errors.Join(err, set.guest.Stage("put back "+at.path, func() error { return set.unpark(set.guest.Daemon, at) }))
		}
		return err
	}
	for _, m := range slices.Backward(set.mounts) {
		at := m.site()
		if !strings.HasPrefix(at.path, dir+"/") {
			continue
		}
		parked = append(parked, at)
		err := set.guest.Stage("take off "+at.path, func() error {
			return set.guest.Call(ctx, func(ctx context.Context) error { return set.guest.Agent.Park(ctx, at.stream) })
		})
		if err != nil {
			return putBack, err
		}
	}
	return putBack, nil
}

func (set *Set) unpark(ctx context.Context, at site) error {
	return set.guest.Call(ctx, func(ctx context.Context) error { return set.guest.Agent.Unpark(ctx, at.stream) })
}

// withoutNested runs do while the mounts beneath dir are parked. A failure to put one back
// is reported first.
func (set *Set) withoutNested(ctx context.Context, dir string, do func() error) error {
	putBack, err := set.park(ctx, dir)
	if err == nil {
		err = do()
	}
	return errors.Join(putBack(), err)
}
