package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"wsfs/internal/base/errcode"
)

// ErrDraining reports that a call would bring a sandbox up on a daemon that is drained. The
// call has changed nothing.
var ErrDraining = errcode.New(errcode.Unavailable, "this daemon is drained, and brings up no sandbox; ask another, or run `snapd drain --undo`")

var errStoreSilent = errors.New("the store does not answer")

// Draining reports whether the daemon refuses to bring sandboxes up.
func (m *Manager) Draining() bool { return m.registry.draining.Load() }

// Running returns how many sandboxes run here.
func (m *Manager) Running() int { return len(m.registry.all()) }

// Ready returns why callers had better ask another daemon. It makes no request to the store,
// and its errors hold no names. It needs StartScheduler, whose requests show that the store
// answers.
func (m *Manager) Ready() error {
	switch {
	case m.registry.isClosed():
		return errShutdown
	case m.Draining():
		return ErrDraining
	case time.Since(m.records.LastAnswer()) > 2*m.opts.Lease: // the reminders are listed once a lease
		return errStoreSilent
	}
	return nil
}

// Drain stops bringing sandboxes up. It pauses those that run here as moving, for any daemon
// that is not drained to resume, and returns their names. A sandbox that cannot be paused
// runs on, and the error names it.
func (m *Manager) Drain() (paused []string, err error) {
	m.registry.draining.Store(true)
	var mu sync.Mutex
	err = m.registry.eachVM(func(v *vm) error {
		return v.withLock(func(ctx context.Context) error {
			if !m.Draining() {
				return fmt.Errorf("sandbox %s runs on, since the drain was undone", v.name)
			}
			if err := m.lifecycle.audited("drain", v.claim.Record(), v.move(ctx)); err != nil {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			paused = append(paused, v.name)
			return nil
		})
	})
	slices.Sort(paused)
	return paused, err
}

// Undrain lets the daemon bring sandboxes up again. It begins with the moving ones that no
// other daemon has taken.
func (m *Manager) Undrain() {
	m.registry.draining.Store(false)
	m.scheduler.checkRemindersSoon()
}

// move pauses the sandbox for another daemon to resume.
func (v *vm) move(ctx context.Context) error {
	// A sandbox that expires sooner than the other daemons look is not wanted back.
	if expiry := v.claim.Record().ExpirePaused.Duration(); expiry == 0 || expiry >= v.opts.Lease {
		v.activity.enter(moving)
		defer v.serveIfStillHere()
	}
	err := v.pause(ctx)
	if r := v.claim.Record(); r.Moving {
		// If the record took longer than a lease to write, a daemon has dropped the first reminder.
		if err := v.records.Remind(ctx, r.Name, r.Changed); err != nil {
			v.log.Warn("cannot renew the reminder of a moving sandbox", "error", err)
		}
	}
	return err
}
