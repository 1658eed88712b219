package hostmount

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// spinTime is how long the loop keeps asking after a request before it sleeps.
// Programs send requests in bursts, and waking a thread costs more than serving one.
const spinTime = 100 * time.Microsecond

// Device is an open /dev/fuse with a mount behind it.
type Device struct {
	fd      int
	wake    int // an eventfd
	stopped atomic.Bool
}

func newDevice(fd int) (*Device, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	wake, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	return &Device{fd: fd, wake: wake}, err
}

// Serve passes requests of up to maxMessage bytes to handle, one at a time,
// until the mount is gone or Stop is called.
func (d *Device) Serve(maxMessage int, handle func(request []byte, reply func([]byte))) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	buf := make([]byte, maxMessage)
	reply := func(message []byte) {
		// It fails only if the request was withdrawn or the mount is gone.
		_, _ = unix.Write(d.fd, message)
	}
	spin := runtime.NumCPU() > 1
	var idleSince time.Time
	for !d.stopped.Load() {
		// The read cannot block, so the scheduler need not hear of it.
		n, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(d.fd), uintptr(unsafe.Pointer(&buf[0])), uintptr(len(buf)))
		switch errno {
		case 0:
			handle(buf[:n], reply)
			idleSince = time.Time{}
		case unix.EAGAIN:
			if idleSince.IsZero() {
				idleSince = time.Now()
			}
			if spin && time.Since(idleSince) < spinTime {
				// Whoever else wants this core goes first.
				_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
			} else if err := d.sleep(); err != nil {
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

func (d *Device) sleep() error {
	fds := []unix.PollFd{{Fd: int32(d.fd), Events: unix.POLLIN}, {Fd: int32(d.wake), Events: unix.POLLIN}}
	if _, err := unix.Poll(fds, -1); err != nil && !errors.Is(err, unix.EINTR) {
		return fmt.Errorf("poll %s: %w", device, err)
	}
	return nil
}

// Stop makes Serve return.
func (d *Device) Stop() {
	d.stopped.Store(true)
	_, _ = unix.Write(d.wake, []byte{1, 0, 0, 0, 0, 0, 0, 0}) // cannot fail before Close
}

// Notify sends messages that no request asked for.
func (d *Device) Notify(ctx context.Context, messages [][]byte) error {
	for _, message := range messages {
		if err := ctx.Err(); err != nil {
			return err
		}
		_, _ = unix.Write(d.fd, message) // fails if the kernel had nothing cached
	}
	return nil
}

// Close ends the connection. Nothing else may be using the Device.
func (d *Device) Close() error { return errors.Join(unix.Close(d.fd), unix.Close(d.wake)) }

// Killed reports whether a thread is doomed. The kernel marks every thread of a
// process with SIGKILL for any signal that ends it without a core dump.
func Killed(thread uint32) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	_, rest, _ := strings.Cut(string(status), "\nSigPnd:\t")
	mask, _, _ := strings.Cut(rest, "\n")
	pending, _ := strconv.ParseUint(mask, 16, 64)
	return pending&(1<<(unix.SIGKILL-1)) != 0
}
