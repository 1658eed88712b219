package snapshot

import (
	"context"
	"errors"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// raiseFormats gives format 2 to the idle workspaces for whose sake a forwarded pack would have to
// stay, and reports whether there were any. Only a later marking can tell that no fork of format 1
// was made meanwhile.
func (c *collector) raiseFormats(ctx context.Context, m *marking, table *pack.Forwarding) (some bool, err error) {
	s := &packSearch{ctx: ctx, nodes: c.scan.Nodes(), wanted: map[pack.ID]bool{}, uses: map[pack.Ref]bool{}}
	for from := range table.All() {
		if live := m.live[from]; live != nil && live.format1 {
			s.wanted[from] = true
		}
	}
	for _, h := range m.heads {
		if len(s.wanted) == 0 || h.State != volume.Live || h.Lease != nil || !h.OpenToFormat1() {
			continue
		}
		uses, err := s.inWorkspace(h)
		if uses {
			uses, err = c.store.RaiseFormat(ctx, h)
		}
		if err != nil && !errors.Is(err, pack.ErrDamaged) { // the next marking tells whether that is real
			return false, err
		}
		some = some || uses
	}
	return some, nil
}

// packSearch finds the workspaces that use any of some packs. It visits a shared subtree once.
type packSearch struct {
	ctx    context.Context
	nodes  *btree.Nodes
	wanted map[pack.ID]bool
	uses   map[pack.Ref]bool // by subtree
}

func (s *packSearch) inWorkspace(h *volume.Head) (bool, error) {
	chunk := func(key, value string) (bool, error) {
		_, chunk, err := vfs.ChunkOf(key, value)
		return chunk.Needs(s.wanted), err
	}
	if uses, err := s.inTree(h.Root.Ref, chunk); uses || err != nil {
		return uses, err
	}
	return s.inTree(h.Snapshots, func(name, value string) (bool, error) {
		snapshot, err := volume.DecodeSnapshot(name, value)
		if err != nil {
			return false, err
		}
		return s.inTree(snapshot.Root.Ref, chunk)
	})
}

var errFound = errors.New("the search is over")

func (s *packSearch) inTree(root pack.Ref, inEntry func(key, value string) (bool, error)) (uses bool, err error) {
	if uses, known := s.uses[root]; known || s.wanted[root.Pack] {
		return uses || !known, nil
	}
	var children []pack.Ref
	err = btree.Walk(s.ctx, s.nodes, root, func(node pack.Ref) bool {
		if node != root {
			children = append(children, node)
		}
		return node == root
	}, func(key, value string) error {
		uses, err := inEntry(key, value)
		if uses {
			return errFound
		}
		return err
	})
	if errors.Is(err, errFound) {
		uses, err = true, nil
	}
	for i := 0; i < len(children) && !uses && err == nil; i++ {
		uses, err = s.inTree(children[i], inEntry)
	}
	s.uses[root] = uses
	return uses, err
}
