package vmm

import (
	"errors"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/thread"
)

func TestHugePagesAreRefusedOnlyForTheGuestsMemory(t *testing.T) {
	const size = 4 << 20
	memory := must(unix.Mmap(-1, 0, size, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	defer func() { must(0, unix.Munmap(memory)) }()
	if err := unix.Madvise(memory, unix.MADV_HUGEPAGE); err != nil {
		t.Skip("this kernel has no transparent huge pages: ", err)
	}
	var refusal error
	err := thread.Spare(func() error {
		err := refuseHugePages(size)
		refusal = unix.Madvise(memory, unix.MADV_HUGEPAGE)
		return errors.Join(err, unix.Madvise(memory[:size/2], unix.MADV_HUGEPAGE), unix.Madvise(memory, unix.MADV_DONTFORK))
	})
	if err = errors.Join(err, unix.Madvise(memory, unix.MADV_HUGEPAGE)); err != nil || !errors.Is(refusal, unix.EINVAL) {
		t.Errorf("the guest's memory got %v, and the other calls %v", refusal, err)
	}
}

func TestAMonitorDoesNotInheritTheRightToMountOrTrace(t *testing.T) {
	var status strings.Builder
	cmd := exec.Command("cat", "/proc/self/status")
	cmd.Stdout = &status
	err := thread.Spare(func() error {
		header, sets := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
		err := unix.Capget(header, &sets[0])
		sets[0].Inheritable = sets[0].Permitted
		err = errors.Join(err, unix.Capset(header, &sets[0]), unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0))
		for _, capability := range []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_SYS_PTRACE} {
			err = errors.Join(err, unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, capability, 0, 0))
		}
		if err == nil {
			must(0, Launch{}.startFromThisThread(cmd))
		}
		return err
	})
	if err != nil {
		t.Skip("this process has no such capabilities to pass on: ", err)
	}
	if must(0, cmd.Wait()); !strings.Contains(status.String(), "CapAmb:\t0000000000000000") {
		t.Errorf("its status is %s", &status)
	}
}
