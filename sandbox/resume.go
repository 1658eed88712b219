package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/metrics"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/vmm"
)

// Resume continues a paused sandbox on this host. If that fails, it stays paused.
func (m *Manager) Resume(ctx context.Context, name string) (client.Sandbox, error) {
	return m.transition(ctx, name, func(ctx context.Context, before record, v *vm) error {
		if v != nil {
			return nil
		}
		return m.resume(ctx, before)
	})
}

// resumeForCall is Resume for a call whose result has no room for notices.
func (m *Manager) resumeForCall(ctx context.Context, name string) error {
	return m.change(ctx, name, func(ctx context.Context) error {
		r, v, err := m.standing(ctx, name)
		if err != nil || v != nil {
			return err
		}
		return m.resume(ctx, r)
	})
}

// resume needs the name's turn, and a record that was read in it.
func (m *Manager) resume(ctx context.Context, before record) (err error) {
	if before.State != client.Paused {
		return refusal(before)
	}
	if err := m.admit(before); err != nil {
		return err
	}
	began := time.Now()
	c, err := m.claim(ctx, before, func(r *record) { r.enter(client.Resuming) })
	if err != nil {
		return err
	}
	defer func() { metrics.Transition("resume", time.Since(began), err) }()
	v := m.newVM(c)
	if err := v.restore(ctx); err != nil {
		err = fmt.Errorf("sandbox %s stays paused: %w", v.name, v.explain(err))
		return errors.Join(err, v.end(ctx, err), m.revert(ctx, c, before))
	}
	err = v.stage("thaw the jobs", func() error { return v.steps(ctx, v.release) })
	v.workspace.dropPins(ctx)
	v.serve()
	if err != nil {
		v.lose(ctx, "it could not be thawed")
		return fmt.Errorf("sandbox %s is lost: %w", v.name, v.explain(err))
	}
	v.log.Info("resumed a sandbox", "took", time.Since(began).Round(time.Millisecond))
	return nil
}

// restore brings a claimed sandbox back as far as the record "running". Its jobs
// are still frozen, so up to there the saved state stays true.
func (v *vm) restore(ctx context.Context) error {
	r := v.claim.record()
	var saved savedVM
	err := v.stage("take the workspace", func() error { return v.takeWorkspace(ctx, r, false) })
	if err == nil {
		err = v.stage("reach the buckets", func() error { return v.m.checkBuckets(ctx, r, true) })
	}
	if err == nil {
		err = v.stage("fetch the VM", func() (err error) {
			if err := v.emptyDir(); err != nil {
				return err
			}
			saved, err = v.m.fetchFiles(ctx, r.vmWorkspace(), v.dir, func(saved savedVM) ([]string, error) {
				return saved.pausedFiles(), v.m.canResume(r, saved)
			})
			if beyondRepair(err) {
				return cannotResume(v.name, err)
			}
			return err
		})
	}
	if err == nil {
		err = v.stage("restore the VM", func() error {
			err := v.restoreMachine(ctx, r.Shape, saved.Platform)
			if err != nil && ctx.Err() == nil && !hasCode(err) {
				return cannotResume(v.name, v.explain(err))
			}
			return err
		})
	}
	if err != nil {
		return err
	}
	v.makeMounts(r)
	for i, mt := range v.mounts {
		if err := v.stage("remount "+mt.site().path, func() error { return mt.attach(ctx, saved.Mounts[i]) }); err != nil {
			return err
		}
	}
	err = v.eachMount(ctx, "update", mount.catchUp)
	if err == nil {
		err = v.stage("check the mounts", func() error { return v.steps(ctx, v.guest.Refresh) })
	}
	if err == nil {
		err = v.stage("set the clock", func() error { return v.steps(ctx, v.configure) })
	}
	if err == nil {
		err = v.stage("connect the network", func() error { return v.startNetwork(ctx, r.Egress) })
	}
	if err != nil {
		return err
	}
	return v.stage("record the state", func() error { return v.recordRunning(ctx, newID(), r) })
}

// restoreMachine continues the VM whose files are in v's directory.
func (v *vm) restoreMachine(ctx context.Context, shape vmm.Shape, platform vmm.Platform) error {
	v.platform = v.m.host.driver.Restored(platform)
	if err := v.reserveMemory(shape); err != nil {
		return err
	}
	return v.bulkStep(ctx, func(ctx context.Context) error {
		machine, err := v.m.host.driver.Restore(ctx, v.dir, shape, platform)
		if err != nil {
			return err
		}
		return v.connect(ctx, machine)
	})
}

var errNotItsVM = errors.New("the stored VM is not the one that its record names")

func (m *Manager) canResume(r record, saved savedVM) error {
	if saved.ID != r.Saved || len(saved.Mounts) != len(r.plan()) || slices.Contains(saved.Mounts, nil) {
		return cannotResume(r.Name, errNotItsVM)
	} else if err := m.host.driver.CanRestore(saved.Platform); err != nil {
		return cannotResume(r.Name, err)
	}
	return nil
}

func cannotResume(name string, cause error) error {
	return errcode.Errorf(errcode.Incompatible, "%v; `snapd resume --cold %s` gives up its memory, and boots it on its disks and workspace", cause, name)
}

// CheckResume returns why Resume would fail on this host, as far as that can be
// told without changing anything.
func (m *Manager) CheckResume(ctx context.Context, name string) error {
	r, err := m.existing(ctx, name)
	if err != nil || m.vm(name) != nil {
		return err
	} else if r.State != client.Paused || r.Lease != nil {
		return refusal(r)
	} else if err := m.admit(r); err != nil {
		return err
	}
	saved, err := m.fetchFiles(ctx, r.vmWorkspace(), "", func(saved savedVM) ([]string, error) { return nil, m.canResume(r, saved) })
	if err == nil {
		err = m.checkBuckets(ctx, r, true)
	}
	if err == nil && r.hasWorkspace() && !r.ReadOnly {
		err = m.checkWorkspace(ctx, r, saved)
	}
	if err != nil {
		return fmt.Errorf("sandbox %s cannot be resumed here: %w", name, err)
	}
	return nil
}

func (m *Manager) checkWorkspace(ctx context.Context, r record, saved savedVM) error {
	head, err := m.store.LiveHead(ctx, r.mounted())
	if err != nil {
		return err
	} else if l := head.Lease; l != nil && l.Standing() {
		return workspaceBusy(l.Holder, l.Expires)
	}
	all, err := m.store.Snapshots(ctx, head.Snapshots)
	if err == nil && !slices.ContainsFunc(all, func(s volume.Snapshot) bool { return s.Name == saved.pin() }) {
		return errOtherWorkspace(r.Name)
	}
	return err
}

// ResumeCold gives up a paused sandbox's memory, and boots it on its disks and
// workspace. If that fails, it stays paused.
func (m *Manager) ResumeCold(ctx context.Context, name string) (client.Sandbox, error) {
	return m.startFrom(ctx, name, client.Resuming, client.Paused)
}
