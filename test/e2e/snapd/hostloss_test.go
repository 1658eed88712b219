package snapd_test

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// countToTheEnd keeps its number in memory alone, and writes it to the workspace and the root disk.
const countToTheEnd = `
exec 3>> count 4>> /root/count; i=0
until [ -e /tmp/stop ]; do i=$((i+1)); echo $i >&3; echo $i >&4; sleep 0.2; done
echo $i`

func TestWorkOutlivesItsHost(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	doomed, other := newDaemon(t, env, "--lease", "6s"), newDaemon(t, env, "--lease", "6s")
	doomed.create("plain")
	// As a package manager may, this syncs nothing.
	doomed.sh("plain", "mkdir -p /opt/tool/bin; cp /bin/busybox /opt/tool/bin/echo; seq 20000 > /opt/tool/data")
	installed := time.Now()
	doomed.create("task", "--workspace", "work", "--checkpoint-every", "5s", "--recover")
	job := doomed.detach("task", countToTheEnd)
	doomed.countsOn("task")
	before := must(doomed.api.Sandbox(t.Context(), "task")).LastCheckpoint
	// The first new checkpoint may have begun before the job did.
	for range 2 {
		testenv.Eventually(t, "a new checkpoint", func() bool {
			earlier := before
			before = must(doomed.api.Sandbox(t.Context(), "task")).LastCheckpoint
			return before != earlier
		})
	}
	time.Sleep(time.Until(installed.Add(15 * time.Second)))
	doomed.crashHost()
	must(0, os.RemoveAll(doomed.stateDir))

	testenv.Eventually(t, "the task runs on the other host", func() bool {
		s := must(other.api.Sandbox(t.Context(), "task"))
		return s.State == client.Running && len(other.monitors()) > 0 && strings.Contains(fmt.Sprint(s.Notices), "before-recovery")
	})
	other.countsOn("task")
	other.sh("task", "touch /tmp/stop")
	last := strings.TrimSpace(other.snapd("attach", "task", job))
	other.sh("task", "seq "+last+" > /tmp/all; cmp /tmp/all count; cmp /tmp/all /root/count")
	contains(t, other.snapd("status", "task"), "its host was lost", "task-before-recovery-")

	other.reaches("plain", client.Lost)
	other.snapd("start", "plain")
	equal(t, "the package", other.sh("plain", "seq 20000 | cmp - /opt/tool/data; /opt/tool/bin/echo works"), "works\n")
}

func TestAReleasedDaemonSharesTheStore(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	env, released := testenv.S3(t), testenv.ReleasedSnapd(t)
	s := newShell(t, env)
	serve := s.command("snapd", "serve", "--json", "--listen", "127.0.0.1:0", "--gc-every", "1s", "--gc-grace", "0s")
	serve.Path, serve.Args[0] = released, released
	old := s.start(serve)
	old.snapd("create", "old", "--memory", "256", "--workspace", "old")
	old.sh("old", "echo memory > /dev/shm/note")

	d := newDaemon(t, env)
	d.snapd("create", "new", "--memory", "256")
	d.sh("new", "echo memory > /dev/shm/note; echo disk > /root/note; echo workspace > note")
	d.snapd("checkpoint", "create", "new", "saved")
	d.snapd("rollback", "new", "saved")
	d.snapd("pause", "new")

	contains(t, old.fails(1, "resume", "new"), "format 2", "upgrade")
	failures := strings.Count(old.log.String(), "a scheduled collection failed")
	testenv.Eventually(t, "the old daemon tries to collect", func() bool {
		return strings.Count(old.log.String(), "a scheduled collection failed") > failures
	})
	contains(t, old.log.String(), "upgrade this one")
	old.snapd("pause", "old")
	old.snapd("resume", "old")
	equal(t, "the old sandbox's memory", old.sh("old", "cat /dev/shm/note"), "memory\n")
	equal(t, "the old daemon's exit status", old.signal(syscall.SIGTERM), 0)

	d = newDaemon(t, env)
	d.wsfs("fsck", "--data")
	d.snapd("resume", "new")
	equal(t, "the new sandbox", d.sh("new", "echo 3 > /proc/sys/vm/drop_caches; cat /dev/shm/note /root/note note"), "memory\ndisk\nworkspace\n")
	d.snapd("resume", "old")
	equal(t, "the old sandbox, on the new daemon", d.sh("old", "cat /dev/shm/note"), "memory\n")
}
