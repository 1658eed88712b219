package device

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"wsfs/internal/base/mountpoint"

	"golang.org/x/sys/unix"
)

// Unmount removes the mount on dir. With detach it does so even while programs
// use it, and otherwise fails with mountpoint.ErrBusy. The process that serves the mount
// must use Device.Unmount instead, once it has called Serve.
func Unmount(dir string, detach bool) error {
	if os.Geteuid() != 0 {
		args := "-u"
		if detach {
			args = "-uz"
		}
		return retryWhileBusy(dir, func() error { return runHelper(exec.Command(helper, args, "--", dir)) })
	}
	flags := unix.UMOUNT_NOFOLLOW
	if detach {
		flags |= unix.MNT_DETACH
	}
	return retryWhileBusy(dir, func() error { return unix.Unmount(dir, flags) })
}

// Unmount is the function Unmount for the Device's own mount. It may block until Close, so
// the caller must not keep Close from being called.
//
// A child process does the waiting, because no signal can end it. If this process were
// killed in that wait, it would wait for its own answer for ever.
func (d *Device) Unmount(dir string, detach bool) error {
	// Somebody else may have unmounted it, and mounted something new.
	if !d.MountedOn(dir) {
		return nil
	}
	if !d.onBlockDevice() {
		return Unmount(dir, detach)
	}
	program, err := mountpoint.FindProgram("umount")
	if err != nil {
		return fmt.Errorf("unmount %s: %w", dir, err)
	}
	args := "-cin" // take dir as it is, run no helper, and leave /etc/mtab alone
	if detach {
		args += "l"
	}
	return retryWhileBusy(dir, func() error { return runHelper(exec.Command(program, args, dir)) })
}

func retryWhileBusy(dir string, unmount func() error) error {
	// A program that has just ended, or a child between fork and exec, keeps
	// its files open for a moment.
	const patience = 2 * time.Second
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		switch err := unmount(); {
		case err == nil:
			return nil
		case !strings.HasSuffix(strings.TrimSuffix(err.Error(), "."), " busy"): // the text of EBUSY, and of each helper
			return fmt.Errorf("unmount %s: %w", dir, err)
		case time.Since(start) > patience:
			return fmt.Errorf("unmount %s: %w: end them (`fuser -vm` lists them), or use --force", dir, mountpoint.ErrBusy)
		}
	}
}
