package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"wsfs/internal/base/metrics"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/model"
)

// uploadWait bounds how long a pause waits for a job that is closing a file in a bucket mount.
const uploadWait = 9 * time.Minute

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

	s := newSuspension(v)
	manifestID, err := s.save(ctx)
	if err == nil {
		err = v.records.RemindOfExpiry(ctx, v.claim.Record(), time.Now())
	}
	if err == nil && isMove {
		// Without a reminder, no daemon would find it.
		err = v.guest.Stage("note the move", func() error { return v.records.Remind(ctx, v.name, time.Now()) })
	}
	if err != nil {
		return s.runOn(ctx, "paused", err)
	}

	// This is the point of no return. Once the write may have reached the store, another host
	// may resume the sandbox, so it must never run here again.
	err = v.releaseAndEnd(ctx, model.Paused, func(r *record.Record) {
		r.SetStored(manifestID)
		r.Moving = isMove
	})
	if err == nil {
		v.log.Info("paused a sandbox", "took", time.Since(began).Round(time.Millisecond))
	}
	return err
}

// suspension is one try at stopping and storing a VM, for a pause or a fork. It remembers
// how far it has come, so that it can be undone.
type suspension struct {
	*vm
	thaw    func() error
	stopped bool // the monitor was asked to save
}

func newSuspension(v *vm) *suspension { return &suspension{vm: v, thaw: func() error { return nil }} }

// save stops the VM's CPUs and stores it, and returns the ID of its manifest. The record
// still says that it runs.
func (s *suspension) save(ctx context.Context) (manifestID string, err error) {
	if err := s.dir.RequireRoom(); err != nil {
		return "", err
	}
	stage := s.guest.Stage
	if err := stage("freeze the jobs", func() error { return s.freeze(ctx) }); err != nil {
		return "", err
	}
	if err := s.mounts.Collect(ctx); err != nil {
		return "", err
	}
	if err := stage("flush the guest", func() error { return s.guest.Flush(ctx, proto.Flush{Disk: true}) }); err != nil {
		return "", err
	}
	// Commands that come after StopListening read the last commit, so it must have everything.
	if err := stage("commit the workspace", func() error { return s.mounts.Workspace.Sync(ctx) }); err != nil {
		return "", err
	}
	s.mounts.Workspace.StopListening()

	manifest := saved.Manifest{Platform: s.platform, Run: s.claim.Record().Run}
	// Detach also takes the workspace's pause snapshot.
	if manifest.Mounts, err = s.mounts.Detach(ctx); err != nil {
		return "", err
	}
	s.stopped = true
	if err := stage("save the VM", func() error { return s.saveMachine(ctx) }); err != nil {
		return "", err
	}
	err = stage("store the VM", func() (err error) {
		manifestID, err = s.saved.SavePaused(ctx, s.claim, s.path, manifest)
		return err
	})
	return manifestID, err
}

// freeze freezes the jobs. A job cannot be frozen while its close waits for an upload, and
// the agent gives up after a while. So freeze tries again for as long as uploads go on.
func (s *suspension) freeze(ctx context.Context) (err error) {
	s.thaw, err = s.guest.Freeze(ctx)
	for began := time.Now(); time.Since(began) < uploadWait && s.mounts.Uploading(); {
		if _, gaveUp := errors.AsType[*proto.Error](err); !gaveUp {
			break
		}
		time.Sleep(time.Second)
		err = s.guest.Call(ctx, s.guest.Agent.Freeze)
	}
	return err
}

// saveMachine stops the VM, and has its monitor write its state to its directory.
func (v *vm) saveMachine(ctx context.Context) error {
	v.dir.MakeRoom(int64(v.guest.MemoryMiB) << 20) // Firecracker writes all the memory anew
	return v.guest.Save(ctx)
}

// runOn undoes the suspension, whose purpose ("paused" or "forked") has ended with err. A
// sandbox that cannot run on is lost, and that error comes first.
func (s *suspension) runOn(ctx context.Context, purpose string, err error) error {
	err = s.guest.Explain(err)
	// The flush may have filled the host's disk. The guest then waits, and cannot be thawed yet.
	if errors.Is(err, guest.ErrSilent) && !s.awaitRoom() {
		s.abandon()
		return fmt.Errorf("sandbox %s was not %s: %w", s.name, purpose, err)
	}
	undoErr := s.undo(ctx)
	if undoErr == nil && err == nil {
		return nil
	} else if undoErr == nil {
		return fmt.Errorf("sandbox %s was not %s, and runs on: %w", s.name, purpose, err)
	}

	s.cannotRunOn(ctx, "it could not run on after it was to be "+purpose)
	if errors.Is(s.guest.Err(), errShutdown) { // it is left for the next daemon
		return fmt.Errorf("sandbox %s was not %s: %w", s.name, purpose, cmp.Or(err, undoErr))
	}
	if err != nil {
		err = fmt.Errorf("before that, it was not %s: %w", purpose, err)
	}
	return errors.Join(fmt.Errorf("sandbox %s is lost: %w", s.name, s.guest.Explain(undoErr)), err)
}

// awaitRoom waits until the host's disk has room, or the VM has ended. It reports false if
// the daemon begins to stop first.
func (s *suspension) awaitRoom() bool {
	for err := s.dir.RequireRoom(); err != nil && s.guest.Alive(); err = s.dir.RequireRoom() {
		s.log.Warn("a guest waits for room", "error", err)
		select {
		case <-s.tasks.untilStop.Done():
			return false
		case <-s.guest.Context().Done():
		case <-time.After(s.opts.Lease / 4):
		}
	}
	return true
}

func (s *suspension) undo(ctx context.Context) error {
	if s.stopped {
		err := s.guest.Stage("continue the VM", func() error {
			if err := saved.RemoveLocalManifest(s.path); err != nil {
				return err
			}
			return s.guest.Continue(ctx)
		})
		if err != nil {
			return err
		}
	}
	if err := s.mounts.Reattach(ctx); err != nil {
		return err
	}
	s.listen(ctx)
	if s.stopped {
		if err := s.guest.Configure(ctx); err != nil {
			s.log.Warn("cannot set the clock of a VM that was stopped", "error", err)
		}
	}
	if err := s.guest.Stage("thaw the jobs", s.thaw); err != nil {
		return err
	}
	s.mounts.Workspace.DropPauseSnapshots(ctx)
	return nil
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
