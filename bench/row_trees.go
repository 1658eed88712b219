package main

import (
	"strings"

	"wsfs/internal/testenv"
)

var gitSettings = []string{
	"GIT_CONFIG_NOSYSTEM=1", "GIT_CONFIG_GLOBAL=/dev/null",
	"GIT_AUTHOR_NAME=bench", "GIT_AUTHOR_EMAIL=bench@example.invalid",
	"GIT_COMMITTER_NAME=bench", "GIT_COMMITTER_EMAIL=bench@example.invalid",
	"GIT_CONFIG_COUNT=2",
	"GIT_CONFIG_KEY_0=gc.auto", "GIT_CONFIG_VALUE_0=0",
	"GIT_CONFIG_KEY_1=maintenance.auto", "GIT_CONFIG_VALUE_1=false",
}

const (
	readScript   = "find src -type f -exec cat {} + >/dev/null"
	commitScript = "git init -q -b main; git add --force src; git commit -q -m tree"
	statusScript = "git status --porcelain"
)

// everyday times the phases back to back, because a pause to check the data would give uploads free
// time. The git repository is next to the tree and outlives it, so afterwards the commit shows what
// git read, and git fsck checks what was stored.
//
// It returns how many of the removed entries a fresh mount still shows.
func (s *scope) everyday(t tree, open opener, env *testenv.Env) (left int) {
	p := open(s, env)
	var walked, status string
	s.time("total", func() {
		s.time("untar", func() { s.untar(t, p.dir) })
		s.time("walk", func() { walked = s.sh(p.dir, `find src -type f -printf '%s\n'`) })
		s.time("read", func() { s.sh(p.dir, readScript) })
		s.time("git add, commit", func() { s.sh(p.dir, commitScript) })
		s.time("git status", func() { status = s.sh(p.dir, statusScript) })
		s.time("rename", func() { s.sh(p.dir, "mv src moved") })
		s.time("remove", func() { s.sh(p.dir, "rm -r moved") })
		s.time("final sync", p.sync)
	})
	expect("the number of files walked", strings.Count(walked, "\n"), len(t.files))
	expect("git status", status, "")
	p.unmount()

	s.use(env) // bypass any proxy
	p = open(s, env)
	t.files.expect(s.manifestOfCommit(p.dir))
	s.sh(p.dir, "git fsck --no-progress")
	return strings.Count(s.sh(p.dir, `find . -mindepth 1 -path ./.git -prune -o -printf '\n'`), "\n")
}

func everydayRow(s *scope) {
	whole, subset := s.wholeTree(), s.subset()
	on := func(t tree, open opener) func(*scope) {
		return func(s *scope) { expect("the entries left", s.everyday(t, open, s.newBucket()), 0) }
	}
	// rclone can leave behind some files that are renamed and removed during their upload. That
	// saves it work, so the comparison does not favour wsfs.
	rclone := func(s *scope) {
		if left := s.everyday(subset, onRclone(), s.newBucket()); left > 0 {
			s.result.notef("rclone left %d of the removed entries in the bucket.", left)
		}
	}
	s.alternate(
		contender{"disk", always, on(whole, onDisk)},
		contender{"wsfs", always, on(whole, onWsfs)},
		contender{"wsfs, subset", peer, on(subset, onWsfs)},
		contender{"rclone, subset", slowPeer, rclone},
	)
	s.result.ratio("time against the local disk", key{"wsfs", "total"}, key{"disk", "total"}, atMost, 1.7)
	s.result.ratio("speed against rclone", key{"rclone, subset", "total"}, key{"wsfs, subset", "total"}, atLeast, 20)
}

func latencyRow(s *scope) {
	t := s.wholeTree()
	with := func(f testenv.Fault) func(*scope) {
		return func(s *scope) {
			env := s.newBucket()
			s.viaProxy(env, f)
			expect("the entries left", s.everyday(t, onWsfs, env), 0)
		}
	}
	s.alternate(
		contender{"wsfs", always, with(testenv.Fault{})},
		contender{"wsfs, 20 ms", always, with(testenv.Fault{Latency: addedLatency})},
	)
	s.result.notef("Both sides go through the proxy.")
	s.result.ratio("time with 20 ms against without", key{"wsfs, 20 ms", "total"}, key{"wsfs", "total"}, atMost, 1.15)
}

// untarRow is separate from the everyday workload, which has no sync after its untar.
func untarRow(s *scope) {
	whole, subset := s.wholeTree(), s.subset()
	on := func(t tree, open opener, counts bool) func(*scope) {
		return func(s *scope) {
			env := s.newBucket()
			p := open(s, env)
			var before float64
			if counts {
				before = s.requests(p)
			}
			s.time("time", func() {
				s.untar(t, p.dir)
				p.sync()
			})
			if counts {
				s.record("requests", count, s.requests(p)-before)
			}
			p.unmount()
			t.files.expect(manifestOfDir(open(s, env).dir))
		}
	}
	s.alternate(
		contender{"wsfs", always, on(whole, onWsfs, true)},
		contender{"wsfs, subset", peer, on(subset, onWsfs, true)},
		contender{"s3fs, subset", slowPeer, on(subset, onS3fs, false)},
	)
	s.result.limit("store requests", key{"wsfs", "requests"}, under, 200)
}

// filledBucket writes a tree through a mount, as a workspace usually is, because that decides which
// files share a pack.
func (s *scope) filledBucket(t tree) *testenv.Env {
	env := s.newBucket()
	p := onWsfs(s, env)
	s.untar(t, p.dir)
	p.unmount()
	return env
}

// coldRead measures a new mount that reads all its files, with latency added.
func coldRead(want manifest, env *testenv.Env, open opener) func(*scope) {
	return func(s *scope) {
		proxy := s.viaProxy(env, testenv.Fault{Latency: addedLatency})
		var p *place
		s.time("time", func() {
			p = open(s, proxy.Env)
			s.sh(p.dir, readScript)
		})
		s.record("requests", count, float64(proxy.Count("", "")))
		proxy.Set()
		want.expect(manifestOfDir(p.dir))
		p.unmount()
	}
}

func coldRow(s *scope) {
	whole, subset := s.wholeTree(), s.subset()
	wholeEnv, subsetEnv := s.filledBucket(whole), s.filledBucket(subset)
	if !s.skipPeers {
		s.sh(s.mkdir("plain"), untarScript+`; rclone copy --transfers 16 . "minio:$BUCKET/files"`, subset.archive)
	}
	s.alternate(
		contender{"wsfs", always, coldRead(whole.files, wholeEnv, onWsfs)},
		contender{"wsfs, subset", peer, coldRead(subset.files, subsetEnv, onWsfs)},
		// These flags save rclone a HEAD request for each file.
		contender{"rclone, subset", slowPeer, coldRead(subset.files, subsetEnv, onRclone("--use-server-modtime", "--vfs-fast-fingerprint"))},
	)
	s.result.limit("store requests", key{"wsfs", "requests"}, under, 200)
	s.result.ratio("speed against rclone", key{"rclone, subset", "time"}, key{"wsfs, subset", "time"}, atLeast, 20)
}
