package snapd_test

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"wsfs/client"
	"wsfs/internal/storage/pack"
	"wsfs/internal/testenv"
)

// liveALife takes one sandbox from its creation to its removal.
func liveALife(d *daemon, number int) {
	name := fmt.Sprint("life-", number)
	other, flags := name+"-other", []string{"--memory", "256", "--expire-paused", "1d"}
	periodic := number%10 == 3
	switch {
	case periodic:
		flags = append(flags, "--checkpoint-every", "1s")
	case number == 7:
		dir := d.t.TempDir()
		must(0, os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte("FROM busybox:host\nRUN head -c 1m /dev/urandom > /built"), 0o644))
		d.snapd("build", other, dir, "--memory", "256")
		flags = append(flags, "--from", other)
	case number == 11:
		flags = append(flags, "--workspace-mode", "bridge")
	}
	d.snapd(append([]string{"create", name}, flags...)...)
	d.sh(name, "head -c 1m /dev/urandom | tee data > /data; sync")
	switch number % 5 {
	case 0:
		d.snapd("fork", name, other)
		d.snapd("rm", other)
	case 1:
		d.snapd("checkpoint", "create", name, name)
		d.sh(name, "rm data")
		d.snapd("rollback", name, name)
	case 2:
		d.snapd("checkpoint", "create", name, name)
	}
	if periodic {
		seen := map[string]bool{}
		testenv.Eventually(d.t, "more checkpoints were made than are kept", func() bool {
			seen[must(d.api.Sandbox(d.t.Context(), name)).LastCheckpoint] = true
			return len(seen) > 5
		})
	}
	d.snapd("pause", name)
	if number%2 == 0 {
		d.snapd("resume", name)
		d.sh(name, "cmp data /data")
	}
	d.snapd("rm", name)
}

func TestManyLivesLeaveASmallBucket(t *testing.T) {
	testenv.Long(t)
	const limit = 1 << 20
	env := testenv.S3(t)
	must(0, env.Client.EnableVersioning(t.Context(), env.Bucket))
	d := newDaemon(t, env, "--gc-grace", "2s")
	for number := range testenv.Setting(t, "WSFS_LIVES", 20) {
		liveALife(d, number)
	}
	t.Log("after the last life:", env.Usage(t, false))
	for _, c := range must(d.api.Checkpoints(t.Context(), client.CheckpointFilter{})) {
		if c.Kind == "user" || c.Kind == "replaced" {
			d.snapd("checkpoint", "rm", c.Name)
		}
	}
	objects := env.Open(t)
	defer func() {
		if t.Failed() {
			t.Log(env.Usage(t, false), "\n", d.wsfs("du"))
		}
	}()
	testenv.Eventually(t, "the daemon has freed all data", func() bool {
		left := must(objects.List(t.Context(), "ns/default/packs/"))
		return len(left) == 0 || len(left) == 1 && path.Base(left[0].Key) == pack.ForwardingName
	})
	equal(t, "status", d.signal(syscall.SIGTERM), 0)

	current, before := env.Usage(t, false), env.Usage(t, true)
	d.wsfs("gc", "--purge-versions")
	purged := env.Usage(t, true)
	t.Logf("\ncurrent: %v\nwith versions: %v\npurged: %v", current, before, purged)
	equal(t, "under the limit", [2]bool{current.Bytes() < limit, purged.Bytes() < limit}, [2]bool{true, true})
	equal(t, "versions of notes and reminders", len(purged["used"])+len(purged["due"]), 0)

	d.nothingRemains()
	for _, pattern := range []string{"workspaces/*/*/*", "holders/*", "run/*", "spool/*", "unpublished/*"} {
		equal(t, "left in the state directory", strings.Join(must(filepath.Glob(filepath.Join(d.stateDir, pattern))), " "), "")
	}
}
