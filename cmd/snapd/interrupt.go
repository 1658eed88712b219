package main

import (
	"context"
	"time"

	"wsfs/client"
	"wsfs/internal/cli"
)

// Most commands have cli.DefaultStopLimit to end after SIGINT or SIGTERM. These
// are for those that have a job or a sandbox to see to first.
const (
	jobGrace     = 5 * time.Second  // for a job that was sent SIGTERM
	sandboxGrace = 30 * time.Second // for the daemon to create, or to remove, the sandbox of a run
)

// finishFirst runs a request that an interrupt cancels only after sandboxGrace.
func finishFirst(ctx context.Context, request func(context.Context) error) error {
	defer cli.FinishFirst()()
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(sandboxGrace, cancel) })()
	return request(longer)
}

// followUntil returns what follow does, but no later than ctx ends. It may leave
// follow behind, blocked on a pipe or terminal that nobody reads.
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
