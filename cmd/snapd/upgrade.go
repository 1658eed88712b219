package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"
)

// leaveLimit is how long an upgrade waits for pauses and other changes of state in progress.
const leaveLimit = time.Minute

// successor returns the path that this program was started from, after checking that the program
// now there can run.
func successor(ctx context.Context) (string, error) {
	path, err := exec.LookPath(os.Args[0])
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, leaveLimit)
	defer cancel()
	if out, err := exec.CommandContext(ctx, path, "--version").CombinedOutput(); err != nil {
		return "", fmt.Errorf("%s --version: %w: %s", path, err, strings.TrimSpace(string(out)))
	}
	return path, nil
}

// leave stops the daemon's work, but leaves its VMs running. To them it looks like a crash, except
// that no operation is left half done.
func (d *service) leave(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, leaveLimit)
	defer cancel()
	d.reloader.stop()
	defer d.reloader.awaitClosed(ctx)
	var leaving sync.WaitGroup
	for _, n := range d.namespaces {
		leaving.Go(func() { n.Manager.Leave(ctx) })
	}
	leaving.Wait()
}

// become replaces this process with program, which adopts its VMs. If ctx ends first, it returns
// nil and the caller must stop the daemon, because the new program would not know that a stop was
// requested.
func (d *service) become(ctx context.Context, program string) error {
	d.leave(ctx)
	// Give short calls time to get their replies. Streams are cut, and their jobs keep running.
	replies, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = d.server.Shutdown(replies)
	if ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("run %s; the VMs wait for the next daemon: %w", program, syscall.Exec(program, os.Args, os.Environ()))
}
