package agent

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// The calls in this file do not block, so they save the work of telling the Go scheduler.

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
