package main

import (
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"wsfs/internal/testenv"
)

const debianImage = "bench.invalid/debian:base"

// debianScript writes an archive, as `docker save` would, of the packages that this host has of
// Debian's base system, and of git. So no registry or mirror is needed.
const debianScript = `
base=$(dpkg-query -W -f '${Package} ${Priority}\n' | awk '$2 == "required" { print $1 }')
all=$(apt-cache depends --recurse --installed --important $base | grep '^[a-z0-9]' | sort -u)
for package in $all git libpcre2-8-0 zlib1g; do dpkg-query -L "$package" 2>/dev/null || true; done | grep '^/' | sort -u |
	sed -E 's,^/(bin|sbin|lib|lib64)/,/usr/\1/,' | sort -u >files
mkdir -p own/etc && echo 'root:x:0:0::/root:/bin/sh' >own/etc/passwd
tar -cf layer.tar --no-recursion --ignore-failed-read -T files -C own etc/passwd 2>/dev/null
printf '{"os":"linux","architecture":"amd64","rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' "$(sha256sum <layer.tar | cut -c-64)" >config.json
echo '[{"Config":"config.json","RepoTags":["` + debianImage + `"],"Layers":["layer.tar"]}]' >manifest.json
tar -cf image.tar manifest.json config.json layer.tar`

// debianArchive returns the path of the image, which it keeps in the user's cache directory.
func (s *scope) debianArchive() string {
	dir := filepath.Join(must(os.UserCacheDir()), "wsfs", "bench")
	path := filepath.Join(dir, fmt.Sprintf("debian-%08x.tar", crc32.ChecksumIEEE([]byte(debianScript))))
	if _, err := os.Stat(path); err != nil {
		s.sh(s.mkdir("image"), debianScript+`; mkdir -p "$1"; mv image.tar "$2.$$"; mv "$2.$$" "$2"`, dir, path)
	}
	return path
}

// machines is a store with the Debian image, behind a proxy.
type machines struct {
	*snapd
	env   *testenv.Env
	proxy *testenv.Proxy
}

// newMachines is for large guests, on a store with added latency.
func (s *scope) newMachines() *machines {
	s.result.notef("Each guest has %d MiB.", s.guestMiB)
	return s.machinesBehind(testenv.Fault{Latency: addedLatency})
}

func (s *scope) machinesBehind(f testenv.Fault) *machines {
	archive := s.debianArchive()
	m := &machines{env: s.newBucket()}
	m.proxy = s.viaProxy(m.env, f)
	m.snapd = s.serveSnapd()
	s.run(m.program, "image", "load", archive)
	s.result.notef("The image is a Debian base system with git, of %s, on %s %s with the accelerator %s.",
		inBytes.format(float64(must(os.Stat(archive)).Size())), m.health.Driver, m.health.Version, m.health.Accelerator)
	return m
}

func (m *machines) create(s *scope, name string, flags ...string) {
	s.run(append([]string{m.program, "create", name, "--image", debianImage, "--memory", strconv.Itoa(s.guestMiB)}, flags...)...)
}

// randomFile writes a file that neither compresses nor repeats a chunk. An emulated guest makes
// random bytes slowly, so the file repeats one block whose length is no multiple of a page.
func (m *machines) randomFile(s *scope, sandbox, path string, mib int) {
	must(m.sh(s, sandbox, fmt.Sprintf(`mount -o remount,size=100%% /dev/shm; head -c 4194311 /dev/urandom >/dev/shm/block
		while cat /dev/shm/block; do :; done | head -c %dM >%s; rm /dev/shm/block; sync`, mib, path)))
}

func (d *snapd) firstCommand(s *scope, name string) {
	expect("the guest's name", strings.TrimSpace(s.run(d.program, "exec", name, "--", "cat", "/proc/sys/kernel/hostname")), name)
}

func resumeRow(s *scope) {
	m := s.newMachines()
	for _, name := range []string{"idle", "full"} {
		m.create(s, name)
		m.firstCommand(s, name)
	}
	m.randomFile(s, "full", "/root/data", s.usedMiB)
	must(m.sh(s, "full", "echo 1 >/proc/sys/vm/drop_caches"))
	m.randomFile(s, "full", "/dev/shm/data", s.usedMiB)
	m.firstCommand(s, "full")
	s.run(m.program, "pause", "idle")
	s.run(m.program, "pause", "full")

	resume := func(name string) func(*scope) {
		return func(s *scope) {
			d := s.serveSnapd()
			m.proxy.ResetCounts()
			s.time("until its first command has run", func() {
				s.run(d.program, "resume", name)
				d.firstCommand(s, name)
			})
			s.record("requests waited for", count, float64(m.proxy.Rounds()))
			s.record("requests", count, float64(m.proxy.Count("", "")))
			s.run(d.program, "pause", name)
		}
	}
	s.alternate(
		contender{"resume, idle", always, resume("idle")},
		contender{"resume, in use", always, resume("full")},
		contender{"cold boot", always, func(s *scope) {
			d := s.serveSnapd()
			s.time("until its first command has run", func() {
				m.create(s, "boot", "--cold")
				d.firstCommand(s, "boot")
			})
			s.run(d.program, "rm", "boot")
		}},
	)
	s.result.notef("Each run has a new daemon with an empty cache. The guest in use has %d MiB each of memory and disk that do not compress. "+
		"Requests that overlap are waited for once.", s.usedMiB)
	of := func(who string) key { return key{who, "until its first command has run"} }
	s.result.ratio("resume in use against idle", of("resume, in use"), of("resume, idle"), atMost, 1.3)
	s.result.limit("requests waited for", key{"resume, in use", "requests waited for"}, atMost, 39)
	s.result.ratio("resume in use against a cold boot", of("resume, in use"), of("cold boot"), atMost, 0.2)
}

