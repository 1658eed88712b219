package device

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// The write of a notification can wait for a lock that a program holds until its
// request is answered, and no signal ends that wait. A server that was killed in
// it would never finish dying, and so never get a successor. Where there is a
// keeper, that does the writing.
//
// The server gives it a clone of the connection and a socket. On that it sends the
// messages, each of which starts with its length, and then a length of zero, to
// which the keeper answers with a byte.

const ioctlClone = 0x8004e500 // FUSE_DEV_IOC_CLONE

// Notify sends messages that no request asked for.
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
	line, err := d.callKeeper()
	if err != nil {
		return err
	}
	defer line.Close()
	defer context.AfterFunc(ctx, func() { _ = line.SetDeadline(time.Now()) })()
	out := bufio.NewWriter(line)
	for _, message := range messages {
		_, _ = out.Write(message) // Flush reports a failure
	}
	_, _ = out.Write(make([]byte, 4))
	if err = out.Flush(); err == nil {
		_, err = line.Read(make([]byte, 1))
	}
	return err
}

func (d *Device) callKeeper() (*os.File, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.safe == nil {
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
	if err := errors.Join(d.safe.Ask(clone, pair[1]), unix.Close(pair[1])); err != nil {
		return nil, errors.Join(err, unix.Close(pair[0]))
	}
	return os.NewFile(uintptr(pair[0]), "keeper"), nil
}

// Deliver returns a keeper's side of Notify, for requests of up to maxMessage
// bytes. Once no server is left, it fails the requests that a write waits for.
func Deliver(maxMessage int) func(fds []int, ended <-chan struct{}) {
	return func(fds []int, ended <-chan struct{}) {
		line := os.NewFile(uintptr(fds[1]), "server")
		defer line.Close()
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
			d.deliver(line)
		}()
		select {
		case <-done:
		case <-ended:
			_ = d.serve(maxMessage, func(request []byte, reply func([]byte)) {
				if wantsReply(request) {
					reply(bareReply(idOf(request), unix.ENOTCONN))
				}
			})
			<-done
		}
	}
}

func (d *Device) deliver(line io.ReadWriter) {
	for in := bufio.NewReader(line); ; {
		length, err := in.Peek(4)
		if err != nil {
			return
		} else if order.Uint32(length) == 0 {
			_, _ = line.Write([]byte{0}) // the server may have given up
			return
		}
		message := make([]byte, order.Uint32(length))
		if _, err := io.ReadFull(in, message); err != nil {
			return
		}
		_, _ = unix.Write(d.fd, message) // as in Notify
	}
}
