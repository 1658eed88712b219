package snapshot

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"wsfs/fs"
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
	c, err := newChecker(ctx, inner(s), opts.Data)
	if err != nil {
		return Checked{}, err
	}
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
			err = c.spec(spec)
		}
		if err != nil && (len(opts.Specs) > 0 || !errors.Is(err, fs.ErrNotFound)) {
			return c.result, err
		}
	}
	c.result.Stranded = c.store.Stranded()
	return c.result, nil
}

type checker struct {
	ctx   context.Context
	store *volume.Store
	blobs *blobChecker

	// These belong to the caller's goroutine.
	sound map[volume.Root]verdict // the trees in which nothing is wrong
	// ancestorsSeen has the ancestors that have been checked.
	ancestorsSeen map[volume.Root]bool
	result        Checked
}

// verdict is what is known of a tree that has been checked.
type verdict struct {
	// consistent is set if the tree can be read, and breaks no invariant.
	consistent bool
	blobs      int64
	lacking    []uint64 // the inodes whose data is missing or damaged, in order
}

func newChecker(ctx context.Context, s *volume.Store, data bool) (*checker, error) {
	cached, err := volume.NewStore(newPackReuse(s), s.ID(), s.Config())
	if err != nil {
		return nil, err
	}
	defer cached.Close()
	store := cached.Uncached()
	return &checker{ctx: ctx, store: store, blobs: newBlobChecker(store.Packs(), data), sound: map[volume.Root]verdict{}, ancestorsSeen: map[volume.Root]bool{}}, nil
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

func (c *checker) spec(spec volume.Spec) error {
	if spec.Snapshot == "" {
		return c.workspace(spec)
	}
	_, _, err := c.pinned(spec, volume.Root{}, verdict{})
	return err
}

// pinned checks what spec names now, and reports its damage. If that is still the tree root, and known
// is consistent, it looks only at the inodes that known suspects.
func (c *checker) pinned(spec volume.Spec, root volume.Root, known verdict) (checked volume.Root, v verdict, _ error) {
	r, err := c.store.Read(c.ctx, spec)
	if err != nil {
		return checked, v, c.reportDamage(spec, "its head", err)
	}
	defer r.Close()
	tree, point := vfs.New(r), r.Point()
	name := func(ino uint64, problem string) {
		paths, _ := tree.Paths(c.ctx, ino)
		if len(paths) == 0 {
			c.report(spec, "", fmt.Sprintf("inode %d: %s", ino, problem))
		}
		for _, path := range paths {
			c.report(spec, path, problem)
		}
	}
	blob := func(ino uint64, ref pack.Ref) error {
		v.blobs++
		if intact, err := c.blobs.intact(c.ctx, ref); intact || err != nil {
			return err
		}
		c.store.NoteDamage(ref.Pack)
		if len(v.lacking) == 0 || v.lacking[len(v.lacking)-1] != ino { // one problem is enough for a file
			v.lacking = append(v.lacking, ino)
			name(ino, fmt.Sprintf("data in pack %s is missing or damaged", ref.Pack))
		}
		return nil
	}
	v.consistent = true
	if known.consistent && point.Root == root {
		err = tree.CheckData(c.ctx, known.lacking, blob)
		v.blobs = known.blobs
	} else {
		err = tree.Check(c.ctx, func(ino uint64, problem string) {
			v.consistent = false
			name(ino, problem)
		}, blob)
	}
	v.consistent = v.consistent && err == nil && len(point.Log) == 0 // a log may hide faults of the tree
	c.count(point.Root, tree.Usage(), v)
	if _, sound := c.sound[point.Root]; sound && err == nil {
		return point.Root, v, c.ancestors(spec, point.Root, point.Ancestors)
	}
	return point.Root, v, c.reportDamage(spec, "part of its tree", err)
}

func (c *checker) count(root volume.Root, usage volume.Usage, v verdict) {
	c.result.Trees++
	c.result.Inodes += usage.Inodes
	c.result.Chunks += v.blobs
	if v.consistent && len(v.lacking) == 0 {
		c.sound[root] = v
	}
}
