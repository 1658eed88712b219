package device

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/keeper"
)

// spinTime is how long the loop keeps asking after a request before it sleeps.
// Programs send requests in bursts, and waking a thread costs more than serving one.
const spinTime = 100 * time.Microsecond

const (
	// maxEscorted leaves large writes out of an escort: their time goes to copying.
	maxEscorted = 64 << 10
	// callerOffset is where a request has the ID of the thread that sent it.
	callerOffset = 32
)

// Device is an open /dev/fuse with a mount behind it.
type Device struct {
	fd        int
	number    string // of the filesystem, as MAJOR:MINOR
	stopped   atomic.Bool
	destroyed atomic.Bool // the last umount is waiting for Close

	// namespace is this process's mount namespace. A process that is the last in it
	// unmounts everything as it exits, before the kernel has closed its files. It would
	// wait for ever for its own answer to DESTROY, and so would everyone's sync(1). With
	// the namespace open wherever fd is, the unmount comes after the close of both.
	namespace *os.File
	// noWait is why the kernel will not tell us of syncfs and umount, if we had asked.
	noWait error

	// These are set if the mount has a keeper.
	safe  *keeper.Safe // set under mu
	inbox *inbox

	mu   sync.Mutex
	wake int // an eventfd; -1 after Close
}

func newDevice(fd int, number string) (*Device, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	namespace, err := os.Open("/proc/self/ns/mnt")
	if err != nil {
		return nil, err
	}
	wake, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, errors.Join(err, namespace.Close())
	}
	return &Device{fd: fd, wake: wake, number: number, namespace: namespace}, nil
}

// onBlockDevice relies on the major number 0 of every other filesystem.
func (d *Device) onBlockDevice() bool { return !strings.HasPrefix(d.number, "0:") }

// NoWait returns why umount and syncfs will not wait for a writable mount by root,
// or nil if they will.
func (d *Device) NoWait() error { return d.noWait }

// UmountWaits reports whether Serve returned because the mount's last user has
// unmounted it. That program now waits until Close.
func (d *Device) UmountWaits() bool { return d.destroyed.Load() }

func numberAt(dir string) string {
	if m, _ := Find(dir); m != nil {
		return fmt.Sprintf("%d:%d", m.Major, m.Minor)
	}
	return ""
}

// MountedOn reports whether the Device's filesystem is still the one on dir.
func (d *Device) MountedOn(dir string) bool { return !d.stopped.Load() && numberAt(dir) == d.number }

// raiseLimits lets the kernel read further ahead and hold more dirty pages than
// it does for FUSE by default. Only root can, and nothing depends on it.
func (d *Device) raiseLimits() {
	dir := "/sys/class/bdi/" + d.number
	if d.onBlockDevice() {
		dir += "-fuseblk"
	}
	for name, value := range map[string]string{"read_ahead_kb": "1024", "max_ratio": "20"} {
		_ = os.WriteFile(dir+"/"+name, []byte(value), 0)
	}
}

// Serve passes requests of up to maxMessage bytes to handle, one at a time,
// until the mount is gone or Stop is called. It answers sync and syncfs by calling store.
func (d *Device) Serve(maxMessage int, handle func(request []byte, reply func([]byte)), store StoreFunc) error {
	syncs := newSyncer(store)
	defer syncs.close()
	return d.serve(maxMessage, func(request []byte, reply func([]byte)) {
		switch order.Uint32(request[opcodeOffset:]) {
		case opSyncfs:
			syncs.handle(request, reply)
		case opDestroy: // Close is its answer
			d.destroyed.Store(true)
			d.stopped.Store(true)
		default:
			handle(request, reply)
		}
	})
}

func (d *Device) serve(maxMessage int, handle func(request []byte, reply func([]byte))) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	escort := newEscort(d.fd)
	defer escort.close()
	reply := func(message []byte) {
		escort.serving.Store(false) // the write gives the core to the caller
		// It fails only if the request was withdrawn or the mount is gone.
		_, _ = unix.Write(d.fd, message)
		if d.inbox != nil {
			d.inbox.answered(idOf(message))
		}
	}
	var buf []byte
	if d.inbox == nil {
		buf = make([]byte, maxMessage)
	} else {
		d.redo(handle, reply)
		inner := handle
		buf, handle = d.inbox.current, func(request []byte, reply func([]byte)) {
			d.inbox.begin()
			inner(request, reply)
			d.inbox.end()
		}
	}
	spin := runtime.NumCPU() > 1
	var idleSince time.Time
	defer d.stopped.Store(true)
	for first := true; !d.stopped.Load(); {
		// The read cannot block, so the scheduler need not hear of it.
		n, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(d.fd), uintptr(unsafe.Pointer(&buf[0])), uintptr(len(buf)))
		switch errno {
		case 0:
			escort.serving.Store(true)
			handle(buf[:n], reply)
			if pending := escort.serving.Swap(false); !pending && n < maxEscorted {
				escort.note(order.Uint32(buf[callerOffset:]))
			}
			idleSince = time.Time{}
			if first { // that was INIT, whose reply resets the limits
				d.raiseLimits()
				first = false
			}
		case unix.EAGAIN:
			if idleSince.IsZero() {
				idleSince = time.Now()
			}
			if spin && !escort.active.Load() && time.Since(idleSince) < spinTime {
				// Whoever else wants this core goes first.
				_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
				continue
			}
			if err := d.sleep(); err != nil {
				return err
			}
			escort.slept(time.Since(idleSince))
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
	d.mu.Lock()
	defer d.mu.Unlock()
	_, _ = unix.Write(d.wake, []byte{1, 0, 0, 0, 0, 0, 0, 0}) // fails only after Close
}

// Close ends the connection. Serve and Notify must have returned, and so must
// every reply.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	wake := d.wake
	d.wake = -1
	d.safe.Empty()
	err := errors.Join(unix.Close(d.fd), unix.Close(wake), d.namespace.Close())
	if d.inbox != nil {
		err = errors.Join(err, d.inbox.close())
	}
	return err
}

// Killed reports whether a thread is doomed. The kernel marks every thread of a
// process with SIGKILL for any signal that ends it without a core dump.
func Killed(thread uint32) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	_, rest, _ := strings.Cut(string(status), "\nSigPnd:\t")
	mask, _, _ := strings.Cut(rest, "\n")
	pending, _ := strconv.ParseUint(mask, 16, 64)
	return pending&(1<<(unix.SIGKILL-1)) != 0
}
