package snapshot

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"wsfs/fs"
	"wsfs/internal/base/lru"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
)

// CheckOptions configures Check.
type CheckOptions struct {
	// Specs says what to check. A workspace stands for itself and all its
	// snapshots, and none for everything in the namespace.
	Specs []string
	// Data reads every chunk and checks its hash. Otherwise it is enough that the
	// index of the chunk's pack lists it.
	Data bool
}

// Checked is the result of Check.
type Checked struct {
	Trees  int   `json:"trees"`
	Inodes int64 `json:"inodes"`
	Chunks int64 `json:"chunks"`
	// Damaged counts the problems, and Problems lists the first 10,000.
	Damaged  int       `json:"damaged"`
	Problems []Problem `json:"problems"`
	// Stranded lists the files and directories on this host that hold changes which
	// could not be replayed. They are no damage to the store.
	Stranded []string `json:"stranded,omitempty"`
}

// Problem is one piece of damage.
type Problem struct {
	Spec string `json:"spec"`
	// Path is empty if the damage cannot be tied to a name.
	Path    string `json:"path,omitempty"`
	Problem string `json:"problem"`
}

const maxProblems = 10_000

// Check verifies the data in the store, bypassing every cache, and repairs nothing.
// Damage is reported in the result; an error means that the check did not finish.
func Check(ctx context.Context, s *fs.Store, opts CheckOptions) (Checked, error) {
	const indexedBlobs = 500_000
	c := &checker{ctx: ctx, store: inner(s).Uncached(), data: opts.Data, indexes: lru.New[pack.ID, *pack.Index](indexedBlobs, nil), clean: map[volume.Root]bool{}}
	defer c.store.Close()
	c.result.Problems = []Problem{}
	// A damaged table shows in each tree that needs it.
	if _, err := c.store.Packs().LoadForwarding(ctx); err != nil && !errors.Is(err, pack.ErrDamaged) {
		return c.result, err
	}
	var specs []volume.Spec
	for _, text := range opts.Specs {
		spec, err := volume.ParseSpec(text)
		if err != nil {
			return c.result, err
		}
		specs = append(specs, spec)
	}
	if len(specs) == 0 {
		names, err := c.store.HeadNames(ctx)
		if err != nil {
			return c.result, err
		}
		for _, name := range names {
			specs = append(specs, volume.Spec{Workspace: name})
		}
		for _, name := range c.store.LocalNames() {
			// A removed workspace may have left a journal, which this sets aside.
			if _, listed := slices.BinarySearch(names, name); !listed {
				if err := inner(s).Replay(ctx, name); err != nil {
					return c.result, err
				}
			}
		}
	}
	for _, spec := range specs {
		err := control.Settle(ctx, inner(s), spec.Workspace)
		if err == nil || errors.Is(err, pack.ErrDamaged) {
			err = c.tree(spec)
		}
		if err == nil && spec.Snapshot == "" {
			err = c.snapshots(spec)
		}
		if err != nil && (len(opts.Specs) > 0 || !errors.Is(err, fs.ErrNotFound)) {
			return c.result, err
		}
	}
	c.result.Stranded = c.store.Stranded()
	return c.result, nil
}

type checker struct {
	ctx     context.Context
	store   *volume.Store
	data    bool
	indexes *lru.Cache[pack.ID, *pack.Index]
	clean   map[volume.Root]bool
	result  Checked
}

func (c *checker) report(spec volume.Spec, path, problem string) {
	c.result.Damaged++
	if c.result.Damaged <= maxProblems {
		c.result.Problems = append(c.result.Problems, Problem{spec.String(), path, problem})
	}
}

// reportDamage turns damage into a problem, and passes any other error on.
func (c *checker) reportDamage(spec volume.Spec, what string, err error) error {
	if !errors.Is(err, pack.ErrDamaged) {
		return err
	}
	c.report(spec, "", what+" cannot be read: "+err.Error())
	return nil
}

func (c *checker) snapshots(spec volume.Spec) error {
	h, err := c.store.LiveHead(c.ctx, spec.Workspace)
	var all []volume.Snapshot
	if err == nil {
		all, err = c.store.Snapshots(c.ctx, h.Snapshots)
	}
	if err != nil {
		return c.reportDamage(spec, "its list of snapshots", err)
	}
	for _, s := range all {
		if c.clean[s.Root] {
			c.result.Trees++
		} else if err := c.tree(volume.Spec{Workspace: spec.Workspace, Snapshot: s.Name}); err != nil && !errors.Is(err, fs.ErrNotFound) {
			return err
		}
	}
	return nil
}

func (c *checker) tree(spec volume.Spec) error {
	r, err := c.store.Read(c.ctx, spec)
	if err != nil {
		return c.reportDamage(spec, "its head", err)
	}
	defer r.Close()
	tree, before := vfs.New(r), c.result.Damaged
	c.result.Trees++
	c.result.Inodes += tree.Usage().Inodes
	fault := func(ino uint64, problem string) {
		paths, _ := tree.Paths(c.ctx, ino)
		if len(paths) == 0 {
			c.report(spec, "", fmt.Sprintf("inode %d: %s", ino, problem))
		}
		for _, path := range paths {
			c.report(spec, path, problem)
		}
	}
	var reported uint64 // one problem is enough for a file
	err = tree.Check(c.ctx, fault, func(ino uint64, ref pack.Ref) error {
		c.result.Chunks++
		if intact, err := c.isStored(ref); intact || err != nil {
			return err
		}
		c.store.NoteDamage(ref.Pack)
		if ino != reported {
			reported = ino
			fault(ino, fmt.Sprintf("data in pack %s is missing or damaged", ref.Pack))
		}
		return nil
	})
	if len(r.Point().Log) == 0 {
		c.clean[r.Point().Root] = err == nil && c.result.Damaged == before
	}
	return c.reportDamage(spec, "part of its tree", err)
}

// isStored reports whether a blob is in its pack, or in the one that that is forwarded to.
func (c *checker) isStored(ref pack.Ref) (bool, error) {
	table := c.store.Packs().Forwarding()
	for _, id := range table.Holders(ref.Pack) {
		index, err := c.index(id)
		if err != nil {
			return false, err
		}
		if _, ok := index.Blobs[ref.Hash]; ok {
			return true, nil
		}
	}
	if moved, err := c.store.Packs().HasMoved(c.ctx, ref.Pack, table); !moved {
		return false, err
	}
	return c.isStored(ref)
}

// index returns the blobs of a pack that are intact.
func (c *checker) index(id pack.ID) (index *pack.Index, err error) {
	if index, ok := c.indexes.Get(id); ok {
		return index, nil
	}
	read := c.store.Packs().Index
	if c.data {
		read = c.store.Packs().Verify
	}
	index, err = read(c.ctx, id)
	if errors.Is(err, pack.ErrDamaged) {
		index, err = &pack.Index{}, nil
	}
	if err == nil {
		c.indexes.Add(id, index, int64(len(index.Blobs))+1)
	}
	return index, err
}
