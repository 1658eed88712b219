package keeper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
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
// a message that nobody takes out, so the keeper need not do a thing. Errands go
// the other way. Holding and Empty may be called on nil.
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

// shut empties the Safe, and ends asked.
func (s *Safe) shut() {
	s.Empty()
	_ = unix.Shutdown(int(s.in.Fd()), unix.SHUT_RD) // cannot fail on a socket pair
}

func (s *Safe) close() { _, _ = s.in.Close(), s.out.Close() }

type safeKey struct{}

// Attach reports whether this process is a keeper's server, and if so puts the
// Safe in the context. Call it once.
//
// From then on SIGTERM does not kill a server, which gets it twice when both
// processes are signalled. A second one to the keeper still ends both.
func Attach(ctx context.Context) (_ context.Context, isServer bool) {
	if os.Getenv(serverVariable) == "" {
		return ctx, false
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGTERM)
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
func (s *Safe) Put(fds ...int) error { return send(s.in, fds...) }

// Ask has the keeper start its errand on two files.
func (s *Safe) Ask(first, second int) error { return send(s.out, first, second) }

// asked yields the files of each Ask.
func (s *Safe) asked(yield func([]int) bool) {
	for {
		switch fds, err := receive(s.in, 0); {
		case errors.Is(err, io.EOF):
			return
		case len(fds) != 2: // we are out of descriptors
			for _, fd := range fds {
				_ = unix.Close(fd)
			}
		case !yield(fds):
			return
		}
	}
}

func send(socket *os.File, fds ...int) error {
	return os.NewSyscallError("sendmsg", unix.Sendmsg(int(socket.Fd()), []byte{0}, unix.UnixRights(fds...), nil, unix.MSG_DONTWAIT))
}

func receive(socket *os.File, flags int) ([]int, error) {
	control := make([]byte, unix.CmsgSpace(4*maxFiles))
	n, size, _, _, err := unix.Recvmsg(int(socket.Fd()), make([]byte, 1), control, flags|unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("recvmsg", err)
	} else if n == 0 {
		return nil, io.EOF
	}
	messages, err := unix.ParseSocketControlMessage(control[:size])
	if err != nil || len(messages) != 1 {
		return nil, errors.Join(errors.New("no files arrived"), err)
	}
	return unix.ParseUnixRights(&messages[0])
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
	fds, err := receive(s.out, unix.MSG_PEEK|unix.MSG_DONTWAIT)
	if err != nil {
		return nil, fmt.Errorf("take over from the server that died: %w", err)
	}
	return fds, nil
}

// Empty lets go of the files, and so tells the keeper to start no other server.
func (s *Safe) Empty() {
	if s != nil {
		_, _, _ = unix.Recvfrom(int(s.out.Fd()), make([]byte, 1), unix.MSG_DONTWAIT) // it may be empty
	}
}
