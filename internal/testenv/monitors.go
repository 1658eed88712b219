package testenv

import (
	_ "embed"
	"os/exec"
	"path/filepath"
	"syscall"
)

// endMonitors is a script so that the Python tests can run it too.
//
//go:embed end-monitors.sh
var endMonitors string

// WatchMonitors has the processes that work beneath dir, as a daemon's VMs do in
// its state directory, killed when end is called or this process dies.
func WatchMonitors(dir string) (end func(), err error) {
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return nil, err
	}
	cmd := exec.Command("sh", "-c", endMonitors, "end-monitors", dir)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true} // beyond the reach of Ctrl-C
	lifeline, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return func() { _, _ = lifeline.Close(), cmd.Wait() }, nil
}
