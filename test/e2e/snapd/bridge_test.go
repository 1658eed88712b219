package snapd_test

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"wsfs/client"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/trees"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// mirrorsRandomWork checks that the store comes to have what the guest's disk has, with no command
// that would persist it: after work of all kinds with an overflow of events, and after writes that
// raise no event.
func (d *daemon) mirrorsRandomWork(sandbox, workspace string, seed int) {
	t, store := d.t, d.openStore()
	testenv.RequireRoot(t) // to extract files with their owners
	d.snapd("cp", testenv.Binary(t, "../internal/testenv/churn/guest"), sandbox+":/dev/shm/churn")
	job := d.detach(sandbox, fmt.Sprint("/dev/shm/churn ", seed, " || touch /tmp/worked /tmp/mapped"))
	for _, result := range []string{"/tmp/worked", "/tmp/mapped"} {
		d.await(sandbox, "[ -e "+result+" ]")
		var want trees.Tree
		if err := gob.NewDecoder(strings.NewReader(d.sh(sandbox, "cat "+result))).Decode(&want); err != nil {
			t.Fatal(err, d.try(nil, "snapd", "attach", sandbox, job))
		}
		var seen volume.Root
		testenv.Eventually(t, "the mirror has "+result, func() bool {
			root := must(store.LiveHead(t.Context(), workspace)).Root
			if root == seen {
				return false
			}
			var archive bytes.Buffer
			dir := trees.TempDir(t)
			must(ops.Persist(t.Context(), vfs.At(store, root), &archive, ops.PersistOptions{WriteOptions: tarutil.WriteOptions{AllLinks: true}}))
			must(tarutil.ExtractDir(t.Context(), &archive, dir, tarutil.ExtractOptions{}))
			differences := trees.Diff(want, trees.Scan(t, dir), 0)
			t.Logf("seed %d, %s: %d differences: %.300q", seed, result, len(differences), differences[:min(3, len(differences))])
			seen = root
			return len(differences) == 0
		})
		d.sh(sandbox, "rm "+result)
	}
	d.snapd("attach", sandbox, job)
}

func TestTheMirrorFollowsRandomWork(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	d := newDaemon(t, testenv.S3(t))
	d.create("box", "--workspace", "work", "--workspace-mode", "bridge", "--cpus", "2")
	d.wsfs("snapshot", "work", "0")
	d.mirrorsRandomWork("box", "work", 2)
	for i, between := range [][]string{{"pause", "resume"}, {"stop", "start"}, {"kill", "start"}} {
		d.wsfs("snapshot", "work", fmt.Sprint(i+1))
		d.snapd(between[0], "box")
		d.wsfs("restore", fmt.Sprint("work@", i))
		d.snapd(between[1], "box")
		d.mirrorsRandomWork("box", "work", i+3)
	}
	d.wsfs("fsck", "--data")
}

func TestABusyGuestIsMirroredAtOnePointInTime(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t))
	d.create("box", "--workspace", "work", "--workspace-mode", "bridge")
	d.detach("box", `n=0; while :; do n=$((n + 1)); echo $n >> first; echo $n > $((n % 500)); echo $n >> second; done`)
	store, points := d.openStore(), map[uint64]bool{}
	testenv.Eventually(t, "the mirror has had two turns", func() bool {
		tree := vfs.At(store, must(store.LiveHead(t.Context(), "work")).Root)
		first, _ := tree.Resolve(t.Context(), "first") // both may be missing at first
		second, _ := tree.Resolve(t.Context(), "second")
		if first.Size < second.Size || first.Size > second.Size+10 {
			t.Fatalf("the files have %d and %d bytes", first.Size, second.Size)
		}
		points[first.Size] = true
		delete(points, 0)
		return len(points) == 2
	})
}

func TestALostHostCostsABridgeOnlySeconds(t *testing.T) {
	testenv.Long(t) // package sandbox checks this on fake VMs
	for _, files := range []string{"--whole-files=false", "--whole-files"} {
		t.Run(files, func(t *testing.T) {
			t.Parallel()
			env := testenv.Dir(t)
			a, b := newDaemon(t, env, files, "--host-name", "a", "--lease", "8s"), newDaemon(t, env, files, "--host-name", "b")
			a.create("box", "--workspace", "work", "--workspace-mode", "bridge", "--disk", "64M")
			a.sh("box", "echo paused > file")
			a.snapd("pause", "box")
			a.snapd("resume", "box")
			a.sh("box", "echo resumed >> file")
			testenv.Eventually(t, "it is mirrored", func() bool { return a.storedFile("work", "file") == "paused\nresumed\n" })
			a.crashHost()
			testenv.Eventually(t, "it starts elsewhere", func() bool { return b.try(nil, "snapd", "start", "box").status == 0 })
			equal(t, "the guest", b.sh("box", "cat file"), "paused\nresumed\n")
		})
	}
}

