package snapd_test

import (
	"encoding/binary"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

var built struct {
	sync.Mutex
	programs map[string]string
}

// guestcheck builds the program that makes system calls for us in a guest.
func guestcheck(t *testing.T) string { return guestProgram(t, "guestcheck") }

// guestProgram returns the bytes of a program in testdata.
func guestProgram(t *testing.T, name string) string {
	built.Lock()
	defer built.Unlock()
	if built.programs == nil {
		built.programs = map[string]string{}
	} else if built.programs[name] != "" {
		return built.programs[name]
	}
	path := filepath.Join(t.TempDir(), name)
	build := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-ldflags=-s", "-o", path, "./testdata/"+name)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	built.programs[name] = string(must(os.ReadFile(path)))
	return built.programs[name]
}

// onHost runs a script in a host mount of a workspace.
func (s *shell) onHost(workspace, script string, meanwhile func()) {
	s.t.Helper()
	dir := s.t.TempDir()
	s.wsfs("mount", workspace, dir)
	defer s.wsfs("unmount", dir)
	if out, err := exec.CommandContext(s.t.Context(), "sh", "-ec", `cd "$0"; `+script, dir).CombinedOutput(); err != nil {
		s.t.Fatalf("%v: %s", err, out)
	}
	meanwhile()
}

func TestTheWorkspaceInAGuest(t *testing.T) {
	t.Parallel()
	shared := newDaemon(t, testenv.MinIO(t))
	shared.run(tarOf(map[string]string{"guestcheck": guestcheck(t)}), "snapd", "hydrate", "--workspace", "work", "-")
	shared.create("box", "--workspace", "work")
	shared.sh("box", "cp guestcheck /bin/")
	run := shared.subtest

	for _, check := range []string{"locks", "mmap", "rename"} {
		run(check, func(_ *testing.T, d *daemon) { d.snapd("exec", "box", "--", "./guestcheck", check) })
	}

	run("a persist is one point in time", func(t *testing.T, d *daemon) {
		job := d.detach("box", "exec guestcheck mmap-race")
		d.await("box", "[ -s race ]")
		for range 3 {
			file := []byte(filesOf(d.snapd("persist", "box", "-", "--compression", "none"))["race"])
			equal(t, "size", len(file), 64*4096)
			first := binary.LittleEndian.Uint64(file)
			for last := first; len(file) > 0; file = file[4096:] {
				round := binary.LittleEndian.Uint64(file)
				if round > last || round+1 < first {
					t.Fatalf("a page of round %d follows pages of rounds %d to %d", round, first, last)
				}
				last = round
			}
		}
		must(0, d.api.Signal(t.Context(), "box", job, 9))
		d.fails(137, "wait", "box", job)
	})

	run("dirty mapped pages are flushed first", func(t *testing.T, d *daemon) {
		dirty := func(file string) {
			d.detach("box", "exec guestcheck mmap-hold "+file+" in-"+file)
			d.await("box", "[ -e /tmp/holding-"+file+" ]")
		}
		dirty("a")
		equal(t, "persisted", filesOf(d.snapd("persist", "box", "-", "--compression", "none"))["a"], "in-a")
		dirty("b")
		must(d.api.Snapshot(t.Context(), "work", "by-api", nil))
		equal(t, "in the API's snapshot", d.wsfs("cat", "work@by-api", "b"), "in-b")
		dirty("c")
		d.wsfs("snapshot", "work", "by-wsfs")
		equal(t, "in the snapshot of wsfs", d.wsfs("cat", "work@by-wsfs", "c"), "in-c")
	})

	run("a restore and a hydrate show at once", func(t *testing.T, d *daemon) {
		const look = "cat story; ls later 2>/dev/null || echo none"
		d.sh("box", "echo first > story")
		must(d.api.Snapshot(t.Context(), "work", "v1", nil))
		equal(t, "before", d.sh("box", "echo second, longer > story; touch later; "+look), "second, longer\nlater\n")
		must(d.api.Restore(t.Context(), "work", "v1"))
		equal(t, "restored", d.sh("box", look), "first\nnone\n")
		d.run(tarOf(map[string]string{"story": "third\n", "later": ""}), "snapd", "hydrate", "box", "-", "--merge")
		equal(t, "hydrated", d.sh("box", look), "third\nlater\n")
		d.wsfs("restore", "work@v1")
		equal(t, "restored by wsfs", d.sh("box", look), "first\nnone\n")
	})

	run("edits and a collection while paused", func(t *testing.T, d *daemon) {
		job := d.detach("box", `
			echo guest1 > log; echo deleted-on-the-host > doomed; seq 50000 > orphan; echo old > edited; cat edited > /dev/null
			exec 3>> log 4< doomed 5< orphan; rm orphan; touch /tmp/open
			until [ -e /tmp/back ]; do sleep 0.1; done
			echo guest2 >&3; echo 3 > /proc/sys/vm/drop_caches
			cat log - <&4; tail -n 1 <&5`)
		d.await("box", "[ -e /tmp/open ] && [ ! -e added ]")
		d.snapd("pause", "box")

		elsewhere := newShell(t, d.env)
		elsewhere.onHost("work", "echo host >> log; rm doomed; echo new > edited; echo here > added", func() {
			contains(t, d.fails(1, "resume", "box"), "stays paused", "held by")
		})
		equal(t, "removing the workspace", client.CodeOf(d.api.RemoveWorkspace(t.Context(), "work")), client.CodeBusy)
		for range 2 {
			must(d.api.GC(t.Context(), client.GCOptions{GraceSeconds: new(0.0)}))
		}

		// With an empty cache, all that it reads has survived in the store.
		d = elsewhere.serve()
		d.snapd("resume", "box")
		equal(t, "the edits", d.sh("box", "cat edited added; [ ! -e doomed ]; touch /tmp/back"), "new\nhere\n")
		equal(t, "the open files", d.snapd("attach", "box", job), "guest1\nhost\nguest2\ndeleted-on-the-host\n50000\n")

		d.snapd("pause", "box")
		d.snapd("stop", "box")
		d.snapd("rm", "box")
		must(0, d.api.RemoveWorkspace(t.Context(), "work"))
		equal(t, "workspaces left", d.liveWorkspaces(), 0)
	})
}

func TestSandboxesOnASnapshot(t *testing.T) {
	testenv.Long(t) // TestBucketsInAGuest runs on a snapshot, and package sandbox checks the rules
	t.Parallel()
	d := newDaemon(t, testenv.MinIO(t))
	archive := tarOf(map[string]string{"file": "base\n"})
	d.run(archive, "snapd", "hydrate", "--workspace", "base", "-")
	must(d.api.Snapshot(t.Context(), "base", "v1", nil))

	d.create("fork", "--workspace", "base@v1")
	equal(t, "in the fork", d.sh("fork", "echo changed >> file; cat file"), "base\nchanged\n")
	equal(t, "in the source", d.wsfs("cat", "base", "file"), "base\n")
	// What a job does to its own mounts does not keep a sandbox from resuming.
	d.sh("fork", "cd /; umount /workspace")
	d.snapd("pause", "fork")
	d.snapd("resume", "fork")
	d.snapd("rm", "fork")

	d.create("reader", "--workspace", "base@v1", "--read-only")
	d.snapd("pause", "reader")
	d.snapd("resume", "reader")
	// Root in the guest can lift its own kernel's flag, but not the host's.
	refusal := d.fails(1, "exec", "reader", "--", "sh", "-c", "mount -o remount,rw /workspace && echo x >> file")
	contains(t, refusal, "Read-only file system")
	equal(t, "in the snapshot", d.sh("reader", "cat file"), "base\n")
	contains(t, d.try(archive, "snapd", "hydrate", "reader", "-").stderr, "read-only")
	d.snapd("rm", "reader")
	equal(t, "workspaces left", d.liveWorkspaces(), 1)
}

func TestScheduledSnapshotsAndCollection(t *testing.T) {
	s := newShell(t, testenv.MinIO(t))
	s.plantTemplate() // a collection would take its packs before its heads are there
	d := s.serve("--snapshot-every", "200ms", "--snapshot-keep", "2", "--gc-every", "500ms", "--gc-grace", "0s")
	packs := func() map[string]bool {
		keys := map[string]bool{}
		for _, info := range must(d.env.Open(t).List(t.Context(), "ns/default/packs/")) {
			keys[info.Key] = true
		}
		return keys
	}
	planted := packs()
	d.run(tarOf(map[string]string{"file": strings.Repeat("garbage", 1000)}), "snapd", "hydrate", "--workspace", "gone", "-")
	garbage := packs()
	maps.DeleteFunc(garbage, func(key string, _ bool) bool { return planted[key] })
	must(0, d.api.RemoveWorkspace(t.Context(), "gone"))

	d.create("box", "--workspace", "work")
	must(d.api.Snapshot(t.Context(), "work", "scheduled-by-a-user", nil))
	// kept returns what the file holds in each scheduled snapshot.
	kept := func() (texts string) {
		for _, s := range must(d.api.Snapshots(t.Context(), "work")) {
			if s.Kind == "scheduled" {
				texts += d.try(nil, "wsfs", "cat", "work@"+s.Name, "file").stdout
			}
		}
		return texts
	}
	for _, text := range []string{"1", "2", "3"} {
		d.sh("box", "printf "+text+" > /tmp/new; dd if=/tmp/new of=file conv=notrunc")
		testenv.Eventually(t, "version "+text+" is in a snapshot", func() bool { return strings.HasSuffix(kept(), text) })
	}
	testenv.Eventually(t, "two are kept beside the user's", func() bool {
		all := must(d.api.Snapshots(t.Context(), "work"))
		return len(all) == 3 && all[0].Name == "scheduled-by-a-user" && !strings.Contains(kept(), "1")
	})
	testenv.Eventually(t, "the garbage is collected", func() bool {
		for key := range packs() {
			if garbage[key] {
				return false
			}
		}
		return len(garbage) > 0
	})
	testenv.Eventually(t, "the metrics count that", func() bool {
		for _, sample := range must(testenv.Scrape(t.Context(), d.url+"/v1/metrics")) {
			if sample.Metric["__name__"] == "wsfs_gc_freed_bytes_total" {
				return sample.Value > 0
			}
		}
		return false
	})
}
