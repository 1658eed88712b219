package testenv

import (
	"bytes"
	_ "embed"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/storage/objstore"
)

// endMonitors is a script so that the Python tests can run it too.
//
//go:embed end-monitors.sh
var endMonitors string

// WatchMonitors makes sure that a daemon's VMs end with the test. When end is called
// or this process dies, a script kills the processes whose working directory is
// beneath dir, the daemon's state directory.
func WatchMonitors(dir string) (end func(), err error) {
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return nil, err
	}
	cmd := exec.Command("sh", "-c", endMonitors, "end-monitors", dir)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true} // so that Ctrl-C does not reach it
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return func() { _, _ = stdin.Close(), cmd.Wait() }, nil
}

// Monitors returns the processes whose working directory is beneath a daemon's
// state directory, as that of a monitor is.
func Monitors(stateDir string) (pids []int) {
	links, _ := filepath.Glob("/proc/[0-9]*/cwd") // the pattern is valid
	for _, link := range links {
		dir, _ := os.Readlink(link) // the process may have ended
		if pid, err := strconv.Atoi(strings.Split(link, "/")[2]); err == nil && strings.HasPrefix(dir, stateDir+"/") {
			pids = append(pids, pid)
		}
	}
	return pids
}

// CheckNothingRemains checks that a daemon has left no VM on its host, and no
// lease in the store.
func CheckNothingRemains(t testing.TB, env *Env, stateDir string) {
	t.Helper()
	if pids := Monitors(stateDir); len(pids) > 0 {
		t.Fatalf("monitors are left: %v", pids)
	}
	if files, err := filepath.Glob(stateDir + "/vms/*/*/*/*"); len(files) > 0 || err != nil {
		t.Fatalf("VM files are left: %q, %v", files, err)
	}
	objects, checked := env.Open(t), 0
	for _, prefix := range []string{"ns/default/heads/", "ns/default/sandboxes/"} {
		list, err := objects.List(t.Context(), prefix)
		if err != nil {
			t.Fatal(err)
		}
		for _, info := range list {
			data, _, err := objects.Get(t.Context(), info.Key, objstore.Range{})
			if err != nil || bytes.Contains(data, []byte(`"lease":{`)) {
				t.Fatalf("%s is still leased: %q, %v", info.Key, data, err)
			}
			checked++
		}
	}
	if checked < 2 {
		t.Fatal("found no heads and records to check")
	}
}
