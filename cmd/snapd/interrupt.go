package main

import (
	"context"
	"os"
	"slices"
	"sync"
	"time"
)

// After SIGINT or SIGTERM, a client command waits this long for each of these.
const (
	commandGrace = 2 * time.Second  // its own work to notice
	jobGrace     = 5 * time.Second  // a job that was sent SIGTERM
	sandboxGrace = 30 * time.Second // the daemon, to finish making and removing a run's sandbox
)

// watchdog ends a client command that has been interrupted and does not return.
// A context cannot stop a read or write of a pipe, a FIFO or a terminal.
type watchdog struct {
	mu    sync.Mutex
	steps []func()
}

// beforeExit adds a step that must be over before the process ends, such as
// restoring the terminal. Steps run newest first, while the command may be
// anywhere, so each must be safe to run twice.
func (w *watchdog) beforeExit(step func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.steps = append(w.steps, step)
}

// watch exits some time after ctx has ended. Usually the process is over by then.
func (w *watchdog) watch(ctx context.Context) {
	context.AfterFunc(ctx, func() {
		time.Sleep(commandGrace)
		w.mu.Lock()
		for _, step := range slices.Backward(w.steps) {
			step()
		}
		if len(w.steps) > 0 {
			time.Sleep(commandGrace) // the command may have waited for the same thing
		}
		go progress("interrupted") // stderr may be blocked too
		time.Sleep(commandGrace / 20)
		os.Exit(1)
	})
}

// outlast returns a context that ends grace after ctx does, or after this call if
// ctx has ended already.
func outlast(ctx context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	context.AfterFunc(ctx, func() { time.AfterFunc(grace, cancel) })
	return longer, cancel
}