func checkpointRow(s *scope) {
	m := s.newMachines()
	s.alternate(
		contender{"second checkpoint", always, func(s *scope) {
			m.create(s, "box")
			m.randomFile(s, "box", "/dev/shm/data", s.usedMiB)
			s.run(m.program, "checkpoint", "create", "box", "first")
			m.randomFile(s, "box", "/dev/shm/more", 10)
			stood := func() float64 {
				return m.scrape(s).Sum("snapd_transition_duration_seconds_sum", "transition", "suspend")
			}
			before := stood()
			s.time("the command", func() { s.run(m.program, "checkpoint", "create", "box", "second") })
			s.record("the guest stands still", seconds, stood()-before)
			s.run(m.program, "rm", "box")
			s.run(m.program, "checkpoint", "rm", "first", "second")
		}},
		contender{"pause with whole files", slow, func(s *scope) {
			m := &machines{snapd: s.serveSnapd("--whole-files")}
			m.create(s, "box")
			m.randomFile(s, "box", "/dev/shm/data", s.usedMiB)
			s.time("the guest stands still", func() { s.run(m.program, "pause", "box") })
			s.run(m.program, "rm", "box")
		}},
	)
	s.result.notef("The guest has written %d MiB since its boot, and 10 MiB since the first checkpoint.", s.usedMiB)
	s.result.ratio("standstill against a pause with whole files",
		key{"second checkpoint", "the guest stands still"}, key{"pause with whole files", "the guest stands still"}, atMost, 0.1)
}

func pauseSizeRow(s *scope) {
	m := s.newMachines()
	m.create(s, "box")
	m.randomFile(s, "box", "/workspace/data", s.readMiB)
	s.run(m.program, "stop", "box")
	s.run(m.program, "start", "box")
	m.firstCommand(s, "box")
	s.run(m.program, "pause", "box")
	pauseAfter := func(work func(*scope)) func(*scope) {
		return func(s *scope) {
			s.run(m.program, "resume", "box")
			work(s)
			before := s.storedBytes(m.env)
			s.time("pause", func() { s.run(m.program, "pause", "box") })
			s.record("upload", inBytes, s.storedBytes(m.env)-before)
		}
	}
	s.alternate(
		contender{"idle", always, pauseAfter(func(s *scope) { s.sleep(2 * time.Second) })},
		contender{"after reading", always, pauseAfter(func(s *scope) {
			expect("the bytes read", string(must(m.sh(s, "box", "cat data | wc -c"))), fmt.Sprintln(s.readMiB<<20))
		})},
	)
	s.result.notef("The guest reads a workspace file of %d MiB.", s.readMiB)
	s.result.limit("upload of an idle pause", key{"idle", "upload"}, atMost, 1<<20)
	s.result.limit("upload of a pause after reading", key{"after reading", "upload"}, atMost, 20<<20)
}

func sharingRow(s *scope) {
	m, usedMiB := s.newMachines(), s.usedMiB/2
	m.create(s, "source")
	m.randomFile(s, "source", "/dev/shm/data", usedMiB)
	sum := string(must(m.sh(s, "source", "cksum </dev/shm/data")))
	s.run(m.program, "checkpoint", "create", "source", "prepared")
	s.run(m.program, "rm", "source")
	s.alternate(contender{"snapd", slow, func(s *scope) {
		for i := range s.copies {
			name := fmt.Sprint("copy", i)
			s.time("create", func() { s.run(m.program, "create", name, "--from", "prepared") })
			// Memory that a guest has not read takes none on the host, shared or not.
			expect("the data", string(must(m.sh(s, name, "cksum </dev/shm/data"))), sum)
		}
		var guests, monitors float64
		for _, pid := range testenv.Monitors(m.stateDir) {
			guest := guestMemory(pid)
			guests, monitors = guests+guest, monitors+procBytes(fmt.Sprintf("/proc/%d/smaps_rollup", pid), "Pss")-guest
		}
		s.record("guests' memory", inBytes, guests)
		s.record("monitors' own memory", inBytes, monitors)
		s.record("one copy", inBytes, float64(usedMiB<<20))
		for i := range s.copies {
			s.run(m.program, "rm", fmt.Sprint("copy", i))
		}
	}})
	s.result.notef("%d sandboxes from one checkpoint, each of which has read all its data. Memory is the proportional set size.", s.copies)
	s.result.ratio("host memory against one copy", key{"snapd", "guests' memory"}, key{"snapd", "one copy"}, atMost, 3)
}

// guestMemory returns a monitor's share of the pages in its mapping of the guest's memory.
func guestMemory(pid int) (total float64) {
	inMapping := false
	for line := range strings.Lines(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/smaps", pid))))) {
		if fields := strings.Fields(line); !strings.HasSuffix(fields[0], ":") {
			inMapping = strings.Contains(fields[len(fields)-1], "memory")
		} else if inMapping && fields[0] == "Pss:" {
			total += must(strconv.ParseFloat(fields[1], 64)) * 1024
		}
	}
	return total
}
