// Package mountpoint has what the server of a mount shares with the commands that
// call it. It works on the mounted directory, and knows nothing of FUSE messages.
package mountpoint

import (
	"os/exec"

	"wsfs/internal/base/errcode"
)

// ErrBusy reports that programs are still using a mount.
var ErrBusy = errcode.New(errcode.MountBusy, "programs are still using it")

// FindProgram is exec.LookPath that also finds a basic program, such as sync, for a
// process that has no PATH.
func FindProgram(name string) (string, error) {
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	return exec.LookPath("/bin/" + name)
}
