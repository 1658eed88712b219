package qemu

import (
	"context"
	"time"
)

const (
	// eventSocket is a second QMP socket, since each accepts only one connection at a time.
	eventSocket = "events.sock"

	retryGap = time.Second
)

// retryFailedWrites runs until QEMU exits. When the host fails a write to the root disk, as it does
// when its own disk is full, QEMU stops the VM and keeps the write pending. This function continues
// the VM, so that it retries until the write succeeds. Passing the error to the guest would lose
// data that its programs believe is written.
func (m *machine) retryFailedWrites() {
	ctx := context.Background() // every call ends when QEMU exits
	_ = m.commandOn(ctx, eventSocket, func(q *qmpConn) error {
		for {
			// If an event arrives before the reply, the reply may be out of date.
			seen := q.events
			stalled, err := isStalled(q)
			if stalled {
				time.Sleep(retryGap)
				_ = m.command(ctx, m.continueIfStalled) // the next round tries again
			} else if err == nil && q.events == seen {
				err = q.awaitEvent()
			}
			if err != nil {
				return err
			}
		}
	})
}

func isStalled(q *qmpConn) (bool, error) {
	var vm struct{ Status string }
	err := q.run("query-status", nil, &vm)
	return vm.Status == "io-error", err
}

// continueIfStalled cannot disturb a Save. Each occupies the command socket from start to end, and
// a VM that was saved while it was stalled stays as it is.
func (m *machine) continueIfStalled(q *qmpConn) error {
	if stalled, err := isStalled(q); !stalled || m.saved.Load() {
		return err
	}
	return q.run("cont", nil, nil)
}
