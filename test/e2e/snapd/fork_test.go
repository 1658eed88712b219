package snapd_test

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

func TestForkCopiesMemoryAndWorkspace(t *testing.T) {
	testenv.Long(t) // TestConformance forks a real VM, and package sandbox checks the rules
	t.Parallel()
	d := newDaemon(t, testenv.MinIO(t))
	d.create("box", "--workspace", "work")
	d.sh("box", "echo in-memory > /dev/shm/note; echo first > edited")
	d.wsfs("snapshot", "work", "mine")
	job := d.detach("box", counter)
	d.countsOn("box")

	equal(t, "output", d.snapd("fork", "box", "live"), "live is running\n")
	equal(t, "in the copy", d.sh("live", "hostname; hostname -i; cat /etc/hostname /dev/shm/note; echo > only-in-the-copy"),
		"live\n127.0.0.1\nlive\nin-memory\n")
	d.sh("box", "[ ! -e only-in-the-copy ]")
	d.finishCounter("live", job)
	d.snapd("rm", "live")
	d.countsOn("box")
	equal(t, "the source's snapshots", len(must(d.api.Snapshots(t.Context(), "work"))), 1)

	d.snapd("pause", "box")
	d.run(tarOf(map[string]string{"edited": "while paused"}), "wsfs", "hydrate", "--merge", "work", "-")
	contains(t, d.fails(1, "fork", "box", "box"), "exists")
	contains(t, d.fails(1, "fork", "nothing", "new"), "no sandbox nothing")
	contains(t, d.fails(1, "fork", "box", "new", "--workspace", "work"), "workspace work already exists")
	equal(t, "output", d.snapd("fork", "box", "child"), "child is paused\n")
	d.snapd("fork", "child", "grandchild", "--workspace", "branch")
	contains(t, d.try(nil, "wsfs", "rm", "branch").stderr, "paused sandbox")

	// The copy needs nothing of its ancestors.
	d.snapd("rm", "box")
	d.snapd("rm", "child")
	d.wsfs("rm", "work")
	d.wsfs("gc", "--grace", "0s")
	d.wsfs("gc", "--grace", "0s")
	d = newDaemon(t, d.env)
	d.snapd("resume", "grandchild")
	equal(t, "the edit", d.sh("grandchild", "cat edited"), "while paused")
	d.finishCounter("grandchild", job)
	equal(t, "the copy's snapshots, of which one is what it began with", len(must(d.api.Snapshots(t.Context(), "branch"))), 1)
	d.snapd("stop", "grandchild")
	contains(t, d.fails(1, "fork", "grandchild", "new"), "is stopped")
	equal(t, "sandboxes", len(must(d.api.Sandboxes(t.Context()))), 1)
}

func TestATemplateHoldsNothingOfASandbox(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t))
	// The first sandbox was the one that left the seed.
	d.create("second")
	d.create("third")

	// /dev/null dates from the boot.
	booted := func(name string) string { return d.sh(name, "stat -c %z /dev/null") }
	equal(t, "the second's boot", booted("second"), booted("third"))
	if testenv.IsLong() { // package sandbox checks this on fake VMs
		d.create("cold", "--cold")
		equal(t, "the cold one booted by itself", booted("cold") != booted("second"), true)
	}
	equal(t, "what the second has", d.sh("second", `hostname; echo "$TOKEN"; ls -A /root; ls -A`), "second\n\n")
	random := func(name string) string { return d.sh(name, "head -c 16 /dev/urandom | md5sum") }
	equal(t, "random numbers differ", random("second") != random("third"), true)

	store := d.openStore()
	var templates []string
	for _, name := range must(store.HeadNames(t.Context())) {
		if strings.HasPrefix(name, volume.InternalName("template", "")) {
			templates = append(templates, name)
		}
	}
	equal(t, "templates", len(templates), 1)
	memory := d.storedFile(templates[0], "memory")
	contains(t, memory, "Linux version")
	equal(t, "the template has the secret", strings.Contains(memory, seedSecret), false)
}

func TestKillDoesNotWaitForTheGuest(t *testing.T) {
	testenv.Long(t)
	d := newDaemon(t, testenv.Dir(t), "--guest-timeout", "1h")
	for _, stuck := range []bool{false, true} {
		d.create("box", "--workspace", "work")
		d.sh("box", "echo unsynced >> file")
		must(0, syscall.Kill(d.monitors()[0], syscall.SIGSTOP))
		paused := d.command("snapd", "pause", "box")
		if stuck {
			must(0, paused.Start())
			time.Sleep(time.Second) // nothing shows that the pause has begun
		}
		equal(t, "output", d.snapd("kill", "box"), "box is stopped\n")
		_ = paused.Wait()
		d.nothingRemains()
		equal(t, "state", d.state("box"), client.Stopped)
		d.snapd("rm", "box")
	}
	equal(t, "in the store", newShell(t, d.env).wsfs("cat", "work", "file"), "unsynced\nunsynced\n")
}
