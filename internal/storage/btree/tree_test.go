package btree

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"wsfs/internal/storage/pack"
	"wsfs/internal/testenv"
)

type fixture struct {
	*testing.T
	nodes *Nodes
	packs *pack.Packs
	seq   uint32
	loads int
}

func newFixture(t *testing.T) *fixture {
	packs := pack.Open(testenv.NewMemory(), "", t.TempDir(), 0)
	t.Cleanup(packs.Close)
	return &fixture{T: t, packs: packs, nodes: NewNodes(packs, 1<<20)}
}

// Node counts the loads.
func (f *fixture) Node(ctx context.Context, ref pack.Ref) (*Node, error) {
	f.loads++
	return f.nodes.Node(ctx, ref)
}

func (f *fixture) apply(root pack.Ref, changes map[string]Change) pack.Ref {
	w := f.packs.NewWriter(f.Context(), func() pack.ID { f.seq++; return pack.ID{Seq: f.seq} }, func() {})
	defer w.Close()
	sorted := slices.SortedFunc(maps.Values(changes), func(a, b Change) int { return strings.Compare(a.Key, b.Key) })
	root, err := f.nodes.Apply(f.Context(), w, root, sorted)
	if err == nil {
		err = w.Flush()
	}
	if err != nil {
		f.Fatal(err)
	}
	return root
}

func (f *fixture) diff(a, b pack.Ref) (found []Difference) {
	if err := Diff(f.Context(), f, a, b, func(d Difference) error { found = append(found, d); return nil }); err != nil {
		f.Fatal(err)
	}
	return found
}

func (f *fixture) countNodes(root pack.Ref) (nodes, bytes int) {
	enter := func(ref pack.Ref) bool { nodes++; bytes += int(ref.Size); return true }
	if err := Walk(f.Context(), f, root, enter, func(_, _ string) error { return nil }); err != nil {
		f.Fatal(err)
	}
	return nodes, bytes
}

func TestAgreesWithAMap(t *testing.T) {
	for seed := range testenv.Scale[uint64](3, 6) {
		f, rng := newFixture(t), rand.New(rand.NewPCG(seed, 0))
		// Long keys make a deep tree of few entries.
		const space = 4000
		key := func(n int) string { return fmt.Sprintf("%05d", n) + strings.Repeat("k", 900) }
		var root pack.Ref
		want := map[string]string{}
		for range 30 {
			changes, before, old := map[string]Change{}, maps.Clone(want), root
			start, length, deleting := rng.IntN(space), rng.IntN(1<<rng.IntN(14)), rng.IntN(3) == 0
			for i := range length {
				k := key((start + i) % space)
				if rng.IntN(10) == 0 {
					k = key(rng.IntN(space))
				}
				if changes[k] = (Change{k, strings.Repeat("v", rng.IntN(1<<rng.IntN(3)*rng.IntN(400)+1)), deleting}); deleting {
					delete(want, k)
				} else {
					want[k] = changes[k].Value
				}
			}
			root = f.apply(root, changes)

			var wantDiff []Difference
			for _, k := range slices.Sorted(maps.Keys(changes)) {
				a, inA := before[k]
				if b, inB := want[k]; a != b || inA != inB {
					wantDiff = append(wantDiff, Difference{k, a, b, inA, inB})
				}
				if got, ok, err := Get(t.Context(), f, root, k); err != nil || ok == deleting || got != want[k] {
					t.Fatalf("seed %d: Get(%.5s) = %d bytes, %v, %v", seed, k, len(got), ok, err)
				}
			}
			if got := f.diff(old, root); !reflect.DeepEqual(got, wantDiff) {
				t.Fatalf("seed %d: %d differences, want %d", seed, len(got), len(wantDiff))
			}
			from, to := key(rng.IntN(space))[:rng.IntN(6)], key(rng.IntN(2*space))
			var got []string
			for c := Seek(t.Context(), f, root, from, to); c.Valid() && c.Value() == want[c.Key()]; c.Next() {
				got = append(got, c.Key())
			}
			if keys := slices.DeleteFunc(slices.Sorted(maps.Keys(want)), func(k string) bool { return k < from || k >= to }); !slices.Equal(got, keys) {
				t.Fatalf("seed %d: a scan gave %d keys, want %d", seed, len(got), len(keys))
			}
			if nodes, bytes := f.countNodes(root); (nodes-4)*minNode > bytes {
				t.Fatalf("seed %d: %d nodes hold only %d bytes", seed, nodes, bytes)
			}
		}
		all := map[string]Change{}
		for k := range want {
			all[k] = Change{Key: k, Delete: true}
		}
		if root = f.apply(root, all); !root.IsZero() {
			t.Fatalf("seed %d: an emptied tree is not the zero Ref", seed)
		}
	}
}

func TestSmallChangeTouchesFewNodes(t *testing.T) {
	f, changes := newFixture(t), map[string]Change{}
	for i := range 100_000 {
		k := fmt.Sprintf("%08d", i)
		changes[k] = Change{Key: k, Value: strings.Repeat(k, 8)}
	}
	before := f.apply(pack.Ref{}, changes)
	after := f.apply(before, map[string]Change{"": {Key: "00050000", Value: "new"}})
	if f.loads = 0; len(f.diff(before, after)) != 1 || f.loads > 10 {
		t.Errorf("the diff of one change loaded %d nodes", f.loads)
	}
	if same := f.apply(after, map[string]Change{"": {Key: "00050000x", Delete: true}}); same != after {
		t.Error("deleting a missing key made a new tree")
	}
}

func FuzzNode(f *testing.F) {
	f.Add(encodeNode(nil, 0, []entry{{"a", "1"}, {"b", ""}}))
	f.Add(encodeNode(nil, 1, []entry{{"a", pack.Ref{Size: 1, Stored: 1}.Encode()}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		n, err := decodeNode(string(data))
		if err != nil {
			return
		}
		for i := range n.spans {
			if _, _ = n.child(i); n.search(n.key(i)) != i || n.route(n.key(i)) != i {
				t.Fatalf("entry %d cannot be found", i)
			}
		}
	})
}

func TestNewerNodeIsRefused(t *testing.T) {
	data := encodeNode(nil, 0, []entry{{"a", "1"}})
	data[0]++
	if _, err := decodeNode(string(data)); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Fatal(err)
	}
}
