package sandbox

import (
	"cmp"
	"context"
	"errors"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/keylock"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

const (
	// maxStaleReads is how often a change starts again because another daemon has written
	// the record between its read and its claim.
	maxStaleReads = 8

	// handOverLimit is how long after a drain's pause a call waits for the drained daemon to
	// release the workspace, which it does after it has written the record.
	handOverLimit = 10 * time.Second
)

// lifecycle changes the state of sandboxes. This file has what all changes share. Methods
// that take a record need the sandbox's lock, and a record that was read under it.
type lifecycle struct {
	*parts
	counting  *semaphore.Weighted // held from the write of a new record until the sandboxes are counted
	rewriting keylock.Locks       // by sandbox, held from the check of a file's content until it is replaced
}

// readForChange returns a sandbox's record, and its VM if it runs here. Both stay true for as long
// as the caller holds the sandbox's lock, unless another daemon claims the record. The caller
// is about to change the sandbox, so an upload of its disks gives way.
func (l *lifecycle) readForChange(ctx context.Context, name string) (record.Record, *vm, error) {
	if v := l.registry.vm(name); v != nil {
		return v.claim.Record(), v, nil
	}
	l.recovery.interruptUpload(name)
	r, err := l.records.Existing(ctx, name)
	return r, nil, cmp.Or(err, l.recovery.checkSwept(r))
}

// recordOf returns a record or a tombstone, to a caller that will not change it.
func (l *lifecycle) recordOf(ctx context.Context, name string) (record.Record, error) {
	if v := l.registry.vm(name); v != nil {
		return v.claim.Record(), nil
	}
	return l.records.Current(ctx, name)
}

// changeFunc changes a sandbox. v is nil unless the sandbox runs here.
type changeFunc func(ctx context.Context, r record.Record, v *vm) error

// change runs do under the sandbox's lock. If another daemon holds the sandbox, it returns a
// *model.HeldElsewhereError instead, and package api forwards the call there.
func (l *lifecycle) change(ctx context.Context, name string, do changeFunc) error {
	return l.registry.withLock(ctx, name, func(ctx context.Context) (err error) {
		for range maxStaleReads {
			r, v, readErr := l.readForChange(ctx, name)
			if refused := cmp.Or(l.records.HeldElsewhere(r), readErr); refused != nil {
				return refused
			}
			if err = do(ctx, r, v); !errors.Is(err, record.ErrStale) {
				break
			}
		}
		return err
	})
}

// transition is change for a user's call. It describes the sandbox afterwards, with the
// notices that no result has carried yet.
func (l *lifecycle) transition(ctx context.Context, name string, do changeFunc) (s model.Sandbox, err error) {
	err = l.change(ctx, name, func(ctx context.Context, before record.Record, v *vm) error {
		if err := do(ctx, before, v); err != nil {
			return record.WithNotices(err, l.unreportedNotices(ctx, name))
		}
		after, err := l.records.Existing(ctx, name)
		s = l.describe(after)
		s.Notices = l.reportNotices(ctx, after)
		return err
	})
	return s, err
}

// describe adds to a record's description what only the host of its VM knows.
func (l *lifecycle) describe(r record.Record) model.Sandbox {
	s := r.Describe()
	if v := l.registry.vm(r.Name); v != nil {
		if full := l.dir.Problem(); full != "" {
			s.Problems = []string{full}
		}
		if v.files.Waiting() {
			s.Problems = append(s.Problems, "its VM is waiting for the store")
		}
		s.Problems = append(s.Problems, v.mounts.Problems()...)
		if err := l.allows(r); err != nil {
			s.Problems = append(s.Problems, "the policy has changed, and would not let it resume or start: "+err.Error())
		}
		s.TTLLeft = r.TTLLeft(v.claim.RunningTime())
	}
	return s
}

// reportNotices returns the notices that no result has carried yet, and marks them as
// reported. If that fails, the next result repeats them.
func (l *lifecycle) reportNotices(ctx context.Context, r record.Record) []string {
	texts := r.Unreported()
	if len(texts) == 0 || r.State == record.Removed {
		return texts
	}
	mark := func(r *record.Record) { r.MarkReported(texts) }
	ctx, cancel := context.WithTimeout(ctx, l.opts.Lease/4)
	defer cancel()
	if v := l.registry.vm(r.Name); v != nil {
		_ = v.claim.Update(ctx, mark)
	} else if r.Run == "" { // otherwise the upload of its disks has the claim
		if c, err := l.claim(ctx, r, mark); err == nil {
			_ = c.Release(l.tasks.ctx, nil)
		}
	}
	return texts
}

// unreportedNotices returns the notices after a change that may have failed. It gives the
// store only a moment, since the store may be why it failed.
func (l *lifecycle) unreportedNotices(ctx context.Context, name string) []string {
	ctx, cancel := context.WithTimeout(ctx, l.opts.Lease/4)
	defer cancel()
	r, _ := l.records.Read(ctx, name)
	return r.Unreported()
}

// claim takes the lease of a record, and applies change in the same write.
func (l *lifecycle) claim(ctx context.Context, r record.Record, change func(*record.Record)) (*record.Claim, error) {
	if r.Lease != nil {
		return nil, l.records.Refuse(r)
	}
	if r.State == record.Removed && l.registry.draining.Load() {
		return nil, ErrDraining // it was admitted before the drain began
	}
	// The record has no lease. So if this daemon still has an upload or a VM under the name,
	// another daemon has taken that sandbox over meanwhile.
	l.recovery.interruptUpload(r.Name)
	if stale := l.registry.vm(r.Name); stale != nil {
		stale.markLost(ctx, reasonTakenOver)
	}
	if err := l.recovery.setAsideLeftDisks(ctx, r); err != nil {
		return nil, err
	}
	return l.records.Claim(ctx, r, change)
}

// editStored changes the record of a sandbox that has no VM, under a brief claim.
func (l *lifecycle) editStored(ctx context.Context, r record.Record, change func(*record.Record)) error {
	if was := r.Lapsed(); was != nil && was.State == model.Running {
		// Any write of the record would keep that daemon from adopting the VM.
		return errcode.Errorf(errcode.WrongState, "sandbox %s is lost, but its VM may still run on host %q; "+
			"start that host's daemon again, or give the VM up with `snapd start %[1]s`", r.Name, was.Lease.Host)
	}
	c, err := l.claim(ctx, r, nil)
	if err != nil {
		return err
	}
	return c.Release(ctx, change)
}

// enter returns the change that only enters a state.
func enter(state model.State) func(*record.Record) {
	return func(r *record.Record) { r.Enter(state) }
}

// revert ends a claim under which a sandbox did not come up, and puts its state back.
func (l *lifecycle) revert(ctx context.Context, c *record.Claim, before record.Record) error {
	l.recovery.journalsLeft.Store(true) // taking the workspace may have begun to recover one
	if l.dir.HasNewestDisks(before) {
		l.recovery.keepOnlyDisks(ctx, c)
		defer l.recovery.recoverDirLater(before.ID)
	} else {
		l.dir.Remove(before.ID)
	}
	return c.Release(ctx, func(r *record.Record) {
		r.State, r.Reason, r.Changed = before.State, before.Reason, before.Changed
		if before.HasMemory() {
			r.SetStored(before.Saved) // that memory fits no other disk
		}
	})
}

// audited records the outcome of what the daemon did by itself, and returns it.
func (l *lifecycle) audited(action string, r record.Record, err error) error {
	e := r.AuditEntry(l.policy.Name(), "daemon", action, err)
	l.opts.Audit.Record(e)
	l.events.denial(e, r.ID)
	return err
}

// use returns a sandbox's VM for one call, which lasts until v.activity.endCall. It waits
// for a sandbox that is coming up, and resumes one that wakes for calls.
func (l *lifecycle) use(ctx context.Context, name string) (*vm, error) {
	for {
		v, change := l.registry.lookup(name)
		if v != nil {
			if begun, err := v.activity.beginCall(name); begun || err != nil {
				return v, err
			}
		}
		if change != nil {
			if err := await(ctx, change); err != nil {
				return nil, err
			}
		}
		if v != nil || change != nil {
			continue
		}

		r, err := l.records.Existing(ctx, name)
		if err != nil {
			return nil, err
		}
		if v, change := l.registry.lookup(name); l.records.IsOurs(r) && (v != nil || change != nil) {
			continue // it began to come up during the read
		}
		if r.State != model.Paused || !r.WakesForCalls() {
			return nil, l.records.Refuse(r)
		}
		if err := l.change(ctx, name, l.resume); err != nil && !awaitHandOver(ctx, r, err) {
			return nil, err
		}
	}
}

// awaitHandOver reports, after a short wait, whether a resume of r that failed with err is
// worth another try.
func awaitHandOver(ctx context.Context, r record.Record, err error) bool {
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

// withGuest runs one call of a user's on a sandbox's VM.
func (l *lifecycle) withGuest(ctx context.Context, name string, do func(*vm) error) error {
	v, err := l.use(ctx, name)
	if err != nil {
		return err
	}
	defer v.activity.endCall()
	return v.guest.CallError(do(v))
}
