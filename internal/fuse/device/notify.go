package device

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
)

// Writing a notification can block on a kernel lock, which a program holds until its
// request is answered. No signal ends that wait. A server that was killed during it would
// never finish exiting, and so would never get a successor. So where there is a keeper,
// the keeper does the writing.
//
// The server passes the keeper a clone of the connection and a socket. On the socket it
// sends the notifications, each of which starts with its length, and then a length of
// zero. The keeper answers with one byte when it has written them all.

const ioctlClone = 0x8004e500 // FUSE_DEV_IOC_CLONE

// Notify writes notifications to the kernel, through the keeper if there is one.
func (d *Device) Notify(ctx context.Context, messages [][]byte) error {
	if d.notifyByKeeper(ctx, messages) == nil {
		return nil
	}
	for _, message := range messages {
		if err := ctx.Err(); err != nil {
			return err
		}
		_, _ = unix.Write(d.fd, message) // fails if the kernel had nothing cached
	}
	return nil
}

func (d *Device) notifyByKeeper(ctx context.Context, messages [][]byte) error {
	socket, err := d.callKeeper()
	if err != nil {
		return err
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Now()) })()
	out := bufio.NewWriter(socket)
	for _, message := range messages {
		_, _ = out.Write(message) // Flush reports a failure
	}
	_, _ = out.Write(make([]byte, fusemsg.LengthSize))
	if err = out.Flush(); err == nil {
		_, err = socket.Read(make([]byte, 1))
	}
	return err
}

// callKeeper starts Deliver in the keeper, and returns a socket that leads to it.
func (d *Device) callKeeper() (*os.File, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.handover == nil {
		return nil, errors.ErrUnsupported
	}
	// Unlike a duplicate, a clone does not keep alive the requests that were read here.
	clone, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(clone) //nolint:errcheck // nothing was written
	if err := unix.IoctlSetPointerInt(clone, ioctlClone, d.fd); err != nil {
		return nil, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(d.handover.StartTask(clone, pair[1]), unix.Close(pair[1])); err != nil {
		return nil, errors.Join(err, unix.Close(pair[0]))
	}
	return os.NewFile(uintptr(pair[0]), "keeper"), nil
}

// Deliver returns the keeper's side of Notify, as a task for keeper.Run. Once no server is
// left, the task itself refuses the kernel's requests, of up to maxMessage bytes, since
// its write may be waiting for one of them.
func Deliver(maxMessage int) func(fds []int, ended <-chan struct{}) {
	return func(fds []int, ended <-chan struct{}) {
		socket := os.NewFile(uintptr(fds[1]), "server")
		defer socket.Close()
		d, err := newDevice(fds[0], "")
		if err != nil {
			_ = unix.Close(fds[0]) // the server then writes by itself
			return
		}
		defer d.Close() //nolint:errcheck // nobody is left to tell
		done := make(chan struct{})
		go func() {
			defer close(done)
			defer d.Stop()
			d.deliver(socket)
		}()
		select {
		case <-done:
		case <-ended:
			_ = d.readLoop(maxMessage, Refuse)
			<-done
		}
	}
}

func (d *Device) deliver(socket io.ReadWriter) {
	for in := bufio.NewReader(socket); ; {
		length, err := in.Peek(fusemsg.LengthSize)
		if err != nil {
			return
		}
		if fusemsg.Length(length) == 0 {
			_, _ = socket.Write([]byte{0}) // the server may have given up
			return
		}
		message := make([]byte, fusemsg.Length(length))
		if _, err := io.ReadFull(in, message); err != nil {
			return
		}
		_, _ = unix.Write(d.fd, message) // as in Notify
	}
}
