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

// become replaces this process by a program that adopts its VMs, and returns only
// if that fails. To the VMs it is like a crash, but nothing is left half done.
func (d *service) become(ctx context.Context, program string) error {
	ctx, cancel := context.WithTimeout(ctx, leaveLimit)
	defer cancel()
	var leaving sync.WaitGroup
	for _, n := range d.namespaces {
		leaving.Go(func() { n.Manager.Leave(ctx) })
	}
	leaving.Wait()
	// Short calls get their replies. Streams are cut, and their jobs go on.
	ctx, cancel = context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = d.server.Shutdown(ctx)
	return fmt.Errorf("run %s; the VMs wait for the next daemon: %w", program, syscall.Exec(program, os.Args, os.Environ()))
}
