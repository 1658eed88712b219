package main

import (
	"fmt"
	"os"

	"wsfs/internal/testenv"
)

// guestScript prints the guest's clock around each phase, which keeps the cost
// of starting a job out of the times.
const guestScript = `now() { read up rest </proc/uptime; echo $up; }
now; tar -xf /root/tree.tar
now; ` + readScript + `
now; rm -r src
now`

func guestRow(s *scope) {
	t := s.subset()
	proxy := s.viaProxy(s.newBucket(), testenv.Fault{})
	d := s.serveSnapd()
	snapd, health := d.program, d.health
	s.run(snapd, "create", "box", "--workspace", workspace)

	job := func(dir, script string) []string {
		return []string{snapd, "exec", "box", "-i", "--timeout", commandLimit.String(), "--dir", dir, "--", "sh", "-ec", script}
	}
	archive := must(os.Open(t.archive))
	defer archive.Close()
	s.pipe(archive, nil, job("/root", "cat >tree.tar; mkdir disk")...)

	// A timed pass removes its files, so the data is checked in a separate pass, which also warms
	// the guest up.
	for _, dir := range []string{"/root/disk", "/workspace"} {
		t.files.expect(s.manifestOfTar(job(dir, "tar -xf /root/tree.tar; tar -cf - src; rm -r src")...))
	}
	in := func(dir string, f testenv.Fault) func(*scope) {
		return func(s *scope) {
			s.run(job(dir, "sync; sync /workspace")...)
			proxy.Set(f)
			defer proxy.Set()
			var began, unpacked, read, removed float64
			must(fmt.Sscan(s.run(job(dir, guestScript)...), &began, &unpacked, &read, &removed))
			s.record("untar", seconds, unpacked-began)
			s.record("read", seconds, read-unpacked)
			s.record("remove", seconds, removed-read)
			s.record("total", seconds, removed-began)
			expect("what is left", s.run(job(dir, "ls -A")...), "")
		}
	}
	s.alternate(
		contender{"guest disk", always, in("/root/disk", testenv.Fault{})},
		contender{"/workspace", always, in("/workspace", testenv.Fault{})},
		contender{"/workspace, 20 ms", always, in("/workspace", testenv.Fault{Latency: addedLatency})},
	)
	s.run(snapd, "rm", "box")
	s.result.notef("One guest of the default size, on %s %s with the accelerator %s. Its store is behind the proxy throughout.",
		health.Driver, health.Version, health.Accelerator)
	s.result.ratio("time against the guest's disk", key{"/workspace", "total"}, key{"guest disk", "total"}, atMost, 5)
	s.result.ratio("time with 20 ms against without", key{"/workspace, 20 ms", "total"}, key{"/workspace", "total"}, atMost, 1.15)
}
