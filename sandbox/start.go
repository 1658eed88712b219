package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/metrics"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/vmm"
)

// standing returns a sandbox's record, and its vm if it runs here. They hold
// for as long as the caller has the name's turn.
func (m *Manager) standing(ctx context.Context, name string) (record, *vm, error) {
	if v := m.vm(name); v != nil {
		return v.claim.record(), v, nil
	}
	m.uploads.interrupt(name)
	r, err := m.existing(ctx, name)
	return r, nil, cmp.Or(err, m.swept(r))
}

// transition runs a change of state on what standing returns, and describes the
// sandbox afterwards, with the notices that no result has carried yet.
func (m *Manager) transition(ctx context.Context, name string, do func(context.Context, record, *vm) error) (s client.Sandbox, err error) {
	err = m.change(ctx, name, func(ctx context.Context) error {
		before, v, err := m.standing(ctx, name)
		if err != nil {
			return err
		}
		if err := do(ctx, before, v); err != nil {
			return withNotices(err, m.unreportedAfter(ctx, before))
		}
		after, err := m.existing(ctx, name)
		s = m.describe(after)
		s.Notices = m.report(ctx, after)
		return err
	})
	return s, err
}

// Create makes a sandbox and starts it. If that fails, nothing of it remains.
func (m *Manager) Create(ctx context.Context, spec client.Spec) (client.Sandbox, error) {
	m.policy.FillDefaults(&spec)
	fresh, err := newRecord(spec, m.policy.Caps)
	if err == nil {
		err = m.admit(fresh)
	}
	if err != nil {
		return client.Sandbox{}, err
	}
	err = m.change(ctx, spec.Name, func(ctx context.Context) error {
		// Before the claim, so that a slow registry leaves no sandbox starting.
		tombstone, err := m.vacant(ctx, spec.Name)
		if err != nil {
			return err
		} else if fresh.Root, err = m.resolveImage(ctx, fresh.Image); err != nil {
			return err
		}
		c, err := m.claimNew(ctx, tombstone, fresh)
		if err != nil {
			return err
		}
		if err := m.newVM(c).boot(ctx, false); err != nil {
			return errors.Join(err, m.erase(ctx, c, ""))
		}
		return nil
	})
	if err != nil && (!spec.IfAbsent || !errors.Is(err, errNameTaken)) {
		return client.Sandbox{}, err
	}
	return m.Get(m.ctx, spec.Name)
}

var errNameTaken = errcode.Errorf(errcode.Exists, "exists; choose another name")

func errExists(name string) error {
	return fmt.Errorf("sandbox %s %w, or run `snapd rm %[1]s`", name, errNameTaken)
}

// vacant returns the tombstone of a name that no sandbox has.
func (m *Manager) vacant(ctx context.Context, name string) (record, error) {
	r, err := m.current(ctx, name)
	if err == nil && r.State != removed {
		err = errExists(name)
	}
	return r, err
}

// claimNew stores the first record of a sandbox. The caller has the name's turn.
func (m *Manager) claimNew(ctx context.Context, tombstone, fresh record) (*claim, error) {
	if m.policy.Caps.Sandboxes > 0 {
		m.counting.Lock()
		defer m.counting.Unlock()
	}
	c, err := m.claim(ctx, tombstone, func(r *record) { *r = fresh })
	if errors.Is(err, errTakenOver) {
		return nil, errExists(fresh.Name)
	} else if err != nil {
		return nil, err
	}
	if err := m.checkCount(ctx); err != nil {
		return nil, errors.Join(err, m.erase(ctx, c, ""))
	}
	return c, nil
}

// Start boots a stopped or lost sandbox.
func (m *Manager) Start(ctx context.Context, name string) (client.Sandbox, error) {
	return m.startFrom(ctx, name, client.Starting, client.Stopped, client.Lost)
}

// startFrom boots a sandbox that is in one of the states from, by way of another.
func (m *Manager) startFrom(ctx context.Context, name string, via client.State, from ...client.State) (client.Sandbox, error) {
	return m.transition(ctx, name, func(ctx context.Context, before record, v *vm) error {
		if v != nil {
			return nil
		}
		if !slices.Contains(from, before.State) {
			return refusal(before)
		} else if before.Recovering {
			return errcode.Errorf(errcode.Busy, "the disk of sandbox %s is not in the store yet; its host keeps trying to upload it", name)
		} else if err := m.admit(before); err != nil {
			return err
		}
		c, err := m.claim(ctx, before, func(r *record) { r.enter(via) })
		if err != nil {
			return err
		}
		err = m.newVM(c).boot(ctx, before.State == client.Paused)
		if errors.Is(err, errDiskFull) {
			// Only a job can free the disk. It has no writes that the store lacks, or the
			// bridge would not have tried to replace its tree.
			v := m.newVM(c)
			v.noBridge = true
			err = v.boot(ctx, before.State == client.Paused)
		}
		if err != nil {
			return errors.Join(err, m.revert(ctx, c, before))
		}
		return nil
	})
}

// revert ends a claim under which a sandbox did not come up.
func (m *Manager) revert(ctx context.Context, c *claim, before record) error {
	if m.local.hasNewestDisks(before) {
		m.keepOnlyDisks(ctx, c)
		defer m.recoverDirLater(before.ID)
	} else {
		m.dropFiles(before.ID)
	}
	return c.release(ctx, func(r *record) { r.State, r.Reason, r.Changed = before.State, before.Reason, before.Changed })
}

