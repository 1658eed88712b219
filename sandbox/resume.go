package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/metrics"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/model"
	"wsfs/sandbox/vmm"
)

// Resume continues a paused sandbox on this host. If that fails, it stays paused.
func (m *Manager) Resume(ctx context.Context, name string) (model.Sandbox, error) {
	return m.lifecycle.transition(ctx, name, m.lifecycle.resume)
}

// ResumeCold gives up a paused sandbox's memory, and boots it on its disks and workspace.
// If that fails, it stays paused.
func (m *Manager) ResumeCold(ctx context.Context, name string) (model.Sandbox, error) {
	return m.lifecycle.transition(ctx, name, func(ctx context.Context, r record.Record, v *vm) error {
		switch {
		case v != nil:
			return nil
		case r.State != model.Paused:
			return m.records.Refuse(r)
		}
		return m.lifecycle.start(ctx, r, model.Resuming)
	})
}

// resume continues a paused sandbox, and does nothing for one that runs here already.
func (l *lifecycle) resume(ctx context.Context, before record.Record, running *vm) (err error) {
	if running != nil {
		return nil
	}
	if before.State != model.Paused {
		return l.records.Refuse(before)
	}
	if err := l.admit(before); err != nil {
		return err
	}
	began := time.Now()
	c, err := l.claim(ctx, before, enter(model.Resuming))
	if err != nil {
		return err
	}
	defer func() { metrics.Transition("resume", time.Since(began), err) }()
	v := newVM(l.parts, c)
	if err := v.restore(ctx); err != nil {
		err = fmt.Errorf("sandbox %s stays paused: %w", v.name, v.guest.Explain(err))
		return errors.Join(err, v.end(ctx, err), l.revert(ctx, c, before))
	}
	if err := v.thawAndServe(ctx); err != nil {
		return err
	}
	v.log.Info("resumed a sandbox", "took", time.Since(began).Round(time.Millisecond))
	return nil
}

// thawAndServe follows restore.
func (v *vm) thawAndServe(ctx context.Context) error {
	v.jobs.openAndWatch(ctx, false)
	err := v.guest.Stage("thaw the jobs", v.guest.ThawInherited)
	v.serve(ctx)
	if err != nil {
		v.cannotRunOn(ctx, "it could not be thawed")
		return fmt.Errorf("sandbox %s is lost: %w", v.name, v.guest.Explain(err))
	}
	return nil
}

// restore brings a claimed sandbox back, and records it as running. Its jobs are still
// frozen afterwards, so a failure on the way leaves the saved state valid.
func (v *vm) restore(ctx context.Context) error {
	r, stage := v.claim.Record(), v.guest.Stage
	if err := stage("take the workspace", func() error { return v.mounts.TakeWorkspace(ctx, false) }); err != nil {
		return err
	}
	if err := stage("reach the buckets", func() error { return v.mountProvider.CheckBuckets(ctx, r, true) }); err != nil {
		return err
	}
	var manifest saved.Manifest
	err := stage("fetch the VM", func() (err error) {
		manifest, err = v.loadPaused(ctx, r)
		return err
	})
	if err != nil {
		return err
	}
	err = stage("restore the VM", func() error {
		err := v.restoreMachine(ctx, manifest.Platform)
		if err != nil && ctx.Err() == nil && !errcode.Has(err) && !v.files.Waiting() {
			return saved.CannotResume(v.name, v.guest.Explain(err))
		}
		return err
	})
	if err != nil {
		return err
	}
	v.guest.InheritFreeze()
	v.watchLease()
	if err := v.mounts.Restore(ctx, manifest.Mounts); err != nil {
		return err
	}
	if err := stage("set the clock", func() error { return v.guest.Configure(ctx) }); err != nil {
		return err
	}
	if err := stage("connect the network", func() error { return v.startNetwork(ctx, r.Egress, true) }); err != nil {
		return err
	}
	return stage("record the state", func() error { return v.recordRunning(ctx, record.NewID(), nil) })
}

func (v *vm) loadPaused(ctx context.Context, r record.Record) (saved.Manifest, error) {
	manifest, err := v.files.LoadPaused(ctx, func(manifest saved.Manifest) error { return canResume(v.host, r, manifest) })
	if saved.BeyondRepair(err) {
		err = saved.CannotResume(v.name, err)
	}
	return manifest, err
}

// restoreMachine continues the VM that its files have loaded.
func (v *vm) restoreMachine(ctx context.Context, savedOn vmm.Platform) error {
	v.platform = v.host.Restored(savedOn)
	return v.guest.BulkCall(ctx, func(ctx context.Context) error {
		machine, err := v.files.Restore(ctx, savedOn)
		if err != nil {
			return err
		}
		return v.guest.Connect(ctx, machine)
	})
}

func canResume(host vmm.Host, r record.Record, manifest saved.Manifest) error {
	if manifest.ID != r.Saved || !manifest.HasMountsOf(r) {
		return saved.CannotResume(r.Name, saved.ErrMismatch)
	}
	if err := host.CanRestore(manifest.Platform); err != nil {
		return saved.CannotResume(r.Name, err)
	}
	return nil
}

// CheckResume returns why Resume would fail on this host, as far as that can be told
// without changing anything.
func (m *Manager) CheckResume(ctx context.Context, name string) error {
	r, err := m.records.Existing(ctx, name)
	if err != nil || m.registry.vm(name) != nil {
		return err
	}
	if r.State != model.Paused || r.Lease != nil {
		return m.records.Refuse(r)
	}
	if err := m.lifecycle.admit(r); err != nil {
		return err
	}
	if err := m.lifecycle.checkSaved(ctx, r); err != nil {
		return fmt.Errorf("sandbox %s cannot be resumed here: %w", name, err)
	}
	return nil
}

// checkSaved checks a paused sandbox's stored VM, its buckets and its workspace.
func (l *lifecycle) checkSaved(ctx context.Context, r record.Record) error {
	manifest, _, err := l.saved.ManifestOf(ctx, r)
	if err != nil {
		return err
	}
	if err := canResume(l.host, r, manifest); err != nil {
		return err
	}
	if err := l.mountProvider.CheckBuckets(ctx, r, true); err != nil || !r.HasWorkspace() || r.ReadOnly {
		return err
	}
	head, err := l.store.LiveHead(ctx, r.WorkspaceName())
	if err != nil {
		return err
	}
	if lease := head.Lease; lease != nil && lease.Standing() {
		return workspaces.Busy(lease.Holder, lease.Expires)
	}
	all, err := l.store.Snapshots(ctx, head.Snapshots)
	if err == nil && !slices.ContainsFunc(all, func(s volume.Snapshot) bool { return s.Name == manifest.PauseSnapshot() }) {
		return saved.OtherWorkspace(r.Name)
	}
	return err
}
