package holder

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	socketPrefix = "holder-"

	greetingSeconds = 30 // how long a holder may take to answer
)

// ErrGone reports that a holder has ended, and its mount with it.
var ErrGone = errors.New("the holder has ended")

// Link is a daemon's connection to a holder. It tells the holder that the mount is being served.
type Link struct {
	fd     int
	socket string
	exited chan struct{}
}

// Start runs program, which calls Main, as the holder of files. Its socket is in dir.
func Start(program, dir string, files Files) (_ *Link, err error) {
	socket, err := filepath.Abs(filepath.Join(dir, socketPrefix+rand.Text()))
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = os.Remove(socket) // or else the next daemon does
			err = fmt.Errorf("start %s as a holder: %w", program, err)
		}
	}()
	listener, err := socketAt(socket, func(fd int, address unix.Sockaddr) error {
		return errors.Join(unix.Bind(fd, address), unix.Listen(fd, 1))
	})
	if err != nil {
		return nil, err
	}
	defer closeAll(listener)
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	pair, err := unix.Socketpair(unix.AF_UNIX, socketType, 0)
	if err != nil {
		return nil, err
	}
	fds, pidfd := []uintptr{null.Fd(), null.Fd(), null.Fd(), uintptr(listener), uintptr(pair[1])}, -1
	for _, fd := range files {
		fds = append(fds, uintptr(fd))
	}
	// It gets no environment, since ours holds the store's credentials.
	attributes := &syscall.ProcAttr{Dir: "/", Files: fds, Sys: &syscall.SysProcAttr{Setsid: true, PidFD: &pidfd}}
	if program, err = filepath.Abs(program); err == nil {
		_, err = syscall.ForkExec(program, []string{Name, socket}, attributes)
	}
	closeAll(pair[1])
	link := newLink(pair[0], socket, pidfd)
	if err == nil {
		err = receive(pair[0], make([]byte, 1), nil) // it is ready
	}
	if errors.Is(err, io.EOF) {
		err = errors.New("it ended at once: install the one of this release")
	}
	if err != nil {
		link.Close()
		return nil, err
	}
	return link, nil
}

// Sockets returns those of the holders that were started with dir.
func Sockets(dir string) (sockets []string, _ error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Type() == fs.ModeSocket && strings.HasPrefix(entry.Name(), socketPrefix) {
			sockets = append(sockets, filepath.Join(dir, entry.Name()))
		}
	}
	return sockets, err
}

// Join returns new descriptors for a holder's files. The daemon that served them must have ended.
// If the holder has too, Join removes its socket and returns ErrGone.
func Join(socket string) (_ *Link, files Files, err error) {
	greeting := make([]byte, greetingSize)
	fd, err := socketAt(socket, func(fd int, address unix.Sockaddr) error {
		for _, timeout := range []int{unix.SO_SNDTIMEO, unix.SO_RCVTIMEO} {
			if err := unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, timeout, &unix.Timeval{Sec: greetingSeconds}); err != nil {
				return err
			}
		}
		if err := unix.Connect(fd, address); err != nil {
			return err
		}
		return receive(fd, greeting, files[:])
	})
	switch {
	case errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.EOF):
		_ = os.Remove(socket) // it may have done so itself
		return nil, files, ErrGone
	case errors.Is(err, unix.EAGAIN):
		return nil, files, fmt.Errorf("the process %s at %s does not answer", Name, socket)
	case err != nil:
		return nil, files, fmt.Errorf("call the process %s at %s: %w", Name, socket, err)
	}
	pidfd := -1
	if greeting[0] != version {
		err = errors.New("a later release has started VMs here; use it to pause them")
	} else if pidfd, err = unix.PidfdOpen(int(binary.BigEndian.Uint32(greeting[1:])), 0); errors.Is(err, unix.ESRCH) {
		pidfd, err = -1, nil // it has just ended, and its files are safe with us
	}
	if err != nil {
		closeAll(append(files[:], fd)...)
		return nil, files, err
	}
	return newLink(fd, socket, pidfd), files, nil
}

// newLink starts a goroutine that ends with the holder, since that may be our child.
func newLink(fd int, socket string, pidfd int) *Link {
	l := &Link{fd: fd, socket: socket, exited: make(chan struct{})}
	go func() {
		defer close(l.exited)
		if pidfd < 0 {
			return
		}
		defer closeAll(pidfd)
		for {
			if _, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, -1); err == nil {
				break
			}
		}
		_ = unix.Waitid(unix.P_PIDFD, pidfd, nil, unix.WEXITED, nil) // it fails for another's child
	}()
	return l
}

// Exited is closed when the holder has ended.
func (l *Link) Exited() <-chan struct{} { return l.exited }

// Close leaves the holder to wait for the next daemon. Nothing may serve its files afterwards.
func (l *Link) Close() {
	closeAll(l.fd)
	select {
	case <-l.exited:
		_ = os.Remove(l.socket) // only one that was killed leaves it
	default:
	}
}
