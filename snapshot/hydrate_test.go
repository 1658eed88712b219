package snapshot_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/trees"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

// hold keeps a workspace open and answers for it, as a mount does.
func hold(t *testing.T, s *fs.Store, workspace string) {
	t.Helper()
	// With a Store of its own, the holder is reached through its socket.
	other, err := volume.OpenStore(t.Context(), (*volume.Store)(s).Config())
	noError(t, err)
	t.Cleanup(other.Close)
	tree, err := vfs.Open(t.Context(), other, workspace, vfs.Options{})
	noError(t, err)
	server, err := control.Serve(tree, volume.Spec{Workspace: workspace}, control.Hooks{})
	noError(t, err)
	t.Cleanup(func() {
		server.Close()
		tree.Writer().Abandon()
	})
}

func TestCutArchivesChangeNothing(t *testing.T) {
	s := newHost(t, testenv.MinIO(t))
	hydrateMembers(t, s, "source", false, archives.File("a/text", strings.Repeat("0123456789abcdef", 20_000)),
		archives.HardLink("b", "a/text"), archives.Symlink("c", "/x"), archives.File(strings.Repeat("n", 200), "x"))
	hydrateMembers(t, s, "ws", false, archives.File("old", "before"))
	before := archiveOf(t, s, "ws", snapshot.PersistOptions{})
	hold(t, s, "ws")
	for _, compression := range []tarutil.Compression{tarutil.Plain, tarutil.Zstd} {
		whole := archiveOf(t, s, "source", snapshot.PersistOptions{WriteOptions: tarutil.WriteOptions{Compression: compression}})
		for i, cut := range archives.Cuts(whole) {
			_, err := snapshot.Hydrate(t.Context(), s, "ws", bytes.NewReader(whole[:cut]), snapshot.HydrateOptions{Merge: i%2 == 0})
			if _, refused := errors.AsType[*tarutil.Error](err); !refused {
				t.Fatalf("%s cut at %d of %d: %v", compression, cut, len(whole), err)
			}
		}
	}
	list, err := snapshot.List(t.Context(), s, "ws")
	if err != nil || len(list) > 0 || !bytes.Equal(before, archiveOf(t, s, "ws", snapshot.PersistOptions{})) {
		t.Errorf("the workspace changed: snapshots %v, %v", list, err)
	}
}

// Even after the last byte, a source that fails may have had more to say.
func TestFailingSourceChangesNothing(t *testing.T) {
	s := newHost(t, testenv.MinIO(t))
	hydrateMembers(t, s, "ws", false, archives.File("old", "before"))
	whole, broken := archives.Tar(archives.File("new", "x")), errors.New("the cable was pulled")
	for _, held := range []bool{false, true} {
		if held {
			hold(t, s, "ws")
		}
		for _, cut := range []int{0, 600, len(whole)} {
			src := io.MultiReader(bytes.NewReader(whole[:cut]), iotest.ErrReader(broken))
			if _, err := snapshot.Hydrate(t.Context(), s, "ws", src, snapshot.HydrateOptions{}); !errors.Is(err, broken) {
				t.Errorf("held %v, failure after %d bytes: %v", held, cut, err)
			}
			noError(t, snapshot.ReadFile(t.Context(), s, "ws", "old", io.Discard))
		}
	}
}

func TestReportsKeepRawNames(t *testing.T) {
	s := newHost(t, testenv.MinIO(t))
	hydrateMembers(t, s, "ws", false, archives.File("old", "before"))
	hold(t, s, "ws")
	src := bytes.NewReader(archives.Tar(archives.File("top\xff", "x"), archives.File("d/f", "x")))
	result, err := snapshot.Hydrate(t.Context(), s, "ws", src, snapshot.HydrateOptions{ReadOptions: tarutil.ReadOptions{StripComponents: 1}})
	if first := result.Excluded.First; err != nil || len(first) != 1 || first[0].Path != "top\xff" {
		t.Errorf("excluded %q, %v", first, err)
	}
}

func TestTinyExtentsCountTowardTheLimit(t *testing.T) {
	s := newHost(t, testenv.MinIO(t))
	const extents, apart = 100, volume.ChunkSize
	hydrate := func(length int) error {
		var sparseMap []string
		for i := range extents {
			sparseMap = append(sparseMap, fmt.Sprintf("%d,%d", (i+1)*apart-length, length))
		}
		archive := archives.Tar(archives.PAX("GNU.sparse.size", fmt.Sprint(extents*apart), "GNU.sparse.map", strings.Join(sparseMap, ",")),
			archives.File("f", strings.Repeat("x", extents*length)))
		opts := snapshot.HydrateOptions{ReadOptions: tarutil.ReadOptions{Limits: tarutil.Limits{Bytes: 1 << 20}}}
		_, err := snapshot.Hydrate(t.Context(), s, "ws", bytes.NewReader(archive), opts)
		return err
	}
	if bad, ok := errors.AsType[*tarutil.Error](hydrate(1)); !ok || bad.Member != "f" {
		t.Errorf("extents of one byte: %v", bad)
	}
	noError(t, hydrate(4096))
}

