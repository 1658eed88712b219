package main

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"wsfs/internal/testenv"
)

// guestPhases is the work in a guest. Each phase prints at most one line, which must be the same as
// on the host.
var guestPhases = []struct{ name, script string }{
	{"untar", untarScript},
	{"grep", "grep -r -c func src | sort | cksum"},
	{"git add, commit", commitScript + "; git rev-parse HEAD:src"},
	{"git status", statusScript},
	{"remove", "rm -rf src .git; ls -A"},
}

// clockPrefix starts the lines in which a guest prints its clock. Timing the phases there keeps the
// cost of starting a job out of the times.
const clockPrefix = "clock "

func guestScript() string {
	script := `now() { read up rest </proc/uptime; echo "` + clockPrefix + `$up"; }; now`
	for _, phase := range guestPhases {
		script += "\n" + phase.script + "; now"
	}
	return script
}

// splitClock separates the clock's readings from the rest of what guestScript printed.
func splitClock(output string) (clock []float64, rest string) {
	for line := range strings.Lines(output) {
		if reading, ok := strings.CutPrefix(line, clockPrefix); ok {
			clock = append(clock, must(strconv.ParseFloat(strings.TrimSpace(reading), 64)))
		} else {
			rest += line
		}
	}
	return clock, rest
}

// fuseRequests returns how many FUSE requests of each operation a daemon has served.
func (d *snapd) fuseRequests(s *scope) (operations []string, counts map[string]float64) {
	counts = map[string]float64{}
	for _, sample := range d.scrape(s) {
		if sample.Metric["__name__"] == "wsfs_fuse_request_duration_seconds_count" {
			operation := string(sample.Metric["operation"])
			operations, counts[operation] = append(operations, operation), float64(sample.Value)
		}
	}
	slices.Sort(operations)
	return operations, counts
}

func guestRow(s *scope) {
	t, warmUp := s.goSource("tree", s.guestFiles), s.goSource("tree that warms the emulator up", 1)
	_, want := splitClock(s.sh(s.mkdir("host"), guestScript(), t.archive))
	m := s.machinesBehind(testenv.Fault{})

	job := func(sandbox, dir, script string, args ...string) []string {
		return slices.Concat([]string{m.program, "exec", sandbox, "-i", "--timeout", commandLimit.String(), "--dir", dir, "--", "env", "LC_ALL=C"},
			gitSettings, []string{"sh", "-ec", script, "sh"}, args)
	}
	for _, mode := range []string{"fuse", "bridge"} {
		s.run(m.program, "create", mode, "--image", debianImage, "--workspace", mode, "--workspace-mode", mode)
		for name, t := range map[string]tree{"tree.tar": t, "warm.tar": warmUp} {
			archive := must(os.Open(t.archive))
			s.onExit(archive.Close)
			s.pipe(archive, nil, job(mode, "/root", "mkdir -p disk; cat >"+name)...)
		}
		for _, dir := range []string{"/root/disk", "/workspace"} {
			s.run(job(mode, dir, guestScript(), "/root/warm.tar")...)
		}
	}

	work := func(s *scope, sandbox, dir string) {
		clock, got := splitClock(s.run(job(sandbox, dir, guestScript(), "/root/tree.tar")...))
		expect("the output", got, want)
		for i, phase := range guestPhases {
			s.record(phase.name, seconds, clock[i+1]-clock[i])
		}
		s.record("total", seconds, clock[len(guestPhases)]-clock[0])
	}
	// A snapshot waits until the workspace has all the earlier work.
	snapshots := 0
	settle := func(s *scope) {
		for _, sandbox := range []string{"fuse", "bridge"} {
			snapshots++
			s.run("wsfs", "snapshot", sandbox, "settled"+strconv.Itoa(snapshots))
			s.run(job(sandbox, "/", "sync")...)
		}
	}
	s.alternate(
		contender{"guest disk", always, func(s *scope) {
			settle(s)
			work(s, "fuse", "/root/disk")
		}},
		contender{"bridge", always, func(s *scope) {
			settle(s)
			work(s, "bridge", "/workspace")
		}},
		contender{"FUSE", always, func(s *scope) {
			settle(s)
			_, before := m.fuseRequests(s)
			work(s, "fuse", "/workspace")
			operations, after := m.fuseRequests(s)
			var total float64
			for _, operation := range operations {
				each := (after[operation] - before[operation]) / float64(len(t.files))
				if total += each; each >= 0.05 {
					s.record(operation+" for each file", count, each)
				}
			}
			s.record("requests for each file", count, total)
		}},
		contender{"FUSE, 20 ms", slow, func(s *scope) {
			settle(s)
			m.proxy.Set(testenv.Fault{Latency: addedLatency})
			defer m.proxy.Set()
			work(s, "fuse", "/workspace")
		}},
	)
	s.run(m.program, "rm", "fuse", "bridge")
	s.result.notef("The guests have the default size, and their store is behind the proxy throughout. " +
		"The counts include the few requests by which the monitors reach their disks.")
	disk := key{"guest disk", "total"}
	s.result.ratio("FUSE against the guest's disk", key{"FUSE", "total"}, disk, atMost, 4.5)
	s.result.limit("FUSE requests for each file", key{"FUSE", "requests for each file"}, atMost, 22)
	s.result.ratio("bridge against the guest's disk", key{"bridge", "total"}, disk, atMost, 1.25)
	s.result.ratio("time with 20 ms against without", key{"FUSE, 20 ms", "total"}, key{"FUSE", "total"}, atMost, 1.15)
}
