package mount_test

import (
	"testing"
	"time"

	"wsfs/internal/testenv"
	"wsfs/snapshot"
)

func TestOnlyAWritableMountCollectsGarbage(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount("old", "--gc-every=0", "--gc-grace=0")
	writeFile(t, m.Path("file"), noise(1, mib))
	m.Unmount()
	often := []string{"--gc-every=100ms", "--gc-grace=0"}
	s.Run("fork", "old", workspace)
	readOnly := s.Mount("old", append(often, "--read-only")...)
	s.Run("rm", workspace)
	wantFile(t, readOnly.Path("file"), noise(1, mib))
	readOnly.Unmount()
	s.Run("rm", "old")
	if n := s.proxy.Count("", "/gc/"); n > 0 {
		t.Fatalf("%d requests of a collector", n)
	}
	wantText(t, s.Run("gc"), "1.0 MiB in 1 pack will go in the first run after ")

	m = s.Mount(workspace, often...)
	testenv.Eventually(t, "the mount to collect", func() bool {
		var planned snapshot.Collected
		s.JSON(&planned, "gc", "--dry-run")
		return planned.WaitingBytes < mib
	})

	// An unmount does not wait for a collection that hangs.
	s.proxy.Set(testenv.Fault{Path: "/gc/condemned", Latency: time.Hour})
	before := s.proxy.Count("", "/gc/condemned")
	testenv.Eventually(t, "another collection", func() bool { return s.proxy.Count("", "/gc/condemned") > before })
	m.Unmount()
	s.proxy.Set()
	s.Run("gc") // its lease has been released
}
