package agent

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The calls in this file bypass the Go scheduler. An ordinary system call wakes the runtime's
// sysmon thread, whose 20 µs sleeps cost an emulated CPU more than the relay's own work. None of
// these calls blocks for long.

// rawIO reads or writes a non-blocking descriptor. b must not be empty.
func rawIO(trap uintptr, fd int, b []byte) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall(trap, uintptr(fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)))
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// readPages reads into b, when about expected bytes are due. A serial port returns at most one page
// for each read, but one page for each buffer of a readv.
func readPages(fd int, b []byte, expected int) (int, unix.Errno) {
	const page = 4096
	if expected <= page {
		return rawIO(unix.SYS_READ, fd, b)
	}
	var parts [32]unix.Iovec
	count := min(len(parts), len(b)/page, expected/page+1)
	for i := range count {
		parts[i].Base = &b[i*page]
		parts[i].SetLen(page)
	}
	n, _, errno := unix.RawSyscall(unix.SYS_READV, uintptr(fd), uintptr(unsafe.Pointer(&parts[0])), uintptr(count))
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// pollBriefly returns how many descriptors are ready within limit, or -1 if it
// was interrupted.
func pollBriefly(fds []unix.PollFd, limit time.Duration) int {
	timeout := unix.NsecToTimespec(int64(limit))
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL,
		uintptr(unsafe.Pointer(&fds[0])), uintptr(len(fds)), uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
	if errno != 0 {
		return -1
	}
	return int(n)
}
