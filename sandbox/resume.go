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

// Resume continues a paused sandbox on this host. If that fails, it stays paused.
func (m *Manager) Resume(ctx context.Context, name string) (client.Sandbox, error) {
	return m.transition(ctx, name, func(ctx context.Context, before record, v *vm) error {
		if v != nil {
			return nil
		}
		if before.State != client.Paused {
			return refusal(before)
		}
		began := time.Now()
		c, err := m.claim(ctx, before, func(r *record) { r.enter(client.Resuming) })
		if err != nil {
			return err
		}
		v = m.newVM(c)
		if err := v.restore(ctx); err != nil {
			err = fmt.Errorf("sandbox %s stays paused: %w", name, v.explain(err))
			return errors.Join(err, v.end(ctx, err), m.revert(ctx, c, before))
		}
		err = v.steps(ctx, func(ctx context.Context) error { return v.guest.Thaw(ctx, guestproto.Thaw{Release: true}) })
		v.dropPins(ctx)
		v.serve()
		if err != nil {
			v.lose(ctx, "it could not be thawed")
			return fmt.Errorf("sandbox %s is lost: %w", name, v.explain(err))
		}
		v.log.Info("resumed a sandbox", "took", time.Since(began).Round(time.Millisecond))
		return nil
	})
}

// restore brings a claimed sandbox back as far as the record "running". Its jobs
// are still frozen, so up to there the saved state stays true.
func (v *vm) restore(ctx context.Context) error {
	r := v.claim.record()
	if err := v.openMounts(ctx, r); err != nil {
		return err
	}
	if err := v.emptyDir(); err != nil {
		return err
	}
	saved, err := v.fetchFiles(ctx, pausedFiles, v.canResume)
	if err != nil {
		return err
	}
	v.platform = saved.Platform
	err = v.steps(ctx, func(ctx context.Context) error {
		machine, err := v.m.host.driver.Restore(ctx, v.dir, r.Shape, saved.Platform)
		if err != nil {
			return err
		}
		return v.connect(ctx, machine)
	})
	if err != nil {
		return err
	}
	for i, mt := range v.mounts {
		if err := mt.attach(ctx, saved.Mounts[i]); err != nil {
			return fmt.Errorf("bring back %s: %w", mt.path, err)
		}
	}
	if err := v.steps(ctx, v.guest.Refresh, v.configure); err != nil {
		return err
	}
	return v.recordRunning(ctx, newID())
}

func (v *vm) canResume(saved savedVM) error {
	err := v.m.host.driver.CanRestore(saved.Platform)
	if saved.ID != v.claim.record().Saved || len(saved.Mounts) != len(v.mounts) || slices.Contains(saved.Mounts, nil) {
		err = errors.New("the stored VM is not the one that its record names")
	}
	if err != nil {
		return failure(client.CodeIncompatible, "%v; `snapd stop %s` gives up its memory, and `snapd start %[2]s` then boots its disks", err, v.name)
	}
	return nil
}
