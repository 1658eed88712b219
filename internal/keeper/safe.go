package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// serverVariable is set for a server, whose descriptors 3 and 4 are the Safe.
	serverVariable = "_WSFS_KEPT"
	// NextFD is the descriptor of the first extra file that Run's caller adds.
	NextFD = 5

	maxFiles = 8
)

// Safe keeps open files from one server to the next. It is a pair of sockets with
// a message that nobody takes out, so the keeper need not do a thing. Holding and
// Empty may be called on nil.
type Safe struct{ in, out *os.File }

func newSafe() (*Safe, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	return safeOf(pair[0], pair[1]), nil
}

func safeOf(in, out int) *Safe {
	return &Safe{os.NewFile(uintptr(in), "safe"), os.NewFile(uintptr(out), "safe")}
}

func (s *Safe) close() {
	s.Empty()
	_, _ = s.in.Close(), s.out.Close()
}

type safeKey struct{}

// Attach reports whether this process is a keeper's server, and if so puts the
// Safe in the context. Call it once.
func Attach(ctx context.Context) (_ context.Context, isServer bool) {
	if os.Getenv(serverVariable) == "" {
		return ctx, false
	}
	syscall.CloseOnExec(3)
	syscall.CloseOnExec(4)
	return context.WithValue(ctx, safeKey{}, safeOf(3, 4)), true
}

// From returns the Safe that Attach put in a context, or nil.
func From(ctx context.Context) *Safe {
	s, _ := ctx.Value(safeKey{}).(*Safe)
	return s
}

// Put fills an empty Safe. The files stay open until Empty, whatever this process does.
func (s *Safe) Put(fds ...int) error {
	return os.NewSyscallError("sendmsg", unix.Sendmsg(int(s.in.Fd()), []byte{0}, unix.UnixRights(fds...), nil, 0))
}

// Holding reports whether the Safe has been filled, and not emptied.
func (s *Safe) Holding() bool {
	if s == nil {
		return false
	}
	n, _, _ := unix.Recvfrom(int(s.out.Fd()), make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return n > 0
}

// Copy returns new descriptors of what was put in, and leaves that there.
func (s *Safe) Copy() ([]int, error) {
	control := make([]byte, unix.CmsgSpace(4*maxFiles))
	_, n, _, _, err := unix.Recvmsg(int(s.out.Fd()), make([]byte, 1), control, unix.MSG_PEEK|unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("take over from the server that died: %w", err)
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil || len(messages) != 1 {
		return nil, errors.Join(errors.New("the server that died left no files"), err)
	}
	return unix.ParseUnixRights(&messages[0])
}

// Empty lets go of the files, and so tells the keeper to start no other server.
func (s *Safe) Empty() {
	if s != nil {
		_, _, _ = unix.Recvfrom(int(s.out.Fd()), make([]byte, 1), unix.MSG_DONTWAIT) // it may be empty
	}
}
