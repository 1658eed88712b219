package snapshot_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

// editHistory makes the workspace "w", with snapshots s0, s1 and so on. Before each, the file of the
// same number is changed.
func editHistory(t *testing.T, objects objstore.Store, files, depth int) {
	ctx, s := t.Context(), hostOn(t, objects)
	var members []archives.Member
	for n := range files {
		members = append(members, archives.File(fmt.Sprint("f", n), fmt.Sprint("text ", n)))
	}
	hydrateMembers(t, s, "w", false, members...)
	f, err := vfs.Open(ctx, (*volume.Store)(s), "w", vfs.Options{Options: volume.Options{HoldBack: true}})
	noError(t, err)
	for n := range depth {
		file, err := f.Resolve(ctx, fmt.Sprint("f", n))
		noError(t, err)
		_, err = f.Write(ctx, file.Ino, 0, []byte("edit"), 0)
		noError(t, err)
		_, err = f.Writer().Snapshot(ctx, volume.Snapshot{Name: fmt.Sprint("s", n)})
		noError(t, err)
	}
	noError(t, f.Close(ctx))
}

func TestCheckCostsAboutARequestForEachSnapshot(t *testing.T) {
	const files = 240
	for _, depth := range testenv.Scale([]int{60}, []int{60, 240}) {
		objects := objstore.Count(testenv.NewMemory())
		editHistory(t, objects, files, depth)
		before := objects.Stats()
		got, err := snapshot.Check(t.Context(), hostOn(t, objects), snapshot.CheckOptions{})
		if err != nil || got.Damaged > 0 || got.Trees != depth+1 || got.Chunks != int64(depth*files) {
			t.Errorf("%+v, %v", got, err)
		}
		// A pack is fetched twice only if its nodes and its index are wanted at the same moment.
		if cost := objects.Stats().Sub(before); cost.Puts > 1 || cost.Requests() > int64(20+2*depth) {
			t.Errorf("%d snapshots cost %+v", depth, cost)
		}
	}
}

// The check of a single snapshot reads all of it, and so shows what the check of a history must find.
func TestCheckNamesTheDamageInEachSnapshot(t *testing.T) {
	depth := testenv.Scale(3, 8)
	ctx, whole := t.Context(), testenv.NewMemory()
	editHistory(t, whole, 100, depth)
	packs, err := whole.List(ctx, "ns/default/packs/")
	noError(t, err)
	var named, clean int
	for _, p := range packs {
		for _, offset := range []int64{0, p.Size / 2, p.Size - 1} { // in data, perhaps a node, and the index
			objects := whole.Clone()
			data, _, err := objects.Get(ctx, p.Key, objstore.Range{})
			noError(t, err)
			data[offset] ^= 1
			_, err = objects.Put(ctx, p.Key, data, objstore.Condition{})
			noError(t, err)
			s := hostOn(t, objects)
			check := func(spec string) []snapshot.Problem {
				result, err := snapshot.Check(ctx, s, snapshot.CheckOptions{Specs: []string{spec}, Data: true})
				noError(t, err)
				return result.Problems
			}
			all := check("w")
			if slices.ContainsFunc(all, func(p snapshot.Problem) bool { return strings.Contains(p.Problem, "list of snapshots") }) {
				continue
			}
			for n := range depth {
				spec := fmt.Sprint("w@s", n)
				got, want := slices.DeleteFunc(slices.Clone(all), func(p snapshot.Problem) bool { return p.Spec != spec }), check(spec)
				if !slices.Equal(got, want) {
					t.Fatalf("byte %d of %s: %v, want %v", offset, p.Key, got, want)
				} else if len(want) == 0 {
					clean++
				} else if want[0].Path != "" {
					named++
				}
			}
		}
	}
	if named < depth || clean < depth {
		t.Errorf("files were named in %d snapshots, and %d were clean", named, clean)
	}
}