func TestABridgeThatTheReleasePausedGoesOn(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	env, released := testenv.Dir(t), testenv.ReleasedSnapd(t)
	old := func(s *shell, args ...string) *exec.Cmd {
		cmd := s.command("snapd", args...)
		cmd.Path, cmd.Args[0] = released, released
		return cmd
	}
	s := newShell(t, env)
	d := s.start(old(s, "serve", "--json", "--listen", "127.0.0.1:0", "--driver", "qemu", "--accel", "tcg"))
	must(0, old(d.shell, "create", "box", "--memory", "256", "--workspace", "work", "--workspace-mode", "bridge").Run())
	must(0, old(d.shell, "exec", "box", "--", "sh", "-c", "echo released > file").Run())
	equal(t, "the old daemon's exit status", d.signal(syscall.SIGTERM), 0)

	d = newShell(t, env).serve("--driver", "qemu", "--accel", "tcg")
	d.run(tarOf(map[string]string{"merged": "merged\n"}), "wsfs", "hydrate", "work", "-", "--merge")
	d.snapd("resume", "box")
	equal(t, "the guest", d.sh("box", "cat file merged; echo resumed >> file"), "released\nmerged\n")
	equal(t, "the workspace", d.wsfs("cat", "work", "file"), "released\nresumed\n")
	d.snapd("stop", "box")
	d.run(tarOf(map[string]string{"merged": "again\n"}), "wsfs", "hydrate", "work", "-", "--merge")
	d.snapd("start", "box")
	equal(t, "after a boot", d.sh("box", "cat merged; echo booted >> file"), "again\n")
	testenv.Eventually(t, "the new agent mirrors", func() bool { return d.storedFile("work", "file") == "released\nresumed\nbooted\n" })
	equal(t, "a workspace was kept aside", strings.Contains(d.wsfs("list"), "unpersisted"), false)
}

