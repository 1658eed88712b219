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

// handOverLimit is how long after a drain's pause a call waits for the drained
// daemon to release the workspace, which it does after it has written the record.
const handOverLimit = 10 * time.Second

var (
	errDraining = errcode.Errorf(errcode.Unavailable, "this daemon is drained, and brings up no sandbox; ask another, or run `snapd drain --undo`")

	errStoreSilent = errors.New("the store does not answer")
)

// Draining reports whether the daemon refuses to bring sandboxes up.
func (m *Manager) Draining() bool { return m.draining.Load() }

// Running returns how many sandboxes run here.
func (m *Manager) Running() int { return len(m.running()) }

// Ready returns why callers had better ask another daemon. It makes no request,
// and its errors name nothing.
func (m *Manager) Ready() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.closing:
		return errShutdown
	case m.Draining():
		return errDraining
	case time.Since(m.answered) > 2*m.opts.Lease: // the notes are listed once a lease
		return errStoreSilent
	}
	return nil
}

func (m *Manager) storeAnswered() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.answered = time.Now()
}

// Drain stops bringing sandboxes up, and pauses those that run here as moving, for
// any daemon that is not drained to resume. It returns their names. One that
// cannot be paused runs on, and is named in the error.
func (m *Manager) Drain() (paused []string, err error) {
	m.draining.Store(true)
	var mu sync.Mutex
	err = m.eachVM(func(v *vm) error {
		return v.inTurn(func(ctx context.Context) error {
			if !m.Draining() {
				return fmt.Errorf("sandbox %s runs on, since the drain was undone", v.name)
			}
			err := m.audited("drain", v.claim.record(), v.move(ctx))
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				paused = append(paused, v.name)
			}
			return err
		})
	})
	slices.Sort(paused)
	return paused, err
}

// Undrain lets the daemon bring sandboxes up again, first of all the moving ones
// that no other has taken.
func (m *Manager) Undrain() {
	m.draining.Store(false)
	select {
	case m.lookNow <- struct{}{}:
	default:
	}
}

func (v *vm) move(ctx context.Context) error {
	// Whoever lets a paused sandbox expire before a daemon is sure to have looked
	// does not want it back.
	r := v.claim.record()
	v.claim.moving.Store(r.ExpirePausedSeconds == 0 || seconds(r.ExpirePausedSeconds) >= v.m.opts.Lease)
	defer v.claim.moving.Store(false)
	err := v.pause(ctx)
	if r = v.claim.record(); r.Moving {
		// The note that the pause left is gone if the record took a lease to write.
		if failed := v.m.note(ctx, r.Name, r.Changed); failed != nil {
			v.log.Warn("cannot renew the note of a moving sandbox", "error", failed)
		}
	}
	return err
}

// pickUp resumes a moving sandbox, unless its record has changed since it was read
// as r: a user's pause may have called the move off.
func (m *Manager) pickUp(ctx context.Context, r record) error {
	err := m.resume(ctx, r)
	if errors.Is(err, errTakenOver) || errors.Is(err, errDraining) {
		return nil // it is another daemon's
	}
	return m.audited("pick-up", r, err)
}

// awaitHandOver reports, after a short wait, whether a resume of r that failed with
// err is worth another try.
func awaitHandOver(ctx context.Context, r record, err error) bool {
	if !r.Moving || errcode.Of(err) != errcode.Busy || time.Since(r.Changed).Abs() > handOverLimit {
		return false
	}
	select {
	case <-time.After(100 * time.Millisecond):
		return true
	case <-ctx.Done():
		return false
	}
}