// boot brings a claimed sandbox up without its memory. After a failure the caller
// has only the claim and the directory to deal with.
func (v *vm) boot(ctx context.Context, paused bool) (err error) {
	began, r := time.Now(), v.claim.record()
	defer func() {
		if metrics.Transition("start", time.Since(began), err); err != nil {
			err = errors.Join(fmt.Errorf("start sandbox %s: %w", v.name, v.explain(err)), v.end(ctx, err))
		}
	}()
	if err := v.m.checkBuckets(ctx, r, r.fresh()); err != nil {
		return err
	}
	if err := v.takeWorkspace(ctx, r, false); err != nil {
		return err
	}
	run, err := v.startMachine(ctx, r)
	if err != nil {
		return err
	}
	if err := v.steps(ctx, v.configure); err != nil {
		return err
	}
	var has proto.Features
	err = v.steps(ctx, func(ctx context.Context) (err error) {
		has, err = v.guest.Features(ctx, r.user())
		return err
	})
	if err != nil {
		return v.fromGuest(err)
	}
	r.Account = account(has.Account)
	if r.ModeInUse, err = v.chooseMode(r, has); err != nil {
		return err
	}
	v.makeMounts(r)
	if err := v.eachMount(ctx, "mount", func(mt mount, ctx context.Context) error { return mt.attach(ctx, nil) }); err != nil {
		return err
	}
	if err := v.startNetwork(ctx, r.Egress); err != nil {
		return err
	}
	if paused {
		if err := v.m.closeSavedFiles(ctx, v.claim, false); err != nil {
			return err
		}
	}
	if err := v.recordRunning(ctx, run, r); err != nil {
		return err
	}
	v.workspace.dropPins(ctx)
	v.serve()
	v.log.Info("started a sandbox", "took", time.Since(began).Round(time.Millisecond))
	return nil
}

// startMachine starts the VM on the newest disks that this host can get, and
// returns their run.
func (v *vm) startMachine(ctx context.Context, r record) (run string, err error) {
	if v.m.local.hasNewestDisks(r) {
		v.m.keepOnlyDisks(ctx, v.claim)
		return r.Run, v.bootMachine(ctx, r.Shape)
	}
	if r.Saved == "" {
		return newID(), v.startNew(ctx, r)
	}
	if err := v.emptyDir(); err != nil {
		return "", err
	}
	// Disks that a later pause stored and never recorded are as good, and newer.
	saved, err := v.m.fetchFiles(ctx, r.vmWorkspace(), v.dir, func(savedVM) ([]string, error) { return diskFiles, nil })
	if err != nil {
		return "", err
	}
	v.disksStored = saved.storedAt
	return newID(), v.bootMachine(ctx, r.Shape)
}

// bootMachine boots the disks that are in v's directory.
func (v *vm) bootMachine(ctx context.Context, shape vmm.Shape) error {
	if err := v.m.withRoom("the guest's kernel", func() error { return v.m.host.placeKernel(v.dir) }); err != nil {
		return err
	} else if err := v.reserveMemory(shape); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, bootTimeout, errGuestSilent)
	defer cancel()
	machine, err := v.m.host.driver.Boot(ctx, v.dir, shape)
	if err != nil {
		return err
	}
	v.platform = v.m.host.driver.Platform()
	return v.connect(ctx, machine)
}

func (v *vm) emptyDir() error {
	if err := errors.Join(v.m.local.unmark(filepath.Base(v.dir)), os.RemoveAll(v.dir)); err != nil {
		return err
	}
	return os.Mkdir(v.dir, 0o700)
}

func (v *vm) configure(ctx context.Context) error {
	const maxHostname = 63
	return v.guest.Configure(ctx, v.name[:min(len(v.name), maxHostname)])
}

// recordRunning marks the sandbox running, and stores the mode, user and platform
// that it started with.
func (v *vm) recordRunning(ctx context.Context, run string, up record) error {
	if err := v.m.withRoom("its disks", func() error { return v.m.local.markRun(v.claim.record(), run) }); err != nil {
		return err
	}
	v.machine.Outlive()
	return v.claim.update(ctx, func(r *record) {
		if r.Run != "" && r.Run != run {
			r.leaveBehind(v.disksStored)
		}
		r.enter(client.Running)
		r.DiskAhead, r.Run, r.RunHome = false, run, v.m.home
		r.ModeInUse, r.Account, r.Platform = up.ModeInUse, up.Account, v.platform
	})
}

// explain replaces the error of a call that failed because the VM has ended, and
// names a full disk, which makes monitors and tools fail in many ways.
func (v *vm) explain(err error) error {
	if errors.Is(err, link.ErrClosed) {
		return errors.New("the VM ended" + v.whyEnded())
	} else if full := v.m.diskProblem(); full != "" && err != nil && !hasCode(err) {
		return fmt.Errorf("%s: %w", full, err)
	}
	return err
}

// hasCode reports whether the cause of an error has been named already.
func hasCode(err error) bool {
	_, ok := errors.AsType[errcode.Error](err)
	return ok
}
