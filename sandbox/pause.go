package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/client"
	"wsfs/internal/guestproto"
)

// Pause moves a sandbox into the store, leaving no process, lease or file of it
// on this host. If it cannot be stored, it runs on.
func (m *Manager) Pause(ctx context.Context, name string) (client.Sandbox, error) {
	return m.transition(ctx, name, func(ctx context.Context, r record, v *vm) error {
		switch {
		case v != nil:
			return v.pause(ctx)
		case r.State == client.Paused:
			return nil
		}
		return refusal(r)
	})
}

// suspension is how far a pause has come, and so what undoing it takes.
type suspension struct {
	thaw     func() error
	detached int  // mounts, from the innermost, that may have been taken down
	stopped  bool // the monitor was asked to save
}

func (v *vm) pause(ctx context.Context) error {
	began := time.Now()
	v.gate.Lock()
	defer v.gate.Unlock()

	s := &suspension{}
	saved, err := v.suspend(ctx, s)
	if err != nil {
		err = v.explain(err)
		if undone := v.undo(ctx, s); undone != nil {
			v.lose(ctx, "a pause failed and could not be undone")
			return fmt.Errorf("sandbox %s is lost: %w; that followed a failed pause: %w", v.name, v.explain(undone), err)
		}
		return fmt.Errorf("sandbox %s was not paused, and runs on: %w", v.name, err)
	}

	// The point of no return: once this write may have landed, another host may
	// resume the sandbox, so here it never runs again.
	err = v.leave(ctx, client.Paused, saved)
	if err == nil {
		v.log.Info("paused a sandbox", "took", time.Since(began).Round(time.Millisecond))
	}
	return err
}

// suspend stops the VM and stores it, and returns the ID of its manifest.
func (v *vm) suspend(ctx context.Context, s *suspension) (saved string, err error) {
	if s.thaw, err = v.freeze(ctx); err != nil {
		return "", err
	}
	if err := v.flush(ctx, guestproto.Flush{Disk: true}); err != nil {
		return "", err
	}
	mounts := make([]*savedMount, len(v.mounts))
	for i, mt := range slices.Backward(v.mounts) {
		s.detached++
		if mounts[i], err = mt.detach(ctx); err != nil {
			return "", fmt.Errorf("take down %s: %w", mt.path, err)
		}
	}
	s.stopped = true
	v.pauses.Add(1) // undo counts again; otherwise the VM ends, and so does every call
	if err := v.steps(ctx, v.machine.Save); err != nil {
		return "", fmt.Errorf("save the VM: %w", err)
	}
	return v.storeFiles(ctx, savedVM{Platform: v.platform, Mounts: mounts}, pausedFiles)
}

func (v *vm) undo(ctx context.Context, s *suspension) error {
	if s.stopped {
		err := v.steps(ctx, v.machine.Continue)
		v.pauses.Add(1)
		if err != nil {
			return fmt.Errorf("continue the VM: %w", err)
		}
	}
	for _, mt := range v.mounts[len(v.mounts)-s.detached:] {
		mt.reattach()
	}
	if s.stopped {
		if err := v.steps(ctx, v.configure); err != nil {
			v.log.Warn("cannot set the clock after a failed pause", "error", err)
		}
	}
	if err := s.thaw(); err != nil {
		return err
	}
	v.dropPins(ctx)
	return nil
}

// leave records that a sandbox is in the store with the manifest saved, and then
// clears it from this host.
func (v *vm) leave(ctx context.Context, state client.State, saved string) error {
	r := v.claim.record()
	err := v.claim.settle(ctx, func(r *record) {
		r.enter(state)
		r.Saved, r.Run = saved, ""
	})
	fate := refusal(record{Name: v.name, State: state})
	if err != nil {
		fate = fmt.Errorf("sandbox %s has left this host, and `snapd list` shows in what state: %w", v.name, err)
		ended := v.end(ctx, fate)
		if errors.Is(err, errTakenOver) {
			v.m.dropFiles(r.ID)
		}
		return errors.Join(fate, ended)
	}
	err = v.end(ctx, fate)
	v.m.dropFiles(r.ID)
	if err != nil {
		return fmt.Errorf("sandbox %s is %s, but: %w", v.name, state, err)
	}
	return nil
}
