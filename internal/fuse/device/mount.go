// Package device attaches a FUSE connection to a directory of this host, and
// carries its messages over /dev/fuse.
package device

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"wsfs/internal/base/mountpoint"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const (
	subtype = "wsfs"
	fsType  = "fuse." + subtype
	device  = "/dev/fuse"
	helper  = "fusermount3"
)

// Check returns an error that says why this user cannot mount, and what to do about it, or
// nil.
func Check() error {
	switch err := unix.Access(device, unix.R_OK|unix.W_OK); {
	case errors.Is(err, unix.ENOENT):
		return errors.New(device + " is missing: run `modprobe fuse`, or start the container with `--device /dev/fuse --cap-add SYS_ADMIN`")
	case err != nil:
		return fmt.Errorf("cannot use %s: %w: have root run `chmod 666 %[1]s`", device, err)
	}
	if _, err := exec.LookPath(helper); err != nil && os.Geteuid() != 0 {
		return errors.New(helper + " is missing, which users other than root need: install the package fuse3")
	}
	return nil
}

// Canonical returns the absolute path of dir without symbolic links. It works
// on a dead mount too.
func Canonical(dir string) (string, error) {
	fd, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return filepath.Abs(dir)
	}
	defer unix.Close(fd) //nolint:errcheck // nothing was written
	return os.Readlink(fmt.Sprintf("/proc/self/fd/%d", fd))
}

// Find returns the wsfs mount on top at a canonical path, or nil.
func Find(dir string) (*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != dir, false })
	if err != nil || len(mounts) == 0 {
		return nil, err
	}
	if top := mounts[len(mounts)-1]; top.FSType == fsType || top.FSType == blockType {
		return top, nil
	}
	return nil, nil
}

// IsMount reports whether a canonical path is a wsfs mount, dead or alive.
func IsMount(dir string) (bool, error) {
	m, err := Find(dir)
	return m != nil, err
}

// Dead reports whether dir is a mount whose server has gone.
func Dead(dir string) bool {
	// Unlike stat, this is never answered from the kernel's cache.
	err := unix.Statfs(dir, new(unix.Statfs_t))
	return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
}

// Prepare makes a canonical path ready to be mounted on: it removes a dead wsfs
// mount there, and makes the directory if it is missing.
func Prepare(dir string) error {
	if err := Check(); err != nil {
		return err
	}
	for {
		m, err := Find(dir)
		if err != nil {
			return err
		}
		if m == nil {
			break
		}
		if !Dead(dir) {
			return fmt.Errorf("%s is already a mount of %s: run `wsfs unmount` on it, or choose another directory", dir, m.Source)
		}
		if err := Unmount(dir, true); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("make the mount point: %w", err)
	}
	return nil
}

// Access is what a mount allows.
type Access int

// The kinds of access.
const (
	Writable Access = iota
	ReadOnly
	// Following is ReadOnly for a mount that raises events. Its filesystem is writable, for the helper of
	// Events. Only root can make the mount itself read-only, so the server must refuse to open for writing.
	Following
)

// AccessOf returns ReadOnly or Writable.
func AccessOf(readOnly bool) Access {
	if readOnly {
		return ReadOnly
	}
	return Writable
}

// Attach mounts a new connection on dir, under the name source, which has no comma.
func Attach(dir, source string, access Access) (*Device, error) {
	options := "default_permissions"
	var fd int
	var err, noBlockDevice error
	if os.Geteuid() == 0 {
		fd, noBlockDevice, err = attachDirectly(dir, source, options+",allow_other", access)
	} else {
		if access == ReadOnly {
			options += ",ro"
		}
		fd, err = attachByHelper(dir, options+",noatime,fsname="+source+",subtype="+subtype)
	}
	if err != nil {
		return nil, fmt.Errorf("mount on %s: %w", dir, err)
	}
	d, err := newDevice(fd, numberAt(dir))
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd), Unmount(dir, true))
	}
	d.noBlockDevice = noBlockDevice
	return d, nil
}

// attachDirectly mounts as root. It puts a writable mount on a loop device. If it cannot,
// it makes an ordinary FUSE mount, and returns the reason in noBlockDevice.
func attachDirectly(dir, source, options string, access Access) (fd int, noBlockDevice, err error) {
	// A child that inherited the descriptor would keep a dead mount hanging.
	fd, err = unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, nil, fmt.Errorf("open %s: %w", device, err)
	}
	flags := uintptr(unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOATIME)
	options = fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=%d,%s", fd, os.Getegid(), options)
	switch access {
	case ReadOnly:
		flags |= unix.MS_RDONLY
	case Writable:
		_, noBlockDevice = mountpoint.FindProgram("umount") // Device.Unmount needs it
		if noBlockDevice == nil {
			noBlockDevice = mountOnLoopDevice(source, dir, flags, options)
		}
		if noBlockDevice == nil {
			return fd, nil, nil
		}
	}
	if err := unix.Mount(source, dir, fsType, flags, options); err != nil {
		if errors.Is(err, unix.EPERM) {
			err = fmt.Errorf("%w: mounting needs the capability SYS_ADMIN", err)
		}
		return 0, nil, errors.Join(err, unix.Close(fd))
	}
	if access == Following {
		_ = unix.MountSetattr(unix.AT_FDCWD, dir, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}) // or else only the server refuses
	}
	return fd, noBlockDevice, nil
}

// attachByHelper has the set-uid program fusermount3 mount, and pass the descriptor back.
func attachByHelper(dir, options string) (int, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "socket"), os.NewFile(uintptr(pair[1]), "socket")
	defer ours.Close()
	cmd := exec.Command(helper, "-o", options, "--", dir)
	cmd.ExtraFiles, cmd.Env = []*os.File{theirs}, append(os.Environ(), "_FUSE_COMMFD=3")
	if err := errors.Join(runHelper(cmd), theirs.Close()); err != nil {
		return 0, err
	}
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := unix.Recvmsg(pair[0], make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return 0, err
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:n]); len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) == 1 {
			return fds[0], nil
		}
	}
	return 0, errors.New(helper + " passed no descriptor")
}

func runHelper(cmd *exec.Cmd) error {
	cmd.Env = append(cmd.Environ(), "LC_ALL=C")
	out, err := cmd.CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w: %s", err, bytes.TrimSpace(out))
	}
	return nil
}
