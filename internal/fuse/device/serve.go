package device

import (
	"errors"
	"fmt"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
)

// spinTime is how long the read loop keeps trying after a request before it sleeps.
// Programs send requests in bursts, and waking a thread costs more than serving one.
const spinTime = 100 * time.Microsecond

// Handler serves one request, as dispatch.Dispatcher.Handle does.
type Handler func(request []byte, reply func([]byte))

// Refuse is the Handler for a connection that has ended. It answers ENOTCONN.
func Refuse(message []byte, reply func([]byte)) {
	request := fusemsg.Request(message)
	if len(request) >= fusemsg.RequestHeaderSize && request.Opcode().WantsReply() {
		reply(fusemsg.AppendReply(nil, request.ID(), unix.ENOTCONN))
	}
}

// Serve passes requests of up to maxMessage bytes to handle, one at a time, until the
// mount is gone or Stop is called. It answers sync and syncfs itself, by calling sync.
func (d *Device) Serve(maxMessage int, handle Handler, sync SyncFunc) error {
	syncs := newSyncer(sync)
	defer syncs.close()
	return d.readLoop(maxMessage, func(request []byte, reply func([]byte)) {
		// The kernel sends SYNCFS and DESTROY only for a mount on a block device.
		switch fusemsg.Request(request).Opcode() {
		case fusemsg.Syncfs:
			syncs.handle(request, reply)
		case fusemsg.Destroy: // it gets no reply, so umount waits until Close
			d.destroyed.Store(true)
			d.stopped.Store(true)
		default:
			handle(request, reply)
		}
	})
}

func (d *Device) readLoop(maxMessage int, handle Handler) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	reply := func(message []byte) {
		// The write fails only if the request was withdrawn or the mount is gone.
		_, _ = unix.Write(d.fd, message)
		if d.inbox != nil {
			d.inbox.answered(fusemsg.Reply(message).ID())
		}
	}
	var buf []byte
	if d.inbox == nil {
		buf = make([]byte, maxMessage)
	} else {
		d.serveInherited(handle, reply)
		buf, handle = d.inbox.current, d.inbox.recording(handle)
	}
	spin := runtime.NumCPU() > 1
	var idleSince time.Time
	defer d.stopped.Store(true)
	for first := true; !d.stopped.Load(); {
		// The read cannot block, so Go's scheduler need not be told of it.
		n, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(d.fd), uintptr(unsafe.Pointer(&buf[0])), uintptr(len(buf)))
		switch errno {
		case 0:
			handle(buf[:n], reply)
			idleSince = time.Time{}
			if first { // that was INIT, whose reply resets the limits
				d.raiseLimits()
				first = false
			}
		case unix.EAGAIN:
			if idleSince.IsZero() {
				idleSince = time.Now()
			}
			if spin && time.Since(idleSince) < spinTime {
				// Let any other thread that wants this core go first.
				_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
				continue
			}
			if err := d.sleep(); err != nil {
				return err
			}
		case unix.EINTR, unix.ENOENT:
		case unix.ENODEV, unix.ECONNABORTED:
			return nil
		default:
			return fmt.Errorf("read %s: %w", device, errno)
		}
	}
	return nil
}

// sleep waits for a request, or for Stop.
func (d *Device) sleep() error {
	fds := []unix.PollFd{{Fd: int32(d.fd), Events: unix.POLLIN}, {Fd: int32(d.wake), Events: unix.POLLIN}}
	if _, err := unix.Poll(fds, -1); err != nil && !errors.Is(err, unix.EINTR) {
		return fmt.Errorf("poll %s: %w", device, err)
	}
	return nil
}
