package snapd_test

import (
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv"
)

func (d *daemon) reaches(name string, state client.State) {
	d.t.Helper()
	testenv.Eventually(d.t, name+" is "+string(state), func() bool {
		s, err := d.api.Sandbox(d.t.Context(), name)
		return s.State == state && (err == nil || client.CodeOf(err) == client.CodeNotFound)
	})
}

func TestAnIdleSandboxPausesAndWakes(t *testing.T) {
	testenv.Long(t)
	d := newDaemon(t, testenv.Dir(t))
	d.create("box", "--workspace", "work", "--idle-pause", "1s")
	service := d.snapd("exec", "box", "--service", "--json", "--", "sleep", "1000")

	job := d.detach("box", "sleep 4; echo done > file")
	since := must(d.api.Sandbox(t.Context(), "box")).Changed
	testenv.Eventually(t, "the job is done", func() bool {
		s := must(d.api.Sandbox(t.Context(), "box"))
		done := d.try(nil, "wsfs", "ls", "work", "file").status == 0
		if !done && (s.State != client.Running || !s.Changed.Equal(since)) {
			t.Fatal("it was paused while a job ran")
		}
		time.Sleep(300 * time.Millisecond)
		return done
	})
	d.reaches("box", client.Paused)
	d.signal(syscall.SIGTERM)
	d.nothingRemains()

	d = newDaemon(t, d.env)
	var calls sync.WaitGroup
	for range 3 {
		calls.Go(func() {
			if o := d.try(nil, "snapd", "wait", "box", job); o.status != 0 {
				t.Error("a call did not wake it: ", o.stderr)
			}
		})
	}
	calls.Wait()
	jobs := must(d.api.Jobs(t.Context(), "box"))
	equal(t, "the service lives", jobs[0].ID == decode[client.Job](service).ID && jobs[0].Service && !jobs[0].Done, true)
	// Calls that arrive at any moment of an idle pause are served.
	for _, wait := range []time.Duration{1900, 2200, 2500} {
		time.Sleep(wait * time.Millisecond)
		equal(t, "output", d.sh("box", "cat file"), "done\n")
	}
	d.reaches("box", client.Paused)
}

func TestASandboxIsRemovedWhenItsTimeRunsOut(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t))
	for _, bad := range []string{"--ttl=1ms", "--idle-pause=1ms", "--expire-paused=1000000h"} {
		contains(t, d.fails(2, "create", "bad", bad), "between a second and ten years")
	}
	d.create("box", "--ttl", "2s")
	d.reaches("box", "")
	contains(t, d.fails(1, "exec", "box", "--", "true"), "was removed at", "time to live")
}

func TestTimeToLiveAndExpiry(t *testing.T) {
	testenv.Long(t) // package sandbox checks this on fake VMs
	const ttl = 8 * time.Second
	d := newDaemon(t, testenv.Dir(t), "--lease", "4s")
	d.create("expiring", "--expire-paused", ttl.String(), "--workspace", "kept")
	d.create("box", "--workspace", "work", "--ttl", ttl.String())
	d.snapd("pause", "box")
	ran := must(d.api.Sandbox(t.Context(), "box")).RanSeconds
	equal(t, "running time is counted", ran > 0, true)
	d.signal(syscall.SIGTERM)

	d = newDaemon(t, d.env, "--lease", "4s")
	paused := must(d.api.Sandbox(t.Context(), "expiring")).Changed
	d.reaches("expiring", "")
	equal(t, "it expired no earlier than it should", time.Since(paused) >= ttl, true)
	contains(t, d.fails(1, "resume", "expiring"), "was removed at", "--expire-paused of 8s")
	d.wsfs("rm", "kept")

	// By now the other has existed for longer than its time to live.
	equal(t, "running time after the pause", must(d.api.Sandbox(t.Context(), "box")).RanSeconds, ran)
	resumed := time.Now()
	d.snapd("resume", "box")
	const job = "trap 'echo last-words > file; exit' TERM; while :; do sleep 0.1 & wait || :; done"
	contains(t, d.fails(1, "exec", "box", "--", "sh", "-c", job), "time to live (TTL) of 8s ran out")
	d.reaches("box", "")
	contains(t, d.fails(1, "exec", "box", "--", "true"), "was removed at", "time to live")
	equal(t, "it lived no less than it should", time.Since(resumed).Seconds()+ran >= ttl.Seconds(), true)
	equal(t, "in the workspace", newShell(t, d.env).wsfs("cat", "work", "file"), "last-words\n")
	d.nothingRemains()
}
