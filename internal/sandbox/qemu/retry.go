package qemu

import (
	"context"
	"time"
)

const (
	// eventSocket is a second QMP socket, since each takes one connection at a time.
	eventSocket = "events.sock"

	retryGap = time.Second
)

// retryFailedWrites runs until the monitor has ended. When the host refuses a write
// to the root disk, as it does when its own disk is full, QEMU stops the VM and
// keeps the write. This lets the VM try again until the write succeeds. Passing the
// error on instead would lose data that the guest's programs believe written.
func (m *machine) retryFailedWrites() {
	ctx := context.Background() // every call ends with the monitor
	stops := make(chan struct{}, 1)
	go func() {
		defer close(stops)
		_ = m.commandOn(ctx, eventSocket, func(q *monitor) error {
			// The VM may have stopped before this connection was made.
			for {
				select {
				case stops <- struct{}{}:
				default:
				}
				if err := q.awaitEvent("STOP"); err != nil {
					return err
				}
			}
		})
	}()
	for range stops {
		for done := false; !done; {
			select {
			case <-m.Exited():
				return
			case <-time.After(retryGap):
				done = m.command(ctx, continueAfterIOError) == nil
			}
		}
	}
}

// continueAfterIOError cannot disturb a Save, because each holds the socket for
// commands from start to end, and a VM that has been saved is in another state.
func continueAfterIOError(q *monitor) error {
	var vm struct{ Status string }
	if err := q.run("query-status", nil, &vm); err != nil || vm.Status != "io-error" {
		return err
	}
	return q.run("cont", nil, nil)
}
