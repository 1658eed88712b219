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
	_ = m.commandOn(ctx, eventSocket, func(q *monitor) error {
		for {
			// An event that overtakes the answer may have outdated it.
			seen := q.events
			stalled, err := isStalled(q)
			if stalled {
				time.Sleep(retryGap)
				_ = m.command(ctx, continueIfStalled) // the next round tries again
			} else if err == nil && q.events == seen {
				err = q.awaitEvent()
			}
			if err != nil {
				return err
			}
		}
	})
}

func isStalled(q *monitor) (bool, error) {
	var vm struct{ Status string }
	err := q.run("query-status", nil, &vm)
	return vm.Status == "io-error", err
}

// continueIfStalled cannot disturb a Save, because each holds the socket for
// commands from start to end, and a VM that has been saved is in another state.
func continueIfStalled(q *monitor) error {
	if stalled, err := isStalled(q); !stalled {
		return err
	}
	return q.run("cont", nil, nil)
}
