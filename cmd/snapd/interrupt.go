package main

import (
	"context"
	"time"

	"wsfs/client"
	"wsfs/internal/cli"
)

// Most commands have cli.DefaultStopLimit to end after SIGINT or SIGTERM. These limits are for
// commands that must first end a job or remove a sandbox.
const (
	jobGrace     = 5 * time.Second  // for a job that was sent SIGTERM
	sandboxGrace = 30 * time.Second // for the daemon to create, or to remove, the sandbox of a run
)

// finishFirst runs a request, and after an interrupt lets it continue for up to sandboxGrace.
func finishFirst(ctx context.Context, request func(context.Context) error) error {
	defer cli.FinishFirst()()
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(sandboxGrace, cancel) })()
	return request(longer)
}

// followUntil runs follow, but returns early if ctx ends. follow may then still be running, blocked
// on a pipe or terminal that nobody reads.
func followUntil(ctx context.Context, follow func() (client.Job, error)) (client.Job, error) {
	defer cli.FinishFirst()() // the caller decides what a signal means
	var job client.Job
	ended := make(chan error, 1)
	go func() {
		var err error
		job, err = follow()
		ended <- err
	}()
	select {
	case err := <-ended:
		return job, err
	case <-ctx.Done():
		return client.Job{}, context.Cause(ctx)
	}
}
