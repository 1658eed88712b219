package bucketfs

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"wsfs/internal/storage/pack"
)

// claim is a turn at some paths. An exclusive one keeps all others from them and
// from all beneath them. Turns go in the order of asking.
type claim struct {
	paths     []string
	exclusive bool
	done      chan struct{}
}

const shared, exclusive = false, true

func (a *claim) excludes(b *claim) bool {
	return a.exclusive && slices.ContainsFunc(a.paths, func(outer string) bool {
		return slices.ContainsFunc(b.paths, func(inner string) bool { return strings.HasPrefix(inner, outer) })
	})
}

func (c *Conn) claimPaths(places []place) []string {
	paths := make([]string, len(places))
	for i, p := range places {
		if key, err := c.key(p); err == nil {
			paths[i] = dirKey(key)
		} else {
			paths[i] = "\x00" + strconv.FormatUint(p.node.ID, 10) + "/"
		}
	}
	return paths
}

// claim waits for a turn at places. Whoever holds one must not ask for another.
func (c *Conn) claim(ctx context.Context, exclusive bool, places ...place) (release func(), err error) {
	for {
		var earlier []*claim
		c.mu.Lock()
		mine := &claim{c.claimPaths(places), exclusive, make(chan struct{})}
		for other := range c.claims {
			if mine.excludes(other) || other.excludes(mine) {
				earlier = append(earlier, other)
			}
		}
		c.claims[mine] = true
		c.mu.Unlock()
		release = func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			delete(c.claims, mine)
			close(mine.done)
		}
		if len(earlier) == 0 {
			return release, nil
		}
		for _, other := range earlier {
			if err := await(ctx, other.done); err != nil {
				release()
				return nil, err
			}
		}
		c.mu.Lock()
		moved := !slices.Equal(mine.paths, c.claimPaths(places))
		c.mu.Unlock()
		if !moved {
			return release, nil
		}
		release()
	}
}

// claimed runs fn in a turn at one place.
func (c *Conn) claimed(ctx context.Context, exclusive bool, p place, fn func() error) error {
	release, err := c.claim(ctx, exclusive, p)
	if err != nil {
		return err
	}
	defer release()
	return fn()
}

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
