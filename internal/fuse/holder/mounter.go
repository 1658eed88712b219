package holder

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/device"
)

// Mount is device.MountDetached for any user. Without the right to mount, it has program, which
// calls Main, do that in a new user namespace. That process then ends, and its copy of this host's
// mounts with it.
func Mount(program string) (connection, root int, err error) {
	connection, root, err = device.MountDetached()
	if pathError := new(*os.PathError); errors.As(err, pathError) {
		return 0, 0, fmt.Errorf("%w: load the module fuse and let this user open the device, or give the container `--device /dev/fuse`", err)
	} else if !errors.Is(err, unix.EPERM) {
		return connection, root, err
	}
	if connection, root, err = mountInUserNamespace(program); err != nil {
		return 0, 0, fmt.Errorf("cannot mount in a user namespace (%w): allow this user such namespaces, or run with the capability SYS_ADMIN", err)
	}
	return connection, root, nil
}

// InUserNamespace has a process start in a new user namespace, as the same user with the same groups.
func InUserNamespace(attributes *syscall.SysProcAttr) {
	attributes.Cloneflags |= unix.CLONE_NEWUSER
	attributes.UidMappings = []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}}
	attributes.GidMappings = []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}}
}

func mountInUserNamespace(program string) (connection, root int, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, socketType, 0)
	if err != nil {
		return 0, 0, os.NewSyscallError("socketpair", err)
	}
	defer closeAll(pair[0])
	theirs := os.NewFile(uintptr(pair[1]), "socket")
	cmd := &exec.Cmd{Path: program, Args: []string{mounterName}, Env: []string{}, ExtraFiles: []*os.File{theirs}}
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS, AmbientCaps: []uintptr{unix.CAP_SYS_ADMIN}}
	InUserNamespace(cmd.SysProcAttr)
	out, err := cmd.CombinedOutput()
	_ = theirs.Close() // nothing was written
	if err != nil && len(out) > 0 {
		err = errors.New(string(bytes.TrimSpace(out)))
	}
	var fds [2]int
	if err == nil {
		err = receive(pair[0], make([]byte, 1), fds[:])
	}
	return fds[0], fds[1], err
}

func mountForParent() error {
	const parentFD = 3
	connection, root, err := device.MountDetached()
	if err != nil {
		return err
	}
	return send(parentFD, []byte{0}, []int{connection, root})
}
