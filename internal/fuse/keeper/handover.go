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
	// serverVariable is set for a server, whose descriptors 3 and 4 are the Handover.
	serverVariable = "_WSFS_KEPT"
	// NextFD is the descriptor of the first extra file that Run's caller adds.
	NextFD = 5

	maxFiles = 8
)

// Handover passes open files from one server to the next. It is a pair of sockets that the
// keeper has open. The files are in a message that stays queued there, because servers
// only peek at it, so the keeper has nothing to do for them. Requests for tasks travel in
// the other direction.
//
// HasFiles and Clear may be called on nil.
type Handover struct{ in, out *os.File }

func newHandover() (*Handover, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	return handoverOf(pair[0], pair[1]), nil
}

func handoverOf(in, out int) *Handover {
	return &Handover{os.NewFile(uintptr(in), "handover"), os.NewFile(uintptr(out), "handover")}
}

// shutDown clears the Handover, and ends the sequence of tasks.
func (h *Handover) shutDown() {
	h.Clear()
	_ = unix.Shutdown(int(h.in.Fd()), unix.SHUT_RD) // cannot fail on a socket pair
}

func (h *Handover) close() { _, _ = h.in.Close(), h.out.Close() }

type handoverKey struct{}

// Attach reports whether a keeper started this process as its server, and if so puts the
// Handover in the context. Call it once.
//
// From then on SIGTERM does not kill the server. It gets that signal twice when both
// processes are signalled: directly, and from the keeper. A second SIGTERM to the keeper
// still ends both.
func Attach(ctx context.Context) (_ context.Context, isServer bool) {
	if os.Getenv(serverVariable) == "" {
		return ctx, false
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGTERM)
	syscall.CloseOnExec(3)
	syscall.CloseOnExec(4)
	return context.WithValue(ctx, handoverKey{}, handoverOf(3, 4)), true
}

// From returns the Handover that Attach put in a context, or nil.
func From(ctx context.Context) *Handover {
	h, _ := ctx.Value(handoverKey{}).(*Handover)
	return h
}

// Put stores files in an empty Handover. They stay open until Clear, even if this process
// dies.
func (h *Handover) Put(fds ...int) error { return send(h.in, fds...) }

// StartTask has the keeper run the task that was given to Run, on two files.
func (h *Handover) StartTask(first, second int) error { return send(h.out, first, second) }

// tasks yields the files of each StartTask.
func (h *Handover) tasks(yield func([]int) bool) {
	for {
		switch fds, err := receive(h.in, 0); {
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
	}
	if n == 0 {
		return nil, io.EOF
	}
	messages, err := unix.ParseSocketControlMessage(control[:size])
	if err != nil || len(messages) != 1 {
		return nil, errors.Join(errors.New("no files arrived"), err)
	}
	return unix.ParseUnixRights(&messages[0])
}

// HasFiles reports whether Put has been called, and Clear has not.
func (h *Handover) HasFiles() bool {
	if h == nil {
		return false
	}
	n, _, _ := unix.Recvfrom(int(h.out.Fd()), make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return n > 0
}

// Copy returns new descriptors for the stored files, which stay stored.
func (h *Handover) Copy() ([]int, error) {
	fds, err := receive(h.out, unix.MSG_PEEK|unix.MSG_DONTWAIT)
	if err != nil {
		return nil, fmt.Errorf("take over from the server that died: %w", err)
	}
	return fds, nil
}

// Clear drops the stored files. The keeper then starts no other server.
func (h *Handover) Clear() {
	if h != nil {
		_, _, _ = unix.Recvfrom(int(h.out.Fd()), make([]byte, 1), unix.MSG_DONTWAIT) // it may be empty
	}
}
