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

// Unmount is the function Unmount for the Device's own mount. It may wait until
// Close, so it must not keep that from being called.
//
// A child does that waiting, which no signal ends. If this process did, and were
// killed meanwhile, it would wait for itself for ever.
func (d *Device) Unmount(dir string, detach bool) error {
	// Somebody else may have unmounted it, and mounted something new.
	if !d.MountedOn(dir) {
		return nil
	} else if !d.onBlockDevice() {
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
	// A program that has just ended, or a child between fork and exec, holds on
	// to files for a moment.
	const patience = 2 * time.Second
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		switch err := unmount(); {
		case err == nil:
			return nil
		case !strings.HasSuffix(strings.TrimSuffix(err.Error(), "."), " busy"): // how the kernel and each helper put it
			return fmt.Errorf("unmount %s: %w", dir, err)
		case time.Since(start) > patience:
			return fmt.Errorf("unmount %s: %w: end them (`fuser -vm` lists them), or use --force", dir, mountpoint.ErrBusy)
		}
	}
}
