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

// leaveLimit is how long an upgrade waits for pauses and the like that are under way.
const leaveLimit = time.Minute

// successor returns the program that is now where this one was started from, if it runs.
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

// leave ends the daemon's work, but not its VMs. To them it is like a crash, but
// nothing is left half done.
func (d *service) leave(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, leaveLimit)
	defer cancel()
	var leaving sync.WaitGroup
	for _, n := range d.namespaces {
		leaving.Go(func() { n.Manager.Leave(ctx) })
	}
	leaving.Wait()
}

// become replaces this process by a program that adopts its VMs. If ctx ends first
// it returns nil, and the daemon must be stopped: the program would not know that
// this was asked for.
func (d *service) become(ctx context.Context, program string) error {
	d.leave(ctx)
	// Short calls get their replies. Streams are cut, and their jobs go on.
	replies, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if _ = d.server.Shutdown(replies); ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("run %s; the VMs wait for the next daemon: %w", program, syscall.Exec(program, os.Args, os.Environ()))
}
