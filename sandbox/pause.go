package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"wsfs/internal/base/metrics"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// Pause moves a sandbox into the store, and leaves no process, lease or file of it on this
// host. If it cannot be stored, it runs on. Pausing a sandbox that is moving cancels the move.
func (m *Manager) Pause(ctx context.Context, name string) (model.Sandbox, error) {
	return m.lifecycle.transition(ctx, name, func(ctx context.Context, r record.Record, v *vm) error {
		switch {
		case v != nil:
			return v.pause(ctx)
		case r.State != model.Paused:
			return m.records.Refuse(r)
		case !r.Moving:
			return nil
		}
		return m.lifecycle.editStored(ctx, r, func(r *record.Record) { r.Moving = false })
	})
}

// pause stores the VM and ends it. In the phase moving, it asks other daemons to resume it.
func (v *vm) pause(ctx context.Context) (err error) {
	began, isMove := time.Now(), v.activity.current() == moving
	defer func() { metrics.Transition("pause", time.Since(began), err) }()
	defer v.guest.NewCalls.Block()()

	rights := v.askRights(ctx)
	s := newSuspension(v, "paused")
	s.final = true
	var manifestID string
	manifest, err := s.capture(ctx, true)
	if err == nil {
		manifest.Run = v.claim.Record().Run
		err = v.guest.Stage("store the VM", func() (err error) {
			manifestID, _, err = v.files.Store(ctx, manifest, true)
			return err
		})
	}
	if err == nil {
		err = v.records.RemindOfExpiry(ctx, v.claim.Record(), time.Now())
	}
	if err == nil && isMove {
		// Without a reminder, no daemon would find it.
		err = v.guest.Stage("note the move", func() error { return v.records.Remind(ctx, v.name, time.Now()) })
	}
	if err != nil {
		defer s.cleanUp(ctx)
		return s.runOn(ctx, err)
	}

	// This is the point of no return. Once the write may have reached the store, another host
	// may resume the sandbox, so it must never run here again.
	v.jobs.close()
	err = v.releaseAndEnd(ctx, model.Paused, func(r *record.Record) {
		r.SetStored(manifestID)
		r.Moving, r.Rights = isMove, rights
	})
	if err == nil {
		v.log.Info("paused a sandbox", "took", time.Since(began).Round(time.Millisecond))
	}
	return err
}

// releaseAndEnd puts the record in state and releases the claim, in one PUT. The store must
// have all of the sandbox by then. Then it kills the VM, releases the workspace's lease, and
// removes the VM's directory.
func (v *vm) releaseAndEnd(ctx context.Context, state model.State, change func(*record.Record)) error {
	err := v.claim.ReleaseSurely(ctx, v.tasks.untilStop.Done(), func(r *record.Record) {
		r.Enter(state)
		change(r)
	})
	if err != nil && !errors.Is(err, record.ErrTakenOver) && v.guest.Alive() {
		// The daemon is stopping. The next one reads the record, and kills or continues the VM.
		v.abandon()
		return fmt.Errorf("sandbox %s may not be %s: %w", v.name, state, err)
	} else if err != nil {
		err = fmt.Errorf("sandbox %s has left this host, and `snapd list` shows in what state: %w", v.name, err)
		endErr := v.end(ctx, err)
		v.recovery.recoverDirLater(v.sandboxID)
		return errors.Join(err, endErr)
	}
	err = errors.Join(v.end(ctx, v.stateError(state)), v.mounts.Workspace.TakeLoss())
	v.dir.Remove(v.sandboxID)
	if err != nil {
		return fmt.Errorf("sandbox %s is %s, but: %w", v.name, state, err)
	}
	return nil
}
