package vfs

import (
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

type soundTree struct {
	root  volume.Root
	blobs int64
}

// checkWhole returns whether Check finds a tree sound, and the totals that it should state.
func checkWhole(t *testing.T, s *volume.Store, root volume.Root) (sound bool, blobs int64, usage volume.Usage) {
	sound, root.Inodes = true, 200 // which bounds the search for a path from the root
	c := &checker{ctx: t.Context(), f: At(s, root), fault: func(uint64, string) { sound = false }, chunk: func(uint64, pack.Ref) error { blobs++; return nil }}
	err := btree.Walk(t.Context(), s.Nodes(), root.Ref, func(pack.Ref) bool { return true }, c.visit)
	return err == nil && c.endInode() == nil && sound, blobs, c.total
}

// history makes random calls, of which many fail, and returns the tree after each few.
func history(t *testing.T, f *FS, rng *rand.Rand, length int) (trees []soundTree) {
	ctx, inos := t.Context(), []uint64{RootIno}
	some := func() uint64 { return inos[rng.IntN(len(inos))] }
	name := func() string { return fmt.Sprint(rng.IntN(3)) }
	for range length {
		for range 6 {
			switch rng.IntN(11) {
			case 0, 1, 2:
				mode := []uint32{syscall.S_IFREG, syscall.S_IFDIR}[rng.IntN(2)]
				if n, err := f.Create(ctx, some(), name(), Inode{Mode: mode | 0o755}); err == nil {
					inos = append(inos, n.Ino)
				}
			case 3:
				_, _ = f.Write(ctx, some(), uint64(rng.IntN(3))*chunkSize, []byte(name()), 0)
			case 4:
				_, _ = f.SetAttr(ctx, some(), SetSize, Inode{Size: uint64(rng.IntN(3)) * chunkSize})
			case 5:
				_, _ = f.Link(ctx, some(), some(), name())
			case 6:
				_, _ = f.Remove(ctx, some(), name(), rng.IntN(2) == 0)
			case 7, 8:
				_, _ = f.Rename(ctx, some(), name(), some(), name(), 0)
			case 9:
				_ = f.SetXattr(ctx, some(), "user."+name(), "value"[rng.IntN(5):], 0)
			case 10:
				must(0, f.Sweep(ctx))
			}
		}
		tree := soundTree{root: must(f.Writer().Snapshot(ctx, volume.Snapshot{Name: fmt.Sprint(len(trees))})).Root}
		_, tree.blobs, _ = checkWhole(t, f.Store(), tree.root)
		trees = append(trees, tree)
	}
	return trees
}

// Applying only a part of the changes between two sound trees breaks each invariant sooner or later.
func TestCheckChangesAgreesWithCheck(t *testing.T) {
	ctx, noBlob := t.Context(), func(uint64, pack.Ref) error { return nil }
	var broken, whole, proven int
	for seed := range uint64(testenv.Scale(3, 40)) {
		rng, f := rand.New(rand.NewPCG(seed, 0)), openOn(t, testenv.NewMemory(), 0)
		s, trees := f.Store(), history(t, f, rng, 30)
		var packs uint32
		out := s.Packs().NewWriter(ctx, func() pack.ID { packs++; return pack.ID{Epoch: 1, Seq: packs} }, func() {})
		defer out.Close()
		for range 300 {
			i := rng.IntN(len(trees))
			from, to := trees[i], trees[min(max(i+rng.IntN(9)-4, 0), len(trees)-1)]
			var changes []btree.Change
			skipOneIn, skippedKind := []int{2, 8, 1000}[rng.IntN(3)], kind(rng.IntN(20))
			must(0, btree.Diff(ctx, s.Nodes(), from.root.Ref, to.root.Ref, func(d btree.Difference) error {
				if _, k, _ := splitKey(d.Key); rng.IntN(skipOneIn) > 0 && k != skippedKind {
					changes = append(changes, btree.Change{Key: d.Key, Value: d.New, Delete: !d.InNew})
				}
				return nil
			}))
			root := volume.Root{Ref: must(s.Nodes().Apply(ctx, out, from.root.Ref, changes))}
			want, blobs, usage := checkWhole(t, s, root)
			root.Usage = usage // or wrong totals would hide every other fault
			got, more, err := CheckChanges(ctx, s, from.root, root, noBlob)
			if err != nil || got && (!want || from.blobs+more != blobs) {
				t.Fatalf("seed %d: proven %t with %d blobs, %v; sound %t with %d: %+v", seed, got, from.blobs+more, err, want, blobs, changes)
			}
			if !want {
				broken++
			} else if whole++; got {
				proven++
				root.Bytes++
				if got, _, _ := CheckChanges(ctx, s, from.root, root, noBlob); got {
					t.Fatalf("seed %d: wrong totals were not noticed", seed)
				}
			}
		}
	}
	if broken < whole/4 || proven < whole*9/10 {
		t.Errorf("%d trees were broken, and %d of %d others were proven sound", broken, proven, whole)
	}
}
