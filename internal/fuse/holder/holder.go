// Package holder lets a detached FUSE mount outlive the daemon that serves it.
//
// A holder is a small process that keeps the mount's connection open, and hands it to each daemon
// that calls at its socket. No request passes through it. It does not keep the mount itself, so it
// ends when the last daemon and the last program that use the mount have gone.
//
// Unlike a keeper it is not the server's parent, and the next daemon may be a later release.
package holder

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/device"
)

// The names under which a program that calls Main is started.
const (
	Name        = "snapd-holder"
	mounterName = "snapd-mounter"
)

const (
	// A holder's descriptors. The held files follow, with /dev/fuse first.
	listenerFD, linkFD, firstHeldFD = 3, 4, 5

	// A greeting is the version of all that is held, and then the holder's process ID.
	version, greetingSize = 1, 5

	// releaseGap is how often a holder with no daemon looks for programs that have been killed.
	releaseGap = 250 * time.Millisecond
)

// Files is what a holder keeps open: those of a device.Device, and then one of the server's own.
type Files [device.DetachedFiles + 1]int

// Main does the work of a process that this package has started, and exits. In any other process
// it returns at once.
func Main() {
	var err error
	switch {
	case os.Args[0] == Name && len(os.Args) == 2:
		err = hold(os.Args[1])
	case os.Args[0] == mounterName:
		err = mountForParent()
	default:
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func hold(socket string) error {
	// A signal to all of a service's processes must not cut off VMs that are still being paused.
	signal.Ignore(unix.SIGTERM, unix.SIGINT, unix.SIGHUP)
	_ = os.WriteFile("/proc/self/comm", []byte(Name), 0) // only for ps
	var files Files
	for i := range files {
		files[i] = firstHeldFD + i
	}
	dev, err := device.AdoptDetached([device.DetachedFiles]int(files[:]))
	if err != nil {
		return err
	}
	_, _ = unix.Write(linkFD, []byte{version}) // the daemon that waits for this may have died
	// The link is a connection to the daemon that serves the mount, or -1. Nothing is read from it.
	for link := linkFD; ; {
		// Each request wakes whoever polls the mount. A daemon hangs up when that ends.
		mount, timeout := -1, -1
		if link < 0 {
			dev.ReleaseKilled()
			mount, timeout = firstHeldFD, int(releaseGap.Milliseconds())
		}
		polled := []unix.PollFd{{Fd: int32(mount)}, {Fd: int32(link)}, {Fd: listenerFD, Events: unix.POLLIN}}
		switch _, err := unix.Poll(polled, timeout); {
		case err != nil: // a signal, or a lack of memory; to give up would end every VM
		case polled[0].Revents != 0: // the mount has ended
			return os.Remove(socket)
		case polled[1].Revents != 0:
			_, link = unix.Close(link), -1
		case polled[2].Revents != 0:
			if next, err := greet(files); err != nil {
				time.Sleep(releaseGap)
			} else {
				_, link = unix.Close(link), next
			}
		}
	}
}

// greet accepts a daemon of this user's, and sends it the files.
func greet(files Files) (link int, err error) {
	link, _, err = unix.Accept4(listenerFD, unix.SOCK_CLOEXEC)
	if err != nil {
		return 0, err
	}
	peer, err := unix.GetsockoptUcred(link, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err == nil && int(peer.Uid) != os.Geteuid() {
		err = unix.EPERM
	}
	if err == nil {
		err = send(link, binary.BigEndian.AppendUint32([]byte{version}, uint32(os.Getpid())), files[:])
	}
	if err != nil {
		return 0, errors.Join(err, unix.Close(link))
	}
	return link, nil
}
