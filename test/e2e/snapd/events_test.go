package snapd_test

import (
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/testenv"
)

// followStreams runs `snapd watch` and `snapd events` on a sandbox that has the workspace "work". It
// returns the check that they have seen a later snapshot "first", pause and resume.
func followStreams(t *testing.T, d *daemon, sandbox string) (check func()) {
	start := func(args ...string) (out *logBuffer, stop func()) {
		out = new(logBuffer)
		cmd := d.command("snapd", args...)
		cmd.Stdout, cmd.Stderr = out, out
		must(0, cmd.Start())
		return out, func() {
			must(0, cmd.Process.Signal(syscall.SIGINT))
			_ = cmd.Wait() // it reports the interrupt
		}
	}
	shows := func(out *logBuffer, text string) {
		t.Helper()
		testenv.Eventually(t, "a stream shows "+text, func() bool { return strings.Contains(out.String(), text) })
	}
	changes, stopWatch := start("watch", sandbox, "/workspace/seen")
	events, stopEvents := start("events", sandbox, "--follow")
	shows(changes, "watching")
	d.sh(sandbox, `mkdir seen; touch unseen seen/a "seen/$(printf 'odd\033')"`)
	shows(changes, `create "seen/odd\x1b"`)
	d.sh(sandbox, "mv seen/a seen/b; chmod 600 seen/b")
	shows(changes, "mode   seen/b")

	return func() {
		d.sh(sandbox, "rm seen/b")
		shows(changes, "remove seen/b")
		shows(events, "state resuming")
		stopWatch()
		stopEvents()
		contains(t, changes.String(), "create seen/\n", "rename seen/a -> seen/b\n")
		equal(t, "it shows other paths", strings.Contains(changes.String(), "unseen"), false)
		contains(t, events.String(), "state running on", "job-start", "with status 0", "box snapshot first", "state paused on")
		contains(t, d.snapd("events", "--json"), `"type":"state"`, `"type":"position"`)
	}
}
