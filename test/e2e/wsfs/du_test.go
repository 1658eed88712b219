package wsfs_test

import (
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/snapshot"
)

func TestDuAndPurgeOnAVersionedBucket(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	check(t, env.Client.EnableVersioning(t.Context(), env.Bucket))
	h := hosts.New(t, env)
	h.Run("hydrate", "ws", tarOf(t, "f", noise(1, 100<<10)))
	h.Run("hydrate", "gone", tarOf(t, "f", noise(2, 2<<20)))
	h.Shell(".", "wsfs snapshot ws first; wsfs fork ws branch; wsfs rm gone")

	expectIn(t, h.Run("du"), "workspace  ws (1 snapshot)", "shared among those", "gc would turn 2.0 MiB into old versions", "total", "NoncurrentDays")
	expectIn(t, h.Run("du", "ws"), "ws@first", "100 KiB")
	fails(t, h, 1, "not_found", "du", "gone")
	expectIn(t, h.Run("gc", "--grace", "0"), "freed 0 B", "old versions keep 2.0 MiB", "mc ilm rule import")
	expectIn(t, h.Run("doctor"), "old versions keep 2.0 MiB", "NoncurrentDays")
	expectIn(t, h.Run("gc", "--purge-versions"), "freed 2.0 MiB", "purged ")

	var usage snapshot.StoreUsage
	h.JSON(&usage, "du")
	if _, current := objects(t, env, "store/"); usage.TotalBytes < current || usage.TotalBytes > current+4<<10 {
		t.Errorf("the current objects have %d bytes: %+v", current, usage)
	}
}

func TestRemovedWorkspaceLeavesNothingOnAHost(t *testing.T) {
	t.Parallel()
	testenv.RequireMount(t)
	env := testenv.Dir(t)
	here, there := hosts.New(t, env), hosts.New(t, env)
	m := here.Mount("ws")
	here.Shell(m.Dir, "echo text >file")
	m.Unmount()
	left := func() string {
		return here.Shell(here.StateDir, "find . -path '*ws*' -o -path './holders/*' -o -name '*.sock'")
	}
	expect(t, "after the unmount", left(), "./logs/default.ws.log\n")
	there.Run("rm", "ws")
	here.Run("list")
	expect(t, "after the removal", left(), "")
}
