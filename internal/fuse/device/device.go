package device

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/keeper"
)

// Device is an open /dev/fuse with a mount behind it.
type Device struct {
	fd        int
	number    string // the filesystem's device number, as MAJOR:MINOR; empty for a detached mount
	stopped   atomic.Bool
	destroyed atomic.Bool // the last umount is waiting for Close

	// namespace keeps this process's mount namespace open. The last process in a namespace
	// unmounts everything as it exits, before the kernel has closed its files. It would
	// then wait for ever for its own answer to DESTROY, and block every sync(1) on the
	// machine. Every process that has fd also has namespace, so the unmount comes after
	// both are closed.
	namespace *os.File
	// noBlockDevice is why root's writable mount is not on a block device. Without one, the
	// kernel does not tell us of syncfs and umount.
	noBlockDevice error

	// These are set if the mount has a keeper. A detached mount has only an inbox.
	handover *keeper.Handover // set under mu
	inbox    *inbox

	mu   sync.Mutex // guards wake
	wake int        // an eventfd by which Stop wakes the read loop; -1 after Close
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

// onBlockDevice relies on the fact that a filesystem without a block device has the major
// number 0.
func (d *Device) onBlockDevice() bool { return !strings.HasPrefix(d.number, "0:") }

// NoBlockDevice returns why a writable mount by root got no block device, so that umount
// and syncfs will not wait for the store. It is nil for any other mount.
func (d *Device) NoBlockDevice() error { return d.noBlockDevice }

// UmountWaits reports whether Serve returned because the mount's last user has
// unmounted it. That program now waits until Close.
func (d *Device) UmountWaits() bool { return d.destroyed.Load() }

// numberAt returns the device number of the wsfs mount on dir, or "".
func numberAt(dir string) string {
	if m, _ := Find(dir); m != nil {
		return fmt.Sprintf("%d:%d", m.Major, m.Minor)
	}
	return ""
}

// MountedOn reports whether the Device's filesystem is still the one on dir.
func (d *Device) MountedOn(dir string) bool { return !d.stopped.Load() && numberAt(dir) == d.number }

// raiseLimits lets the kernel read further ahead and keep more dirty pages than it does
// for FUSE by default. Only root can do that, and a failure only costs speed. A detached
// mount keeps the defaults.
func (d *Device) raiseLimits() {
	if d.number == "" {
		return
	}
	dir := "/sys/class/bdi/" + d.number
	if d.onBlockDevice() {
		dir += "-fuseblk"
	}
	for name, value := range map[string]string{"read_ahead_kb": "1024", "max_ratio": "20"} {
		_ = os.WriteFile(dir+"/"+name, []byte(value), 0)
	}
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
	d.handover.Clear()
	err := errors.Join(unix.Close(d.fd), unix.Close(wake), d.namespace.Close())
	if d.inbox != nil {
		err = errors.Join(err, d.inbox.close())
	}
	return err
}

// Killed reports whether a thread has been sent a fatal signal. For any signal that ends a
// process without a core dump, the kernel makes SIGKILL pending on each of its threads.
func Killed(thread uint32) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	_, rest, _ := strings.Cut(string(status), "\nSigPnd:\t")
	mask, _, _ := strings.Cut(rest, "\n")
	pending, _ := strconv.ParseUint(mask, 16, 64)
	return pending&(1<<(unix.SIGKILL-1)) != 0
}