func TestHydrateRewritesALargeFileInPlace(t *testing.T) {
	s := newHost(t, testenv.MinIO(t))
	for _, lines := range []int{3_000_000, 3_200_000, 5, 0} {
		want := strings.Repeat(fmt.Sprintf("%15d\n", lines), lines)
		hydrateMembers(t, s, "ws", false, archives.File("f", want), archives.HardLink("g", "f"))
		var got bytes.Buffer
		if err := snapshot.ReadFile(t.Context(), s, "ws", "g", &got); err != nil || got.String() != want {
			t.Errorf("%d lines came back as %d bytes, %v", lines, got.Len(), err)
		}
	}
	expectSound(t, s)
}

func TestAdoptGivesMembersToTheRootsOwner(t *testing.T) {
	s := newHost(t, testenv.MinIO(t))
	ownedBy := func(id string) archives.Member { return archives.PAX("uid", id, "gid", id) }
	for _, step := range []struct {
		merge   bool
		members []archives.Member
		want    string // the owners of d and d/f
	}{
		{false, []archives.Member{ownedBy("7"), archives.Dir("./"), ownedBy("8"), archives.File("d/f", "")}, "7 8 "},
		{false, []archives.Member{ownedBy("9"), archives.File("d/f", "")}, "7 7 "},
		{true, []archives.Member{ownedBy("9"), archives.Dir("./"), ownedBy("9"), archives.File("d/f", "")}, "7 7 "},
	} {
		_, err := snapshot.Hydrate(t.Context(), s, "ws", bytes.NewReader(archives.Tar(step.members...)), snapshot.HydrateOptions{Adopt: true, Merge: step.merge})
		noError(t, err)
		got := ""
		for _, dir := range []string{".", "d"} {
			noError(t, snapshot.ReadDir(t.Context(), s, "ws", dir, func(f snapshot.File) error {
				got += fmt.Sprint(f.UID, " ")
				return nil
			}))
		}
		if got != step.want {
			t.Errorf("%v: owners %q, want %q", step.members, got, step.want)
		}
	}
}

// collidingMembers draws from so few names that successive archives overlap in
// every way: same content, other content, other links, and with mixed, other types.
func collidingMembers(r *rand.Rand, mixed bool) (members []archives.Member) {
	var files []string
	for _, dir := range []string{"", "d/", "d/e/", "g/"} {
		if dir != "" && r.IntN(4) == 0 {
			if mixed && r.IntN(2) == 0 {
				members = append(members, archives.File(dir[:len(dir)-1], "was a directory"))
			}
			if dir == "d/" {
				break
			}
			continue
		}
		members = append(members, archives.Member{Type: '5', Name: "./" + dir, Mode: 0o700 + r.Int64N(2)*0o55})
		for range r.IntN(7) {
			name := dir + string(rune('p'+r.IntN(4)))
			files = slices.DeleteFunc(files, func(file string) bool { return file == name })
			switch kind := r.IntN(8); {
			case kind < 3 && len(files) > 0:
				members = append(members, archives.HardLink(name, files[r.IntN(len(files))]))
			case kind == 3:
				members = append(members, archives.Symlink(name, fmt.Sprint("target", r.IntN(2))))
				continue
			default:
				if r.IntN(4) == 0 {
					members = append(members, archives.PAX("SCHILY.xattr.user.k", fmt.Sprint(r.IntN(2))))
				}
				members = append(members, archives.Member{Name: name, Data: fmt.Sprint(r.IntN(2)), Mode: 0o600 + r.Int64N(2)*0o44})
			}
			files = append(files, name)
		}
	}
	return members
}

// A plain directory is the model for what replacing and merging leave behind.
func TestHydrateOverAnotherTreeMatchesADirectory(t *testing.T) {
	s := newHost(t, testenv.MinIO(t))
	for seed := range testenv.Scale[uint64](3, 6) {
		r, model, workspace := rand.New(rand.NewPCG(seed, 0)), t.TempDir(), fmt.Sprint("ws", seed)
		mixed := seed%3 == 0
		for step := range 12 {
			members, merge := collidingMembers(r, mixed), !mixed && r.IntN(2) == 0
			hydrateMembers(t, s, workspace, merge, members...)
			_, err := tarutil.ExtractDir(t.Context(), bytes.NewReader(archives.Tar(members...)), model, tarutil.ExtractOptions{Merge: merge})
			noError(t, err)
			got := t.TempDir()
			_, err = tarutil.ExtractDir(t.Context(), bytes.NewReader(archiveOf(t, s, workspace, snapshot.PersistOptions{})), got, tarutil.ExtractOptions{})
			noError(t, err)
			if trees.Equal(t, model, got, 0); t.Failed() {
				t.Fatalf("seed %d, step %d, merge %v: %v", seed, step, merge, members)
			}
		}
	}
	expectSound(t, s)
}
