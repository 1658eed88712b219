package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

const (
	// hangupPoll is how often a serial port is read while the host is disconnected. The port
	// returns EOF for that whole time, so poll cannot wait on it.
	hangupPoll = 5 * time.Millisecond

	// shortagePause is the wait before accepting again, when jobs have used up the memory or the
	// descriptors that a connection needs.
	shortagePause = 100 * time.Millisecond
)

// overVsock reports whether the streams use vsock. Only process 1 has the variable that says so.
func overVsock() bool { return os.Getenv(proto.VsockVariable) == "1" }

// openStream opens the guest's end of a stream, which stays open across sessions. It is a serial
// port or a vsock listener. A VM snapshot resets every vsock connection, but a listener survives.
func openStream(stream int) (*os.File, error) {
	if overVsock() {
		return listenVsock(uint32(proto.VsockPort + stream))
	}
	// Port 0 is reserved for a console.
	path, err := awaitDevice(fmt.Sprintf("/dev/vport*p%d", stream+1), func(string) bool { return true })
	if err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

func listenVsock(port uint32) (*os.File, error) {
	const backlog = 8
	fd, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("open a vsock: %w; the kernel needs virtio's vsock driver", err)
	}
	if err = unix.Bind(fd, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: port}); err == nil {
		err = unix.Listen(fd, backlog)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("listen on vsock port %d: %w", port, err)
	}
	return os.NewFile(uintptr(fd), "vsock"), nil
}

func isListener(fd int) bool {
	listens, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
	return err == nil && listens != 0
}

// acceptHost returns a non-blocking connection from the host, or -1 if none is
// waiting.
func acceptHost(listener int) (int, error) {
	for {
		conn, peer, err := unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		vm, isVsock := peer.(*unix.SockaddrVM)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return -1, nil
		case errors.Is(err, unix.EBADF), errors.Is(err, unix.EINVAL):
			return -1, os.NewSyscallError("accept", err)
		case errors.Is(err, unix.ENOMEM), errors.Is(err, unix.ENOBUFS), errors.Is(err, unix.ENFILE), errors.Is(err, unix.EMFILE):
			time.Sleep(shortagePause)
		case err != nil: // the connection was reset while it was in the backlog
		case isVsock && vm.CID != unix.VMADDR_CID_HOST:
			_ = unix.Close(conn)
		default:
			return conn, nil
		}
	}
}

// awaitHost blocks the calling goroutine until the host connects.
func awaitHost(listener *os.File) (*os.File, error) {
	raw, err := listener.SyscallConn()
	if err != nil {
		return nil, err
	}
	conn := -1
	waited := raw.Read(func(fd uintptr) bool {
		conn, err = acceptHost(int(fd))
		return conn >= 0 || err != nil
	})
	if err := cmp.Or(waited, err); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(conn), "host"), nil
}
