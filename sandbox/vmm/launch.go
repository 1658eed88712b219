package vmm

import (
	"os"
	"os/exec"
	"unsafe"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/thread"
	"wsfs/internal/fuse/holder"
)

// Launch is what a monitor on served files needs beyond StartProcess.
type Launch struct {
	// Mount is the directory of the served files. The monitor finds it at MountPath.
	Mount *os.File

	// UserNamespace gives the monitor one of its own. This user may then read its memory from any
	// process, where Yama would allow only its parent.
	UserNamespace bool

	// MappedBytes is the size of the served memory, if there is any. The monitor's request for huge
	// pages there is refused, since Linux 5.18 and 6.x would then read 4 MiB for each missing page.
	MappedBytes int64
}

// MountPath is where a monitor finds Launch.Mount.
const MountPath = "/proc/self/fd/3"

func (l Launch) start(cmd *exec.Cmd) error {
	if l.Mount != nil {
		cmd.ExtraFiles = []*os.File{l.Mount}
	}
	if l.UserNamespace {
		holder.InUserNamespace(cmd.SysProcAttr)
	}
	return thread.Spare(func() error { return l.startFromThisThread(cmd) })
}

// startFromThisThread changes the thread, so that cmd inherits the changes.
func (l Launch) startFromThisThread(cmd *exec.Cmd) error {
	// The daemon may have these to serve files. A guest that broke into its monitor must not get them.
	for _, capability := range []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_SYS_PTRACE} {
		_ = unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_LOWER, capability, 0, 0) // it fails only where there are none
	}
	if l.MappedBytes > 0 {
		_ = refuseHugePages(l.MappedBytes) // a failure only costs speed
	}
	return cmd.Start()
}

// refuseHugePages makes madvise(MADV_HUGEPAGE) fail for ranges of one size, in this thread and in
// the processes that it starts.
func refuseHugePages(size int64) error {
	// Offsets in struct seccomp_data, on a little-endian host.
	const number, lengthLow, lengthHigh, advice = 0, 24, 28, 32
	conditions := [][2]uint32{{number, unix.SYS_MADVISE}, {advice, unix.MADV_HUGEPAGE}, {lengthLow, uint32(size)}, {lengthHigh, uint32(size >> 32)}}
	var filter []unix.SockFilter
	for i, c := range conditions {
		toAllow := uint8(2*(len(conditions)-i) - 1)
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: c[0]},
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: c[1], Jf: toAllow})
	}
	filter = append(filter,
		unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EINVAL)},
		unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}
