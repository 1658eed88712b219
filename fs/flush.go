package fs

import (
	"context"
	"errors"
	"os/exec"
	"time"

	"wsfs/internal/hostmount"
)

// flushPages has the kernel send the pages that programs wrote through mmap.
// Those wait for room in the journal like any write, so it calls sync while they
// do: that fails once the store has been away for too long, and ends the wait.
//
// A child does the waiting, since a process cannot exit while it waits for pages.
func flushPages(ctx context.Context, dir string, sync func(context.Context) error) error {
	cmd := exec.Command("sync", append([]string{"-f", dir}, hostmount.MappedFiles(dir)...)...)
	if cmd.Start() != nil {
		return nil // only the deadline is lost: a command's request flushes too
	}
	done := make(chan struct{})
	go func() {
		_ = cmd.Wait() // the commit that follows reports whatever is wrong
		close(done)
	}()
	for {
		select {
		case <-done:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(time.Second):
			// Without the lease the pages are refused, so they do not wait.
			if err := sync(ctx); err != nil && !errors.Is(err, ErrLeaseLost) {
				return err
			}
		}
	}
}