func TestABridgedWorkspace(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	shared := newDaemon(t, env, "--workspace-quota", "4M")
	putObject(t, env, "inner/object", "inner\n")
	shared.run(tarOf(map[string]string{"dir/seed": "seed\n", "a/hidden": "beneath a mount"}), "snapd", "hydrate", "--workspace", "work", "-")
	shared.create("box", "--workspace", "work", "--workspace-mode", "bridge", "--disk", testenv.Scale("10G", "64M"),
		"--mount", env.URL("inner")+":/workspace/a/b", "--mount", env.URL("outer")+":/workspace/a")
	run := shared.step
	merge := func(d *daemon, name, content string) outcome {
		return d.try(tarOf(map[string]string{name: content}), "wsfs", "hydrate", "work", "-", "--merge")
	}

	run("a persist has the disk, and no mount", func(t *testing.T, d *daemon) {
		equal(t, "the guest", d.sh("box", `grep ' /workspace ' /proc/mounts | cut -d' ' -f3; cat dir/seed a/b/object
			echo out > a/out; dd if=/dev/urandom of=big bs=100k count=15; ln big link; mknod device c 1 3
			mkdir own; mount -t tmpfs own own; echo mine > own/file`), "ext4\nseed\ninner\n")
		archive := d.snapd("persist", "box", "-", "--compression", "none")
		files := filesOf(archive)
		equal(t, "files", len(files), 3)
		equal(t, "what a mount hides", files["a/hidden"], "beneath a mount")
		equal(t, "the large file", files["big"], d.sh("box", "cat link"))
		equal(t, "the object", object(t, env, "outer/out"), "out\n")

		d.wsfs("snapshot", "work", "v1")
		d.sh("box", "chmod 755 dir/seed") // as it is
		d.wsfs("snapshot", "work", "v2")
		store := d.openStore()
		all := must(store.Snapshots(t.Context(), must(store.LiveHead(t.Context(), "work")).Snapshots))
		equal(t, "snapshots, of which one is what it began with", len(all), 3)
		equal(t, "the root after no change", all[2].Root, all[1].Root)
	})

	run("changes from outside lose no write", func(t *testing.T, d *daemon) {
		d.sh("box", "echo first > unpersisted")
		equal(t, "a merge", merge(d, "merged", "merged\n").status, 0)
		putObject(t, env, "source/imported", "imported\n")
		d.wsfs("import", "work", env.URL("source"))
		equal(t, "after them", d.sh("box", "cat unpersisted merged imported; echo second > unpersisted"), "first\nmerged\nimported\n")
		kept := regexp.MustCompile(`before-restore-[\w-]+`).FindString(d.wsfs("restore", "work@v1"))
		equal(t, "in what the restore kept", d.wsfs("cat", "work@"+kept, "unpersisted"), "second\n")
		equal(t, "after the restore", d.sh("box", "echo *; cat own/file a/b/object; stat -c %h big"), "a big device dir link own\nmine\ninner\n2\n")

		refused := d.try(tarOf(map[string]string{"own": "a file"}), "snapd", "hydrate", "box", "-")
		contains(t, refused.stderr, "the workspace is as it was", `"own" while something is mounted`)
		equal(t, "the workspace", d.wsfs("cat", "work", "dir/seed"), "seed\n")
		equal(t, "the guest", d.sh("box", "cat dir/seed own/file a/b/object"), "seed\nmine\ninner\n")
	})

	run("what the workspace refuses stays on the disk", func(t *testing.T, d *daemon) {
		d.sh("box", `n=$(printf %0200d 0); p=$n/$n/$n/$n/$n/$n/$n/$n/$n/$n/$n; mkdir -p deep/$p x/$p; mv x deep/$p`)
		contains(t, d.fails(1, "pause", "box"), "runs on", "unsafe_or_invalid_tar")
		d.sh("box", `mv deep/*/*/*/*/*/*/*/*/*/*/*/x .; rm -r deep x; cat big big big > huge`)
		contains(t, d.fails(1, "persist", "box", "-"), "--workspace-quota")
		equal(t, "the mounts", d.sh("box", "rm huge; cat a/out a/b/object"), "out\ninner\n")
	})

	run("a resume and a fork keep open files", func(t *testing.T, d *daemon) {
		job := d.detach("box", `cd dir; exec 3>>log; echo one >&3; touch /tmp/ready
			until [ -e /tmp/go ]; do sleep 0.1; done; echo two >&3; cat log new`)
		d.await("box", "[ -e /tmp/ready ]")
		d.snapd("pause", "box")
		equal(t, "persisted by the pause", d.wsfs("cat", "work", "dir/log"), "one\n")
		equal(t, "a merge", merge(d, "dir/new", "new\n").status, 0)
		d.snapd("resume", "box")
		d.sh("box", "touch /tmp/go")
		equal(t, "the job", d.snapd("attach", "box", job), "one\ntwo\nnew\n")

		d.snapd("fork", "box", "copy", "--workspace", "copied", "--share-mounts")
		d.sh("copy", "echo three >> dir/log")
		d.snapd("rm", "copy")
		equal(t, "persisted by rm", d.wsfs("cat", "copied", "dir/log"), "one\ntwo\nthree\n")
		equal(t, "persisted by the fork", d.wsfs("cat", "work", "dir/log"), "one\ntwo\n")
	})

	run("a resume that does not fit can be tried again", func(t *testing.T, d *daemon) {
		testenv.Long(t) // package sandbox checks this on fake VMs
		d.sh("box", "echo full > dir/new; fallocate -l 64M /filler || :")
		d.snapd("pause", "box")
		d.wsfs("snapshot", "work", "small")
		for _, size := range []int{2 << 20, 64 << 20} { // more than is free, then more than the disk
			equal(t, "a merge", merge(d, "huge", strings.Repeat("x", size)).status, 0)
			contains(t, d.fails(1, "resume", "box"), "stays paused", "--disk")
		}
		d.wsfs("restore", "work@small")
		d.snapd("resume", "box")
		equal(t, "the guest", d.sh("box", "rm /filler; cat dir/new own/file"), "full\nmine\n")
	})

	unpersisted := func(d *daemon) []string {
		return regexp.MustCompile(`box-unpersisted-[\w-]+`).FindAllString(d.wsfs("list"), -1)
	}
	run("a start keeps what a kill left on the disk", func(t *testing.T, d *daemon) {
		d.sh("box", "echo survives > late; chown 7:8 .; sync")
		d.snapd("kill", "box")
		contains(t, d.fails(1, "rm", "box"), "`snapd start box` persists", "--force")
		d.snapd("start", "box")
		equal(t, "the root is its user's again", d.sh("box", "echo disk > both; sync; stat -c %u:%g . late"), "0:0\n7:8\n")
		d.snapd("kill", "box")
		equal(t, "persisted by the start", d.wsfs("cat", "work", "late"), "survives\n")
		equal(t, "kept aside", len(unpersisted(d)), 0)

		equal(t, "a merge", merge(d, "both", "workspace\n").status, 0)
		contains(t, d.snapd("start", "box"), "kept as the workspace box-unpersisted-")
		equal(t, "after both changed", d.sh("box", "cat both"), "workspace\n")
		equal(t, "kept aside", len(unpersisted(d)), 1)
		equal(t, "the disk's version", d.wsfs("cat", unpersisted(d)[0], "both"), "disk\n")
	})

	// The lease of this daemon runs out during the next subtests.
	run("another daemon persists, and dies", func(t *testing.T, d *daemon) {
		testenv.Long(t) // it prepares for the last subtest
		d.snapd("pause", "box")
		first := newDaemon(t, env, "--lease", "8s", "--snapshot-every", "1s")
		first.snapd("resume", "box")
		first.sh("box", "echo newer > both")
		testenv.Eventually(t, "a scheduled snapshot has persisted it", func() bool { return d.wsfs("cat", "work", "both") == "newer\n" })
		first.crashHost()
	})

	run("a failed persist leaves the writes on the disk", func(t *testing.T, d *daemon) {
		testenv.Long(t) // package sandbox checks this on fake VMs
		d.create("full", "--workspace", "small", "--workspace-mode", "bridge", "--disk", "64M")
		d.sh("full", "dd if=/dev/urandom of=huge bs=1M count=5; echo late > late")
		contains(t, d.fails(1, "stop", "full"), "is stopped", "only on its disk", "--workspace-quota")
		contains(t, d.fails(1, "rm", "full"), "`snapd start full` persists", "--force")
		d.snapd("start", "full")
		equal(t, "the guest", d.sh("full", "cat late"), "late\n")
		contains(t, d.fails(1, "rm", "full"), "is stopped", "only on its disk", "--workspace-quota")
		equal(t, "after rm", d.state("full"), client.Stopped)
		d.snapd("rm", "--force", "full")
		equal(t, "after rm --force", d.state("full"), "")
		equal(t, "finding it in the workspace", d.try(nil, "wsfs", "cat", "small", "late").status, 1)
	})

	run("read-only", func(t *testing.T, d *daemon) {
		testenv.Long(t) // package sandbox checks this on fake VMs
		d.create("reader", "--workspace", "work@v1", "--read-only", "--workspace-mode", "bridge", "--disk", "64M",
			"--mount", env.URL("inner")+":/workspace/new/point")
		contains(t, d.fails(1, "exec", "reader", "--", "touch", "dir/seed"), "Read-only")
		d.sh("reader", "mount -o remount,bind,rw /workspace; echo changed > dir/seed")
		d.snapd("pause", "reader")
		equal(t, "its workspace", filesOf(d.snapd("persist", "reader", "-", "--compression", "none"))["dir/seed"], "seed\n")
		equal(t, "its state", d.state("reader"), client.Paused)

		d.snapd("resume", "reader")
		d.sh("reader", "cd /; "+fillBlocks)
		d.snapd("stop", "reader")
		contains(t, d.snapd("start", "reader"), "too full to copy /workspace again")
		d.sh("reader", "rm /big")
	})

	run("an older disk does not win", func(t *testing.T, d *daemon) {
		testenv.Long(t) // package sandbox checks this on fake VMs
		testenv.Eventually(t, "it starts elsewhere", func() bool { return d.try(nil, "snapd", "start", "box").status == 0 })
		equal(t, "the guest", d.sh("box", "cat both; echo last > both"), "newer\n")
		equal(t, "kept aside", len(unpersisted(d)), 1)
		d.snapd("stop", "box")
		equal(t, "persisted by the stop", d.wsfs("cat", "work", "both"), "last\n")
	})
}
