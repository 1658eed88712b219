package sandbox

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// maxBackoff is the longest wait before a reminder that failed is tried again.
const maxBackoff = 15 * time.Minute

// backoff keeps a daemon that cannot do what a reminder asks, such as resume a VM from
// another kind of CPU, out of the way of the daemons that can.
type backoff struct {
	wait  time.Duration
	until time.Time
}

func (s *scheduler) checkRemindersSoon() {
	select {
	case s.lookNow <- struct{}{}:
	default:
	}
}

// followReminders acts on the reminders that are due: at once, and then once a lease.
func (s *scheduler) followReminders(ctx context.Context) {
	var backoffs map[record.Reminder]backoff
	for ticks := time.Tick(s.opts.Lease); ; {
		backoffs = s.followDue(ctx, backoffs)
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		case <-s.lookNow:
		}
	}
}

// followDue takes the reminders one at a time and in random order. That spreads a drained
// host's sandboxes over the daemons that look meanwhile.
func (s *scheduler) followDue(ctx context.Context, before map[record.Reminder]backoff) map[record.Reminder]backoff {
	now := time.Now()
	due, err := s.records.DueReminders(ctx)
	if err != nil {
		if ctx.Err() == nil {
			s.log.Warn("cannot look for paused sandboxes that have expired or are moving", "error", err)
		}
		return before
	}
	rand.Shuffle(len(due), func(i, j int) { due[i], due[j] = due[j], due[i] })
	backoffs := map[record.Reminder]backoff{}
	for _, reminder := range due {
		if now.Before(before[reminder].until) {
			backoffs[reminder] = before[reminder]
			continue
		}
		if v := s.registry.vm(reminder.Sandbox); v != nil && reminder.Watches(v.claim.Record()) {
			continue // and so does not wait for a checkpoint that it is making
		}
		err := s.withLock(ctx, reminder.Sandbox, func(ctx context.Context) error { return s.act(ctx, reminder) })
		if ctx.Err() != nil {
			break
		}
		if err != nil && !errors.Is(err, record.ErrTakenOver) {
			wait := min(max(2*before[reminder].wait, s.opts.Lease/2), maxBackoff)
			backoffs[reminder] = backoff{wait, now.Add(wait)}
			s.log.Warn("cannot resume a moving sandbox, recover a lost one or remove an expired one; trying again later", "sandbox", reminder.Sandbox, "error", err)
		}
	}
	return backoffs
}

// withLock is registry.withLock that returns as soon as ctx ends, so that a change which is stuck
// does not hold up the pauses of a shutdown.
func (s *scheduler) withLock(ctx context.Context, name string, do func(context.Context) error) error {
	done := make(chan error, 1)
	s.tasks.others.Go(func() { done <- s.registry.withLock(ctx, name, do) })
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// act does what the sandbox's record calls for, and drops a reminder that is of no more use.
// It leaves that of a sandbox which it resumes to the next look.
func (s *scheduler) act(ctx context.Context, reminder record.Reminder) error {
	r, err := s.records.Current(ctx, reminder.Sandbox)
	if err == nil {
		err = s.recovery.checkSwept(r)
	}
	switch {
	case err != nil || r.Moving && r.Lease != nil:
		return err
	case r.Moving && !r.Expired():
		return s.pickUp(ctx, r)
	case reminder.Watches(r) && r.State == model.Lost && r.Orphaned && r.Lease == nil:
		return s.recover(ctx, r)
	case reminder.Watches(r):
		return nil
	case r.State == model.Running && reminder.Due.Unix() >= r.Changed.Unix() && time.Since(reminder.Due) < s.opts.Lease:
		return nil // a drain's pause may be about to be recorded
	}
	if keep, err := s.expire(ctx, r, reminder.Due); keep || err != nil {
		return err
	}
	return s.records.DropReminder(ctx, reminder)
}

// pickUp resumes a moving sandbox. Its claim fails if the record has changed since it was
// read, as when a user's pause has cancelled the move.
func (s *scheduler) pickUp(ctx context.Context, r record.Record) error {
	err := s.lifecycle.resume(ctx, r, nil)
	if errors.Is(err, record.ErrTakenOver) || errors.Is(err, ErrDraining) {
		return nil // it is another daemon's
	}
	return s.lifecycle.audited("pick-up", r, err)
}

// recover lets a sandbox go on here whose host has died.
func (s *scheduler) recover(ctx context.Context, r record.Record) error {
	err := s.lifecycle.recoverOrphan(ctx, r)
	if errors.Is(err, record.ErrTakenOver) || errors.Is(err, ErrDraining) {
		return nil // it is another daemon's
	}
	return s.lifecycle.audited("recover", r, err)
}

// expire removes a sandbox that has been paused for too long, and reports whether the
// reminder is still needed.
func (s *scheduler) expire(ctx context.Context, r record.Record, due time.Time) (keep bool, err error) {
	switch {
	case r.ExpirePaused == 0:
		return false, nil
	case r.Lease != nil && r.State == model.Running:
		// A reminder from this run is for a pause that may be about to be recorded.
		return due.Unix() >= r.Expiry().Unix() && time.Since(due) < time.Hour, nil
	case r.Lease != nil:
		return true, nil // it may fail to resume
	case !r.ExpiresIn(r.State) && r.State != model.Removing:
		return false, nil
	case r.State != model.Removing && !r.Expired():
		return r.Expiry().Unix() == due.Unix(), s.records.RemindOfExpiry(ctx, r, r.Changed)
	}
	s.log.Info("removing a paused sandbox that has expired", "sandbox", r.Name)
	reason := fmt.Sprintf("it was paused for longer than its --expire-paused of %v", r.ExpirePaused.Duration())
	return false, s.lifecycle.audited("expire", r, s.lifecycle.removeStored(ctx, r, removal{reason: reason}))
}
