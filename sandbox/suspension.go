package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"wsfs/internal/base/metrics"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/saved"
)

// uploadWait bounds how long a suspension waits for a job that is closing a file in a bucket mount.
const uploadWait = 9 * time.Minute

// suspension is one try at stopping a VM and capturing its state, for a pause, a fork or a
// checkpoint. It remembers how far it has come, so that it can be undone.
type suspension struct {
	*vm
	purpose  string // as in "it was not paused"
	final    bool   // the VM is not meant to run on
	thaw     func() error
	frozenAt time.Time
	stopped  bool // the monitor was asked to save
}

func newSuspension(v *vm, purpose string) *suspension {
	return &suspension{vm: v, purpose: purpose, thaw: func() error { return nil }}
}

// capture stops the VM's CPUs, and returns the manifest of what is to be stored. Without memory,
// that has only the mounts. The record still says that it runs.
func (s *suspension) capture(ctx context.Context, withMemory bool) (manifest saved.Manifest, err error) {
	if err := s.dir.RequireRoom(); err != nil {
		return manifest, err
	}
	s.recovery.forgetKeptRuns(ctx, s.claim)
	stage := s.guest.Stage
	if err := stage("commit the root disk", func() error { return s.files.Prepare(ctx) }); err != nil {
		return manifest, err
	}
	if err := stage("freeze the jobs", func() error { return s.freeze(ctx) }); err != nil {
		return manifest, err
	}
	if err := s.mounts.Collect(ctx); err != nil {
		return manifest, err
	}
	if err := stage("flush the guest", func() error { return s.guest.Flush(ctx, proto.Flush{Disk: true}) }); err != nil {
		return manifest, err
	}
	if withMemory {
		if err := stage("list the jobs", func() error { return s.jobs.catchUp(ctx, false) }); err != nil {
			return manifest, err
		}
		manifest.Jobs = s.jobs.save(ctx, s.final)
	}
	if withMemory && s.files.Served() {
		if err := stage("drop the guest's caches", func() error { return s.mounts.ShedCaches(ctx) }); err != nil {
			return manifest, err
		}
	}
	// Commands that come after StopListening read the last commit, so it must have everything.
	if err := stage("commit the workspace", func() error { return s.mounts.Workspace.Sync(ctx) }); err != nil {
		return manifest, err
	}
	s.mounts.Workspace.StopListening()

	// Detach also takes the workspace's pause snapshot.
	if manifest.Mounts, err = s.mounts.Detach(ctx); err != nil {
		return manifest, err
	}
	if withMemory {
		manifest.Platform = s.platform
	}
	s.stopped = true
	return manifest, stage("save the VM", func() error { return s.captureMachine(ctx, withMemory) })
}

// freeze freezes the jobs. A job cannot be frozen while its close waits for an upload, and
// the agent gives up after a while. So freeze tries again for as long as uploads go on.
func (s *suspension) freeze(ctx context.Context) (err error) {
	s.frozenAt = time.Now()
	s.thaw, err = s.guest.Freeze(ctx)
	for time.Since(s.frozenAt) < uploadWait && s.mounts.Uploading() {
		if !proto.IsRefusal(err) {
			break
		}
		time.Sleep(time.Second)
		err = s.guest.Call(ctx, s.guest.Agent.Freeze)
	}
	return err
}

// captureMachine stops the VM, and takes from it what Files.Store needs.
func (v *vm) captureMachine(ctx context.Context, withMemory bool) error {
	if withMemory && v.files.Served() {
		if err := v.guest.LearnMemoryLayout(ctx); err != nil {
			return err
		}
	}
	if err := v.guest.Save(ctx); err != nil {
		return err
	}
	return v.files.Capture(ctx, withMemory)
}

// runOn undoes the suspension, whose work so far has ended with err. A sandbox that cannot run
// on is lost, and that error comes first.
func (s *suspension) runOn(ctx context.Context, err error) error {
	err = s.guest.Explain(err)
	// The guest may be waiting for the store, or the flush may have filled the host's disk. It
	// cannot be thawed until that has passed.
	if (errors.Is(err, guest.ErrSilent) || err != nil && s.files.Waiting()) && !s.awaitGuest() {
		s.abandon()
		return fmt.Errorf("sandbox %s was not %s: %w", s.name, s.purpose, err)
	}
	undoErr := s.undo(ctx)
	if undoErr == nil {
		return s.failedButRuns(err)
	}

	s.cannotRunOn(ctx, "it could not run on after it was to be "+s.purpose)
	if errors.Is(s.guest.Err(), errShutdown) { // it is left for the next daemon
		return fmt.Errorf("sandbox %s was not %s: %w", s.name, s.purpose, cmp.Or(err, undoErr))
	}
	if err != nil {
		err = fmt.Errorf("before that, it was not %s: %w", s.purpose, err)
	}
	return errors.Join(fmt.Errorf("sandbox %s is lost: %w", s.name, s.guest.Explain(undoErr)), err)
}

// failedButRuns adds the outcome to an error, unless that is nil.
func (s *suspension) failedButRuns(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("sandbox %s was not %s, and runs on: %w", s.name, s.purpose, err)
}

// awaitGuest waits until the guest needs neither room on the host's disk nor the store, or has
// ended. It reports false if the daemon begins to stop first.
func (s *suspension) awaitGuest() bool {
	for s.guest.Alive() {
		full := s.dir.RequireRoom()
		if full == nil && !s.files.Waiting() {
			break
		}
		s.log.Warn("a guest waits for room or for the store", "error", full)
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
	defer s.guest.OutlastOutages()()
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
	err := s.guest.Stage("thaw the jobs", s.thaw)
	if !s.frozenAt.IsZero() {
		metrics.Transition("suspend", time.Since(s.frozenAt), err)
	}
	return err
}

// cleanUp drops what the suspension has kept in the store, if the VM runs on.
// It gives the store only a moment, since the store may be why the suspension has failed.
func (s *suspension) cleanUp(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, s.opts.Lease/4)
	defer cancel()
	if !s.registry.has(s.vm) {
		return
	}
	// Side by side, so that one workspace's trouble does not use up the other's time.
	var forgetting sync.WaitGroup
	if s.stopped {
		forgetting.Go(func() { s.files.Forget(ctx) })
	}
	s.mounts.Workspace.DropPauseSnapshots(ctx)
	forgetting.Wait()
}
