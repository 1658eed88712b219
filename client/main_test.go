package client_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// TestMain gives the examples a daemon of their own, on a directory store.
func TestMain(m *testing.M) {
	runtime.LockOSThread() // the daemon's death signal follows this thread
	if err := errors.Join(withDaemon(m), testenv.Cleanup()); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func withDaemon(m *testing.M) error {
	flag.Parse()
	if testing.Short() {
		return nil // the examples need VMs
	}
	if _, err := exec.LookPath("qemu-system-x86_64"); err != nil && !testenv.InCI() {
		fmt.Fprintln(os.Stderr, "skipping the examples:", err)
		return nil
	}
	dir := must(os.MkdirTemp("", "wsfs-"))
	defer func() { _ = os.RemoveAll(dir) }()
	defer must(testenv.WatchMonitors(dir))()
	must(testenv.Build("snapd-guest"))
	must(0, os.Setenv("SNAPD_API_KEY", rand.Text()))

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	daemon := exec.CommandContext(ctx, must(testenv.Build("snapd")), "serve", "--json", "--listen", "127.0.0.1:0")
	env := testenv.Env{Config: objstore.Config{URL: filepath.Join(dir, "store")}}
	own := []string{"WSFS_STATE_DIR=" + filepath.Join(dir, "state"), "WSFS_NAMESPACE=", "SNAPD_DEFAULT_IMAGE=busybox:host"}
	daemon.Env, daemon.Stderr = slices.Concat(os.Environ(), env.Vars(), own), os.Stderr
	daemon.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	stdout := must(daemon.StdoutPipe())
	must(0, daemon.Start())
	defer func() {
		cancel()
		_ = daemon.Wait() // it was killed
	}()

	var ready struct{ URL string }
	if err := json.NewDecoder(stdout).Decode(&ready); err != nil {
		return fmt.Errorf("the daemon did not start: %w", err)
	}
	must(0, os.Setenv("SNAPD_URL", ready.URL))
	if m.Run() != 0 {
		return errors.New("an example failed")
	}
	return nil
}
