package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

const fsckDepth = 240

func fsckRow(s *scope) {
	t, depth := s.subset(), fsckDepth
	if s.quick {
		depth = 8
	}
	withSnapshots := func(snapshots int) contender {
		env := s.newBucket()
		s.run("wsfs", "hydrate", workspace, t.archive)
		s.editAndSnapshot(env, t, snapshots)
		return contender{fmt.Sprint(snapshots, " snapshots"), always, func(s *scope) {
			proxy := s.viaProxy(env, testenv.Fault{Latency: addedLatency})
			var output string
			s.time("time", func() { output = s.run("wsfs", "fsck", "--json") })
			s.record("requests", count, float64(proxy.Count("", "")))
			var result snapshot.Checked
			check(json.Unmarshal([]byte(output), &result))
			expect("the trees", result.Trees, snapshots+1)
		}}
	}
	none, half, all := withSnapshots(0), withSnapshots(depth/2), withSnapshots(depth)
	s.alternate(none, half, all)
	s.result.notef("Each snapshot differs from the last by one file.")
	s.result.ratio("time against no snapshots", key{all.name, "time"}, key{none.name, "time"}, atMost, 3)
	s.result.ratio("time against half as many", key{all.name, "time"}, key{half.name, "time"}, atMost, 2.2)
}

// editAndSnapshot adds a line to files all over the workspace, and takes a snapshot after each.
func (s *scope) editAndSnapshot(env *testenv.Env, t tree, snapshots int) {
	store := must(volume.OpenStore(s.ctx, volume.Config{Store: env.Config, StateDir: s.mkdir("writer")}))
	defer store.Close()
	f := must(vfs.Open(s.ctx, store, workspace, vfs.Options{}))
	defer f.Writer().Abandon()
	names := slices.Sorted(maps.Keys(t.files))
	for n := range snapshots {
		file := must(f.Resolve(s.ctx, names[n*len(names)/snapshots]))
		must(f.Write(s.ctx, file.Ino, file.Size, []byte("// edited\n"), 0))
		must(f.Writer().Snapshot(s.ctx, volume.Snapshot{Name: fmt.Sprint("edit-", n)}))
	}
	check(f.Close(s.ctx))
}
