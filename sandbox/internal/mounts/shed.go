package mounts

import (
	"context"
	"slices"
	"sync"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
)

// minShed is the least that a file must have moved for its pages to be dropped. A smaller one
// costs less to store than to read again.
const minShed = 16 << 10

// ShedCaches has a guest that is frozen and flushed drop the clean pages that it has of its
// mounts, so that a save need not store them. Pages that an earlier save has stored cost the next
// one nothing, so only those that have come since are dropped.
func (set *Set) ShedCaches(ctx context.Context) error {
	// A page that was dropped keeps its content, so it is stored unless it is known to be free.
	if err := set.guest.LearnMemoryLayout(ctx); err != nil || !set.guest.ShowsFreePages() {
		return err
	}
	for _, shed := range set.takeSheds() {
		err := set.guest.BulkCall(ctx, func(ctx context.Context) error { return set.guest.Agent.Shed(ctx, shed) })
		if proto.IsRefusal(err) {
			set.provider.volumes.Log().Warn("a guest has kept its caches, so they are saved too", "sandbox", set.guest.Sandbox, "error", err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// takeSheds returns the calls that drop what the guest has cached since the last time.
func (set *Set) takeSheds() (sheds []proto.Shed) {
	all := false
	for _, m := range set.mounts {
		if fuse, ok := m.(interface{ cache() *cachedNodes }); ok {
			nodes, complete := fuse.cache().take()
			all = all || !complete || set.cachesUnknown
			if len(nodes) > 0 {
				sheds = append(sheds, proto.Shed{Stream: m.site().stream, Nodes: nodes})
			}
		}
	}
	set.cachesUnknown = false
	if all {
		return []proto.Shed{{All: true}}
	}
	return sheds
}

func (r *relayed) cache() *cachedNodes { return &r.cached }

// cachedNodes tells from a mount's requests which files the guest may have pages of. It is only a
// hint, so it need not notice that a request has failed, or that a node was forgotten.
type cachedNodes struct {
	mu         sync.Mutex        // guards the fields below
	moved      map[uint64]uint64 // bytes read and written, for at most proto.MaxShed nodes
	overflowed bool
}

func (c *cachedNodes) watch(handle link.Handler) link.Handler {
	return func(request []byte, reply func([]byte)) {
		if size := fusemsg.Request(request).DataSize(); size > 0 {
			c.add(fusemsg.Request(request).Node(), size)
		}
		handle(request, reply)
	}
}

func (c *cachedNodes) add(node uint64, size uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.moved == nil {
		c.moved = map[uint64]uint64{}
	}
	if len(c.moved) == proto.MaxShed && c.moved[node] == 0 {
		c.overflowed = true
		return
	}
	c.moved[node] += uint64(size)
}

// take returns the nodes that are worth dropping, and whether those are all. It starts a new count.
func (c *cachedNodes) take() (nodes []uint64, complete bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for node, moved := range c.moved {
		if moved >= minShed {
			nodes = append(nodes, node)
		}
	}
	slices.Sort(nodes)
	complete = !c.overflowed
	c.moved, c.overflowed = nil, false
	return nodes, complete
}
