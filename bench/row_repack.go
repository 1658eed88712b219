package main

import (
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

// commitEdits adds a line to one file after another, with a commit for each, as a mount does for edits
// that are seconds apart. It returns the tree's new manifest.
func (s *scope) commitEdits(t tree, env *testenv.Env, commits int) manifest {
	store := must(volume.OpenStore(s.ctx, volume.Config{Store: env.Config, StateDir: s.mkdir("s")}))
	defer store.Close()
	f := must(vfs.Open(s.ctx, store, workspace, vfs.Options{}))
	defer f.Writer().Abandon()
	const line = "// edited\n"
	files, names, root := maps.Clone(t.files), slices.Sorted(maps.Keys(t.files)), s.goEnv("GOROOT")
	for _, i := range rand.New(rand.NewPCG(1, 1)).Perm(len(names))[:commits] {
		n := must(f.Resolve(s.ctx, names[i]))
		must(f.Write(s.ctx, n.Ino, n.Size, []byte(line), 0))
		check(f.Writer().Commit(s.ctx))
		files.add(names[i], append(must(os.ReadFile(filepath.Join(root, names[i]))), line...))
	}
	check(f.Close(s.ctx))
	return files
}

func agedRow(s *scope) {
	files, commits := 3346, 500
	if s.quick {
		files, commits = 60, 20
	}
	t := s.goSource("tree", files)
	after := func(commits int, collect bool) func(*scope) {
		env := s.filledBucket(t)
		want := s.commitEdits(t, env, commits)
		if collect {
			s.run("wsfs", "gc")
		}
		return coldRead(want, env, onWsfs)
	}
	s.alternate(
		contender{"fresh", always, after(0, false)},
		contender{"before gc", always, after(commits, false)},
		contender{"after gc", always, after(commits, true)},
	)
	s.result.notef("Each of %d commits changed one file. The one gc has its default grace period.", commits)
	s.result.notef("The requests include those of a new host's probe of the store.")
	s.result.ratio("time before gc against fresh", key{"before gc", "time"}, key{"fresh", "time"}, atMost, 3)
	s.result.ratio("time after gc against fresh", key{"after gc", "time"}, key{"fresh", "time"}, atMost, 1.3)
	s.result.limit("store requests after gc", key{"after gc", "requests"}, atMost, 30)
}
