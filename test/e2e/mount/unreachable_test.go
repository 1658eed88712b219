package mount_test

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Without the mount's server, a persist would miss the mapped pages, and a restore
// would end the mount.
func TestCommandsWaitForAServerThatIsRestarting(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	mapped, release := s.dirtyPages(m.Path("mapped"), 64*kib)
	defer release()
	must(t, m.Keeper().Signal(unix.SIGSTOP))
	m.Signal(unix.SIGKILL)
	fork := s.Command("fork", workspace, "copy")
	done := start(t, fork)
	select {
	case <-done:
	case <-time.After(500 * time.Millisecond):
	}
	must(t, m.Keeper().Signal(unix.SIGCONT))
	if <-done; !fork.ProcessState.Success() {
		t.Fatalf("the fork ended with %v", fork.ProcessState)
	}
	if s.Run("cat", "copy", "mapped") != string(mapped) {
		t.Error("the fork lacks what was written")
	}
}
