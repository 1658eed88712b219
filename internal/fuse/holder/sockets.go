package holder

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const socketType = unix.SOCK_SEQPACKET | unix.SOCK_CLOEXEC

// socketAt returns a new socket that use has bound or connected to path, which may be longer than
// an address can be.
func socketAt(path string, use func(socket int, address unix.Sockaddr) error) (int, error) {
	dir, err := os.OpenFile(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return 0, err
	}
	defer dir.Close()
	socket, err := unix.Socket(unix.AF_UNIX, socketType, 0)
	if err != nil {
		return 0, os.NewSyscallError("socket", err)
	}
	if err := use(socket, &unix.SockaddrUnix{Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))}); err != nil {
		return 0, errors.Join(err, unix.Close(socket))
	}
	return socket, nil
}

func send(socket int, message []byte, fds []int) error {
	return os.NewSyscallError("sendmsg", unix.Sendmsg(socket, message, unix.UnixRights(fds...), nil, unix.MSG_NOSIGNAL))
}

// receive fills message and fds, or returns io.EOF if the other end has been closed.
func receive(socket int, message []byte, fds []int) error {
	control := make([]byte, unix.CmsgSpace(4*len(fds)))
	n, size, _, _, err := unix.Recvmsg(socket, message, control, unix.MSG_CMSG_CLOEXEC)
	switch {
	case errors.Is(err, unix.EINTR):
		return receive(socket, message, fds)
	case errors.Is(err, unix.ECONNRESET) || err == nil && n == 0:
		return io.EOF
	case err != nil:
		return os.NewSyscallError("recvmsg", err)
	}
	var arrived []int
	if messages, _ := unix.ParseSocketControlMessage(control[:size]); len(messages) == 1 {
		arrived, _ = unix.ParseUnixRights(&messages[0]) // they are counted below
	}
	if n != len(message) || len(arrived) != len(fds) {
		closeAll(arrived...)
		return fmt.Errorf("%d of %d open files arrived", len(arrived), len(fds))
	}
	copy(fds, arrived)
	return nil
}

// closeAll is for descriptors through which nothing was written.
func closeAll(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
