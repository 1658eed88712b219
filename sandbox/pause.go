package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/client"
	"wsfs/internal/base/metrics"
	"wsfs/internal/guest/proto"
)

// Pause moves a sandbox into the store, leaving no process, lease or file of it
// on this host. If it cannot be stored, it runs on. One that is moving stays paused.
func (m *Manager) Pause(ctx context.Context, name string) (client.Sandbox, error) {
	return m.transition(ctx, name, func(ctx context.Context, r record, v *vm) error {
		switch {
		case v != nil:
			return v.pause(ctx)
		case r.State != client.Paused:
			return refusal(r)
		case !r.Moving:
			return nil
		}
		c, err := m.claim(ctx, r, func(*record) {})
		if err != nil {
			return err
		}
		return c.release(ctx, func(r *record) { r.Moving = false })
	})
}

// suspension is how far a pause has come, and so what undoing it takes.
type suspension struct {
	thaw     func() error
	detached int  // mounts, from the innermost, that may have been taken down
	stopped  bool // the monitor was asked to save
}

func (v *vm) pause(ctx context.Context) (err error) {
	began := time.Now()
	defer func() { metrics.Transition("pause", time.Since(began), err) }()
	v.gate.Lock()
	defer v.gate.Unlock()

	s := &suspension{thaw: func() error { return nil }}
	saved, err := v.suspend(ctx, s)
	if err == nil {
		err = v.m.planExpiry(ctx, v.claim.record(), time.Now())
	}
	if err == nil && v.claim.moving.Load() {
		// Without a note, no daemon would find it.
		err = v.stage("note the move", func() error { return v.m.note(ctx, v.name, time.Now()) })
	}
	if err != nil {
		return v.runOn(ctx, s, "paused", err)
	}

	// The point of no return: once this write may have landed, another host may
	// resume the sandbox, so here it never runs again.
	err = v.leave(ctx, client.Paused, saved, false)
	if err == nil {
		v.log.Info("paused a sandbox", "took", time.Since(began).Round(time.Millisecond))
	}
	return err
}

// suspend stops the VM and stores it, and returns the ID of its manifest.
func (v *vm) suspend(ctx context.Context, s *suspension) (saved string, err error) {
	if err := v.m.needRoom(); err != nil {
		return "", err
	}
	err = v.stage("freeze the jobs", func() (err error) {
		s.thaw, err = v.freeze(ctx)
		return v.outwaitUploads(ctx, err)
	})
	if err == nil {
		err = v.eachMount(ctx, "collect", mount.collect)
	}
	if err == nil {
		err = v.stage("flush the guest", func() error { return v.flush(ctx, proto.Flush{Disk: true}) })
	}
	if err == nil {
		// Commands that come from here on read the last commit, so it must be whole.
		err = v.stage("commit the workspace", func() error { return v.workspace.sync(ctx) })
	}
	if err != nil {
		return "", err
	}
	v.workspace.stopListening()
	manifest := savedVM{Platform: v.platform, Run: v.claim.record().Run, Mounts: make([]*savedMount, len(v.mounts))}
	for i, mt := range slices.Backward(v.mounts) {
		s.detached++
		err := v.stage("unmount "+mt.site().path, func() (err error) {
			manifest.Mounts[i], err = mt.detach(ctx)
			return err
		})
		if err != nil {
			return "", err
		}
	}
	s.stopped = true
	v.pauses.Add(1) // undo counts again; otherwise the VM ends, and so does every call
	if err := v.stage("save the VM", func() error { return v.save(ctx) }); err != nil {
		return "", err
	}
	err = v.stage("store the VM", func() (err error) {
		saved, err = v.m.storeFiles(ctx, v.claim, v.dir, manifest, manifest.pausedFiles())
		return err
	})
	return saved, err
}

// save stops the VM, and has its monitor write the state.
func (v *vm) save(ctx context.Context) error {
	if v.m.freeSpace() < lowSpace+int64(v.claim.record().Shape.MemoryMiB)<<20 {
		v.m.freeCaches() // Firecracker writes all the memory anew
	}
	return v.bulkStep(ctx, v.machine.Save)
}

// uploadWait bounds how long a pause waits for a job that is closing a file.
const uploadWait = 9 * time.Minute

// outwaitUploads repeats a freeze that the agent has given up with err. A job
// cannot be frozen while its close waits for an upload, however healthy that is.
func (v *vm) outwaitUploads(ctx context.Context, err error) error {
	for began := time.Now(); time.Since(began) < uploadWait && v.uploading(); err = v.steps(ctx, v.guest.Freeze) {
		if _, refused := errors.AsType[*proto.Error](err); !refused {
			break
		}
		time.Sleep(time.Second)
	}
	return err
}

