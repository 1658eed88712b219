package device

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
)

// A detached mount is attached to no directory. A program reaches its files through a descriptor
// of its root, and it ends when the last such descriptor and the last open file are closed.

// DetachedFiles is how many descriptors Files returns.
const DetachedFiles = 3

// MountDetached returns an open /dev/fuse, and the root of a detached mount on it for this user
// alone. It needs the capability SYS_ADMIN over this process's mount namespace.
func MountDetached() (connection, root int, err error) {
	connection, err = unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, 0, &fs.PathError{Op: "open", Path: device, Err: err}
	}
	if root, err = mountOn(connection); err != nil {
		return 0, 0, errors.Join(err, unix.Close(connection))
	}
	return connection, root, nil
}

func mountOn(connection int) (root int, err error) {
	config, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(config) //nolint:errcheck // nothing was written
	for key, value := range map[string]string{
		"source": subtype, "subtype": subtype, "fd": strconv.Itoa(connection), "rootmode": "40000",
		"user_id": strconv.Itoa(os.Geteuid()), "group_id": strconv.Itoa(os.Getegid()),
	} {
		if err := unix.FsconfigSetString(config, key, value); err != nil {
			return 0, os.NewSyscallError("fsconfig "+key, err)
		}
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return 0, os.NewSyscallError("fsconfig", err)
	}
	root, err = unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOATIME)
	return root, os.NewSyscallError("fsmount", err)
}

// NewDetached returns the Device for a connection from MountDetached, which it owns even if it
// fails. Large requests wait in a file in stateDir.
func NewDetached(connection, maxMessage int, stateDir string) (*Device, error) {
	return detached(connection, func() (*inbox, error) { return newInbox(maxMessage, stateDir) })
}

// AdoptDetached returns a Device for the Files of another, which it owns even if it fails. Serve
// starts with the requests that the other left unanswered.
func AdoptDetached(fds [DetachedFiles]int) (*Device, error) {
	shared, large := os.NewFile(uintptr(fds[1]), "inbox"), os.NewFile(uintptr(fds[2]), "inbox")
	d, err := detached(fds[0], func() (*inbox, error) {
		info, err := shared.Stat()
		if err != nil {
			return nil, err
		}
		return openInbox(shared, large, int(info.Size())-slots*slotSize)
	})
	if err != nil {
		_, _ = shared.Close(), large.Close() // openInbox may have closed them
	}
	return d, err
}

func detached(connection int, open func() (*inbox, error)) (*Device, error) {
	d, err := newDevice(connection, "")
	if err != nil {
		return nil, errors.Join(err, unix.Close(connection))
	}
	if d.inbox, err = open(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// Files returns what must stay open for a detached mount to outlive its server. The first is
// /dev/fuse. They are valid until Close.
func (d *Device) Files() [DetachedFiles]int {
	return [...]int{d.fd, int(d.inbox.shared.Fd()), int(d.inbox.large.Fd())}
}

// ReleaseKilled fails the unanswered requests of threads that have been killed, which cannot end
// until then. No process may be serving the mount.
func (d *Device) ReleaseKilled() {
	for request := range d.inbox.all {
		if request.Opcode().WantsReply() && Killed(request.Thread()) {
			_, _ = unix.Write(d.fd, fusemsg.AppendReply(nil, request.ID(), unix.EIO)) // it may have its answer
		}
	}
}

// Abandoned reports whether no program depends on the answer to a thread's request: the thread has
// ended or been killed, or is one of the kernel's own, which only read ahead.
func Abandoned(thread uint32) bool {
	const (
		flagsField            = 9 // as numbered in proc(5)
		exiting, kernelThread = 0x4, 0x200000
	)
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", thread))
	if err != nil {
		return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH)
	}
	// The third field follows the thread's name, which may hold anything.
	if fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:])); len(fields) > flagsField-3 {
		if flags, _ := strconv.ParseUint(fields[flagsField-3], 10, 64); flags&(exiting|kernelThread) != 0 {
			return true
		}
	}
	return Killed(thread)
}
