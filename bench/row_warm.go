package main

import (
	"os/exec"
	"strings"
)

// goEnv runs `go env` in the user's own environment, which has the toolchain and caches.
func (s *scope) goEnv(name string) string {
	return strings.TrimSpace(string(must(exec.CommandContext(s.ctx, "go", "env", name).Output())))
}

// warm prepares the local disk and a mount in the same way, and then alternates runs on them.
func (s *scope) warm(prepare, run func(s *scope, dir string)) {
	env := s.newBucket()
	on := func(open opener) func(*scope) {
		p := open(s, env)
		prepare(s, p.dir)
		return func(s *scope) {
			p.sync()
			run(s, p.dir)
		}
	}
	s.alternate(contender{"disk", always, on(onDisk)}, contender{"wsfs", always, on(onWsfs)})
}

// mean records the mean time of several calls, for work that is too short to time once.
func (s *scope) mean(metric string, calls int, f func()) {
	s.record(metric, seconds, timed(func() {
		for range calls {
			f()
		}
	})/float64(calls))
}

// buildRow builds the repository's last commit. With -trimpath both copies share
// the user's build cache, and must yield the same programs.
func buildRow(s *scope) {
	s.setenv("GOCACHE="+s.goEnv("GOCACHE"), "GOMODCACHE="+s.goEnv("GOMODCACHE"),
		"GOPROXY=off", "GOSUMDB=off", "GOTOOLCHAIN=local", "CGO_ENABLED=0")
	compiler, source := s.goEnv("GOROOT")+"/bin/go", s.path("source.tar")
	s.sh(s.repo, `git archive -o "$1" HEAD`, source)
	build := func(s *scope, dir string) {
		s.sh(dir, `"$1" build -trimpath -buildvcs=false -o bin/ "$2"`, compiler, s.packages)
	}
	programs := func(s *scope, dir string) checksum { return s.checksumOf(shell(dir, "cat bin/*")...) }

	var want checksum
	s.warm(func(s *scope, dir string) {
		s.sh(dir, untarScript, source)
		build(s, dir)
		if want.size == 0 {
			want = programs(s, dir)
		}
	}, func(s *scope, dir string) {
		s.mean("up to date", 3, func() { build(s, dir) })
		s.sh(dir, "rm -r bin")
		s.time("linking", func() { build(s, dir) })
		expect("the checksum of the programs", programs(s, dir), want)
	})
	s.result.notef("Go's build and module caches are on the local disk for both.")
	for _, metric := range []string{"up to date", "linking"} {
		s.result.ratio(metric+", time against the local disk", key{"wsfs", metric}, key{"disk", metric}, atMost, 1.2)
	}
}

func statusRow(s *scope) {
	t := s.wholeTree()
	s.warm(func(s *scope, dir string) {
		s.untar(t, dir)
		s.sh(dir, commitScript+"; "+statusScript)
		t.files.expect(s.manifestOfCommit(dir))
	}, func(s *scope, dir string) {
		s.mean("time", 10, func() { expect("git status", s.sh(dir, statusScript), "") })
	})
	s.result.ratio("time against the local disk", key{"wsfs", "time"}, key{"disk", "time"}, atMost, 1.2)
}
