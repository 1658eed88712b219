package snapd_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// createSilent creates a sandbox whose VMM does not run.
func (d *daemon) createSilent(name string, flags ...string) {
	d.t.Helper()
	others := map[int]bool{}
	for _, pid := range d.monitors() {
		others[pid] = true
	}
	d.create(name, flags...)
	for _, pid := range d.monitors() {
		if !others[pid] {
			must(0, syscall.Kill(pid, syscall.SIGSTOP))
		}
	}
}

func TestSilentGuestsHoldUpNothing(t *testing.T) {
	testenv.Long(t)
	const timeout = 5 * time.Second
	env := testenv.Dir(t)
	d, observer := newDaemon(t, env, "--guest-timeout", timeout.String()), newDaemon(t, env)
	d.create("well")
	d.createSilent("to-pause")
	d.createSilent("to-remove", "--workspace", "work")

	paused, removed := make(chan error, 1), make(chan error, 1)
	go func() {
		_, err := d.api.Pause(t.Context(), "to-pause")
		paused <- err
	}()
	go func() { removed <- d.api.Remove(t.Context(), "to-remove") }()
	time.Sleep(timeout / 3) // nothing shows that the two have begun

	must(0, d.process.Process.Signal(syscall.SIGTERM))
	testenv.Eventually(t, "the sound sandbox is paused", func() bool { return observer.state("well") == client.Paused })
	equal(t, "stuck changes that ended first", len(paused)+len(removed), 0)
	testenv.Eventually(t, "the stuck changes end", func() bool { return len(paused)+len(removed) == 2 })
	contains(t, fmt.Sprint(<-paused), "is lost", "did not answer")
	contains(t, fmt.Sprint(<-removed), "is removed, but", "may be lost", "end_jobs", "flush")
	must(0, d.process.Wait())
	equal(t, "state after the pause", observer.state("to-pause"), client.Lost)
	equal(t, "state after the removal", observer.state("to-remove"), "")
}

func TestMappedPagesArriveOrAreReported(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t), "--workspace-quota", "24M")
	d.run(tarOf(map[string]string{"guestcheck": guestcheck(t)}), "snapd", "hydrate", "--workspace", "work", "-")
	d.create("box", "--workspace", "work")
	dirty := func(file string, size, step int) {
		d.detach("box", fmt.Sprint("exec ./guestcheck mmap-pages ", file, " ", size, " ", step))
		d.await("box", "[ -e /tmp/holding-"+file+" ]")
	}

	// No two of these pages are neighbours, so each takes a request of its own.
	const pages, step = 1024, 8192
	dirty("scattered", pages*step, step)
	d.wsfs("snapshot", "work", "v1")
	equal(t, "pages in the snapshot", strings.Count(d.wsfs("cat", "work@v1", "scattered"), "x"), pages)

	d.fails(1, "exec", "box", "--", "dd", "if=/dev/urandom", "of=big", "bs=1M", "count=24")
	dirty("refused", 4<<20, 4096)
	contains(t, d.fails(1, "stop", "box"), "is stopped, but", "through mmap were not stored")
	equal(t, "state", d.state("box"), client.Stopped)
	contains(t, d.snapd("status", "box"), "through mmap were not stored")
	d.nothingRemains()
}

func TestHydrateKeepsWhatItReplacesInAPrivateWorkspace(t *testing.T) {
	testenv.Long(t) // package sandbox checks this on fake VMs
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t))
	name := strings.Repeat("long", 25)
	d.create(name)
	hydrate := func(text string) client.Hydrated {
		return decode[client.Hydrated](d.run(tarOf(map[string]string{"file": text}), "snapd", "hydrate", "--json", name, "-"))
	}
	equal(t, "kept of an empty workspace", hydrate("first").Kept, "")
	d.sh(name, "printf work > file")
	result := hydrate("wrong")
	equal(t, "kept as a workspace", result.KeptIsWorkspace, true)
	equal(t, "in the sandbox", d.sh(name, "cat file"), "wrong")
	d.snapd("rm", name)
	equal(t, "what was replaced", d.wsfs("cat", result.Kept, "file"), "work")
	equal(t, "workspaces left", d.liveWorkspaces(), 1)
}
