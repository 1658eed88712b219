package sandbox

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
)

const (
	// duePrefix holds notes: an empty object SECOND.NAME for each paused sandbox
	// that expires or is moving, so that one short listing finds those that are due.
	// The record decides; a note only says when to look at it.
	duePrefix = "due/"

	// maxSetback is the longest wait before a note that failed is tried again.
	maxSetback = 15 * time.Minute
)

func (m *Manager) noteKey(name string, due time.Time) string {
	return m.store.Key(fmt.Sprintf("%s%d.%s", duePrefix, due.Unix(), name))
}

func (m *Manager) note(ctx context.Context, name string, due time.Time) error {
	_, err := m.store.Objects().Put(ctx, m.noteKey(name, due), nil, objstore.Condition{})
	return err
}

func (r *record) expiry(paused time.Time) time.Time {
	return paused.Add(seconds(r.ExpirePausedSeconds))
}

func (r *record) expired() bool {
	return r.ExpirePausedSeconds > 0 && !time.Now().Before(r.expiry(r.Changed))
}

// planExpiry comes before a sandbox is recorded as paused.
func (m *Manager) planExpiry(ctx context.Context, r record, paused time.Time) error {
	if r.ExpirePausedSeconds == 0 {
		return nil
	}
	if err := m.note(ctx, r.Name, r.expiry(paused)); err != nil {
		return fmt.Errorf("note when it expires: %w", err)
	}
	return nil
}

// setback keeps a daemon that cannot do what a note asks, such as resume a VM from
// another kind of CPU, out of the way of those that can.
type setback struct {
	wait  time.Duration
	until time.Time
}

// followNotes acts on the notes that are due: at once, and then once a lease.
func (m *Manager) followNotes(ctx context.Context) {
	var setbacks map[string]setback
	for ticks := time.Tick(m.opts.Lease); ; {
		setbacks = m.followDue(ctx, setbacks)
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		case <-m.lookNow:
		}
	}
}

// followDue takes the notes one at a time and in an order of its own, which spreads
// a drained host's sandboxes over the daemons that look meanwhile.
func (m *Manager) followDue(ctx context.Context, before map[string]setback) map[string]setback {
	prefix, now := m.store.Key(duePrefix), time.Now()
	notes, err := m.store.Objects().List(objstore.Before(ctx, m.noteKey("", now.Add(time.Second))), prefix)
	if err != nil {
		if ctx.Err() == nil {
			m.log.Warn("cannot look for paused sandboxes that have expired or are moving", "error", err)
		}
		return before
	}
	m.storeAnswered()
	setbacks := map[string]setback{}
	for _, i := range rand.Perm(len(notes)) {
		key := notes[i].Key
		second, name, _ := strings.Cut(strings.TrimPrefix(key, prefix), ".")
		due, _ := strconv.ParseInt(second, 10, 64)
		if now.Unix() < due {
			continue
		} else if now.Before(before[key].until) {
			setbacks[key] = before[key]
			continue
		}
		if err := m.followNote(ctx, key, name, time.Unix(due, 0)); ctx.Err() != nil {
			break
		} else if err != nil {
			wait := min(max(2*before[key].wait, m.opts.Lease/2), maxSetback)
			setbacks[key] = setback{wait, now.Add(wait)}
			m.log.Warn("cannot resume a moving sandbox, or remove an expired one; trying again later", "sandbox", name, "error", err)
		}
	}
	return setbacks
}

// followNote does not wait when ctx ends, so that a resume which is stuck holds up
// no shutdown's pauses.
func (m *Manager) followNote(ctx context.Context, key, name string, due time.Time) error {
	done := make(chan error, 1)
	m.watches.Go(func() {
		done <- m.change(ctx, name, func(ctx context.Context) error { return m.actOnNote(ctx, key, name, due) })
	})
	select {
	case err := <-done:
		if errors.Is(err, errTakenOver) {
			return nil
		}
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// actOnNote leaves the note of a sandbox that it resumes to the next look.
func (m *Manager) actOnNote(ctx context.Context, key, name string, due time.Time) error {
	r, err := m.current(ctx, name)
	if err == nil {
		err = m.swept(r)
	}
	switch {
	case err != nil || r.Moving && r.Lease != nil:
		return err
	case r.Moving && !r.expired():
		return m.pickUp(ctx, r)
	case r.State == client.Running && due.Unix() >= r.Changed.Unix() && time.Since(due) < m.opts.Lease:
		return nil // a drain's pause may be about to be recorded
	}
	if keep, err := m.expire(ctx, r, due); keep || err != nil {
		return err
	}
	return m.store.Objects().Delete(ctx, key)
}

// expire removes a sandbox that has been paused for too long, and reports whether
// the note is still needed.
func (m *Manager) expire(ctx context.Context, r record, due time.Time) (keep bool, err error) {
	switch {
	case r.ExpirePausedSeconds == 0:
		return false, nil
	case r.Lease != nil && r.State == client.Running:
		// A note from this run is for a pause that may be about to be recorded.
		return due.Unix() >= r.expiry(r.Changed).Unix() && time.Since(due) < time.Hour, nil
	case r.Lease != nil:
		return true, nil // it may fail to resume
	case r.State != client.Paused && r.State != client.Removing:
		return false, nil
	case r.State == client.Paused && !r.expired():
		return r.expiry(r.Changed).Unix() == due.Unix(), m.planExpiry(ctx, r, r.Changed)
	}
	m.log.Info("removing a paused sandbox that has expired", "sandbox", r.Name)
	reason := fmt.Sprintf("it was paused for longer than its --expire-paused of %v", seconds(r.ExpirePausedSeconds))
	return false, m.audited("expire", r, m.removeStored(ctx, r, removal{reason: reason}))
}