// runOn undoes a suspension whose purpose has ended with err, or been served. A
// sandbox that cannot run on is lost, and that error comes first.
func (v *vm) runOn(ctx context.Context, s *suspension, purpose string, err error) error {
	err = v.explain(err)
	// The flush may have filled the disk, and the guest then cannot be thawed yet.
	if errors.Is(err, errGuestSilent) && !v.awaitRoom() {
		v.abandon()
		return fmt.Errorf("sandbox %s was not %s: %w", v.name, purpose, err)
	}
	if undone := v.undo(ctx, s); undone != nil {
		if v.lose(ctx, "it could not run on after it was to be "+purpose); errors.Is(v.fate(), errShutdown) {
			return fmt.Errorf("sandbox %s was not %s: %w", v.name, purpose, cmp.Or(err, undone))
		}
		if err != nil {
			err = fmt.Errorf("before that, it was not %s: %w", purpose, err)
		}
		return errors.Join(fmt.Errorf("sandbox %s is lost: %w", v.name, v.explain(undone)), err)
	} else if err != nil {
		return fmt.Errorf("sandbox %s was not %s, and runs on: %w", v.name, purpose, err)
	}
	return nil
}

func (v *vm) undo(ctx context.Context, s *suspension) (err error) {
	if s.stopped {
		err := v.stage("continue the VM", func() error {
			if err := v.dropManifest(); err != nil {
				return err
			}
			return v.steps(ctx, v.machine.Continue)
		})
		v.pauses.Add(1)
		if err != nil {
			return err
		}
	}
	// Nothing can have changed meanwhile: the lease was held, and no command let in.
	for _, mt := range v.mounts[len(v.mounts)-s.detached:] {
		err = errors.Join(err, v.stage("remount "+mt.site().path, func() error { return mt.reattach(ctx) }))
	}
	if err != nil {
		return err
	}
	v.workspace.listen()
	if s.stopped {
		if err := v.steps(ctx, v.configure); err != nil {
			v.log.Warn("cannot set the clock of a VM that was stopped", "error", err)
		}
	}
	if err := v.stage("thaw the jobs", s.thaw); err != nil {
		return err
	}
	v.workspace.dropPins(ctx)
	return nil
}

// leave records that a sandbox is in the store with the manifest saved, and then
// clears it from this host.
func (v *vm) leave(ctx context.Context, state client.State, saved string, diskAhead bool) error {
	r := v.claim.record()
	err := v.claim.settle(ctx, func(r *record) {
		r.rest(state, saved)
		r.DiskAhead = diskAhead
	})
	fate := refusal(record{Name: v.name, State: state})
	if err != nil && !errors.Is(err, errTakenOver) && v.alive() {
		// The daemon is stopping. The next one reads the record, and kills or continues the VM.
		v.abandon()
		return fmt.Errorf("sandbox %s may not be %s: %w", v.name, state, err)
	} else if err != nil {
		fate = fmt.Errorf("sandbox %s has left this host, and `snapd list` shows in what state: %w", v.name, err)
		ended := v.end(ctx, fate)
		v.m.recoverDirLater(r.ID)
		return errors.Join(fate, ended)
	}
	err = errors.Join(v.end(ctx, fate), v.workspace.takeLoss())
	v.m.dropFiles(r.ID)
	if err != nil {
		return fmt.Errorf("sandbox %s is %s, but: %w", v.name, state, err)
	}
	return nil
}

// finishPause completes the pause of a daemon that died, with its monitor, after it
// had saved the VM, and reports whether there was one. The guest has not run
// since, or its manifest would be gone.
func (m *Manager) finishPause(ctx context.Context, r record) (found bool, err error) {
	manifest, err := readManifest(m.local.vmDir(r.ID))
	if err != nil || manifest.Run != r.Run {
		return false, nil
	}
	c, err := m.claim(ctx, r, func(*record) {})
	if err != nil {
		return true, err
	}
	saved, err := m.storeFiles(ctx, c, m.local.vmDir(r.ID), manifest, manifest.pausedFiles())
	if err == nil {
		err = m.planExpiry(ctx, r, time.Now())
	}
	if err != nil {
		return true, errors.Join(err, c.release(ctx, func(*record) {}))
	}
	if err := c.release(ctx, func(r *record) { r.rest(client.Paused, saved) }); err != nil {
		return true, err
	}
	m.dropFiles(r.ID)
	return true, nil
}
