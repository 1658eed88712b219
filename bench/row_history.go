package main

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/minio/minio-go/v7"
)

// The tar pipeline, with the object's key as $1.
const (
	packScript   = `tar -cf - src | zstd -q -T0 | mc --quiet pipe "minio/$BUCKET/$1"`
	fetchScript  = `mc --quiet cat "minio/$BUCKET/$1" | zstd -q -d`
	unpackScript = fetchScript + " | tar -xf -"

	archiveKey = "tree.tar.zst"
)

// copyOf unpacks a tree in a place, and makes it durable.
func (s *scope) copyOf(t tree, p *place) string {
	s.untar(t, p.dir)
	p.sync()
	return p.dir
}

// edit adds a line to one file of the copy of t in dir, and returns the copy's new manifest.
func edit(t tree, dir string) manifest {
	files := maps.Clone(t.files)
	name := slices.Sorted(maps.Keys(files))[len(files)/2]
	data := append(must(os.ReadFile(filepath.Join(dir, name))), "// edited\n"...)
	check(os.WriteFile(filepath.Join(dir, name), data, 0o644))
	files.add(name, data)
	return files
}

func snapshotRow(s *scope) {
	t, env := s.wholeTree(), s.newBucket()
	mounted := s.copyOf(t, onWsfs(s, env))
	s.run("wsfs", "snapshot", workspace, "first")
	const backupScript = "restic --quiet backup src"
	var plain string
	if !s.skipPeers {
		plain = s.copyOf(t, onDisk(s, env))
		s.setenv("RESTIC_CACHE_DIR=" + s.mkdir("cache"))
		s.sh(plain, "restic --quiet init; "+backupScript)
	}
	edits := 0
	s.alternate(
		contender{"wsfs", always, func(s *scope) {
			edits++
			name, want := fmt.Sprint("edit-", edits), edit(t, mounted)
			s.time("time", func() { s.run("wsfs", "snapshot", workspace, name) })
			s.emptyCache()
			want.expect(s.manifestOfTar("wsfs", "persist", "--compression", "none", workspace+"@"+name, "-"))
		}},
		contender{"restic", peer, func(s *scope) {
			want := edit(t, plain)
			s.time("time", func() { s.sh(plain, backupScript) })
			want.expect(s.manifestOfTar("restic", "--quiet", "dump", "latest", "/"))
		}},
	)
	s.result.ratio("speed against restic", key{"restic", "time"}, key{"wsfs", "time"}, atLeast, 20)
}

func persistRow(s *scope) {
	t, env := s.wholeTree(), s.newBucket()
	plain := s.copyOf(t, onDisk(s, env))
	s.copyOf(t, onWsfs(s, env))
	with := func(persist func(*scope)) func(*scope) {
		return func(s *scope) {
			s.time("time", func() { persist(s) })
			object := must(env.Client.StatObject(s.ctx, env.Bucket, archiveKey, minio.StatObjectOptions{}))
			s.record("size", inBytes, float64(object.Size))
			t.files.expect(s.manifestOfTar(shell(s.dir, fetchScript, archiveKey)...))
			check(env.Client.RemoveObject(s.ctx, env.Bucket, archiveKey, minio.RemoveObjectOptions{}))
		}
	}
	s.alternate(
		contender{"pipeline", always, with(func(s *scope) { s.sh(plain, packScript, archiveKey) })},
		contender{"wsfs", always, with(func(s *scope) { s.run("wsfs", "persist", workspace, env.URL(archiveKey)) })},
	)
	s.result.ratio("time against the pipeline", key{"wsfs", "time"}, key{"pipeline", "time"}, atMost, 0.6)
	s.result.ratio("size against the pipeline", key{"wsfs", "size"}, key{"pipeline", "size"}, atMost, 1.5)
}

func hydrateRow(s *scope) {
	t, env := s.wholeTree(), s.newBucket()
	s.sh(s.copyOf(t, onDisk(s, env)), packScript, archiveKey)
	s.alternate(
		contender{"pipeline", always, func(s *scope) {
			p := onDisk(s, env)
			s.time("time", func() { s.sh(p.dir, unpackScript, archiveKey) })
			s.time("sync afterwards", p.sync)
			t.files.expect(manifestOfDir(p.dir))
		}},
		contender{"wsfs", always, func(s *scope) {
			s.newBucket()
			s.emptyCache()
			s.run("wsfs", "list") // sets the new store up
			s.time("time", func() { s.run("wsfs", "hydrate", workspace, env.URL(archiveKey)) })
			t.files.expect(manifestOfDir(s.mountWsfs(workspace).dir))
		}},
	)
	s.result.notef("Both read the pipeline's archive. The pipeline's sync does not count against it.")
	s.result.ratio("time against the pipeline", key{"wsfs", "time"}, key{"pipeline", "time"}, atMost, 0.9)
}
