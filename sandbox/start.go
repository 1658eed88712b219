package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/metrics"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/mounts"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/model"
)

const bootTimeout = 2 * time.Minute

// Start boots a stopped or lost sandbox.
func (m *Manager) Start(ctx context.Context, name string) (model.Sandbox, error) {
	return m.lifecycle.transition(ctx, name, func(ctx context.Context, r record.Record, v *vm) error {
		switch {
		case v != nil:
			return nil
		case r.State != model.Stopped && r.State != model.Lost:
			return m.records.Refuse(r)
		}
		return m.lifecycle.start(ctx, r, model.Starting)
	})
}

// start boots a sandbox that has no VM, and is in the state via until it runs. If that
// fails, the sandbox is as it was.
func (l *lifecycle) start(ctx context.Context, before record.Record, via model.State) error {
	if err := checkComplete(before); err != nil {
		return err
	}
	if err := l.admit(before.AtBoot()); err != nil {
		return err
	}
	c, err := l.claim(ctx, before, enter(via))
	if err != nil {
		return err
	}
	if err := l.boot(ctx, c, bootOptions{wasPaused: before.State == model.Paused, wasLost: before.State == model.Lost}); err != nil {
		return errors.Join(err, l.revert(ctx, c, before))
	}
	return nil
}

// checkComplete refuses a sandbox that has yet to get the disks which it was made for.
func checkComplete(r record.Record) error {
	switch {
	case r.Recovering:
		return errcode.Errorf(errcode.Busy, "the disk of sandbox %s is not in the store yet; its host keeps trying to upload it", r.Name)
	case r.Copying:
		return errcode.Errorf(errcode.WrongState, "sandbox %s is a copy that was cut short; run `snapd rm %[1]s`, and make it again", r.Name)
	}
	return nil
}

// boot is vm.boot for a sandbox whose disk may be too full for its bridge.
func (l *lifecycle) boot(ctx context.Context, c *record.Claim, opts bootOptions) error {
	err := newVM(l.parts, c).boot(ctx, opts)
	if errors.Is(err, mounts.ErrBridgeDoesNotFit) {
		// Only a job can free the disk, so boot it with FUSE. The disk has no writes that the
		// store lacks, or the bridge would not have tried to replace its tree.
		opts.avoidBridge = true
		err = newVM(l.parts, c).boot(ctx, opts)
	}
	return err
}

type bootOptions struct {
	wasPaused   bool // its saved memory is given up, so its half-written files need rescuing
	wasLost     bool // its last writes to the workspace may be in a recovery workspace
	avoidBridge bool
}

// boot brings a claimed sandbox up without saved memory. After a failure, the caller has
// only the claim and the directory to deal with.
func (v *vm) boot(ctx context.Context, opts bootOptions) (err error) {
	began, r := time.Now(), v.claim.Record().AtBoot()
	v.guest.MemoryMiB = r.Shape.MemoryMiB
	defer func() {
		metrics.Transition("start", time.Since(began), err)
		if err != nil {
			err = errors.Join(fmt.Errorf("start sandbox %s: %w", v.name, v.guest.Explain(err)), v.end(ctx, err))
		}
	}()
	if err := v.mountProvider.CheckBuckets(ctx, r, r.NeverRan()); err != nil {
		return err
	}
	if err := v.mounts.TakeWorkspace(ctx, false); err != nil {
		return err
	}
	if opts.wasLost {
		if err := v.lifecycle.notifyOfRecoveryWorkspaces(ctx, v.claim); err != nil {
			return err
		}
	}
	// The initial tree is kept while the machine starts, so that nobody waits for it.
	var keeping errgroup.Group
	keeping.Go(func() (err error) {
		r.Initial, err = v.mounts.Workspace.KeepInitial(ctx, r)
		return err
	})
	run, err := v.startMachine(ctx)
	if err = cmp.Or(err, keeping.Wait()); err != nil {
		return err
	}
	if err := v.guest.Configure(ctx); err != nil {
		return err
	}
	var features proto.Features
	err = v.guest.Call(ctx, func(ctx context.Context) (err error) {
		features, err = v.guest.Agent.Features(ctx, proto.Probe{User: r.JobUser(), AddUser: r.AddUser})
		return err
	})
	if err != nil {
		return v.guest.CallError(err)
	}
	if features.DiskProblem != "" {
		v.claim.Notify("its root disk could not grow, and the next boot tries again: %.300s", features.DiskProblem)
	}
	r.Account = record.Account(features.Account)
	if r.ModeInUse, err = v.mounts.ChooseMode(r, features.FUSE, opts.avoidBridge); err != nil {
		return err
	}
	if r.Initial, err = v.mounts.FillHome(ctx, r); err != nil {
		return err
	}
	if err := v.mounts.Attach(ctx, r); err != nil {
		return err
	}
	if err := v.startNetwork(ctx, r.Egress, false); err != nil {
		return err
	}
	if opts.wasPaused {
		if err := v.mountProvider.RescuePausedFiles(ctx, v.claim, false); err != nil {
			return err
		}
	}
	v.watchLease()
	err = v.recordRunning(ctx, run, func(next *record.Record) {
		next.ModeInUse, next.Account, next.Initial = r.ModeInUse, r.Account, r.Initial
		next.Shape, next.DiskBytes = r.Shape, r.DiskBytes
		next.Rights = rightsOf(r.JobUser(), features)
		next.RecoverFrom, next.CheckpointedAt = nil, next.Ran // their processes are gone
		next.DropBorrowedAuthority()
	})
	if err != nil {
		return err
	}
	v.jobs.openAfterBoot(ctx)
	v.serve(ctx)
	v.log.Info("started a sandbox", "took", time.Since(began).Round(time.Millisecond))
	return nil
}

// notifyOfRecoveryWorkspaces says where writes are that the workspace lacks. A start on another
// host that fails can cause that, although it leaves no disk behind and so no other notice.
func (l *lifecycle) notifyOfRecoveryWorkspaces(ctx context.Context, c *record.Claim) error {
	r := c.Record()
	names, err := l.workspaces.RecoveryWorkspaces(ctx, r)
	for _, name := range names {
		text := "its workspace was taken over before its last writes were stored, and lacks them; they are in the workspace " + name
		if !slices.ContainsFunc(r.Notices, func(n record.Notice) bool { return n.Text == text }) {
			c.Notify("%s", text)
		}
	}
	return err
}

// startMachine starts the VM on the newest disks that this host can get, and returns the
// ID of their run.
func (v *vm) startMachine(ctx context.Context) (run string, err error) {
	if v.claim.Record().Served {
		if err := v.recovery.endRun(ctx, v.claim); err != nil {
			return "", err
		}
	}
	r := v.claim.Record()
	if v.dir.HasNewestDisks(r) {
		v.recovery.keepOnlyDisks(ctx, v.claim)
		return r.Run, v.bootMachine(ctx)
	}
	if r.Saved == "" {
		return record.NewID(), v.startNew(ctx, r)
	}
	manifest, err := v.files.LoadDisks(ctx)
	if err != nil {
		return "", err
	}
	v.disksStoredAt = manifest.StoredAt
	return record.NewID(), v.bootMachine(ctx)
}

// bootMachine boots the disks that the VM's files have loaded.
func (v *vm) bootMachine(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, bootTimeout, guest.ErrSilent)
	defer cancel()
	machine, err := v.files.Boot(ctx)
	if err != nil {
		return err
	}
	v.platform = v.host.Platform()
	return v.guest.Connect(ctx, machine)
}

// recordRunning marks the sandbox running, and applies change in the same write if that is not
// nil. From here on, its VM outlives the daemon.
func (v *vm) recordRunning(ctx context.Context, run string, change func(*record.Record)) error {
	if err := v.records.RemindToWatch(ctx, v.claim.Record()); err != nil {
		return err
	}
	mark := statedir.Mark{Boot: v.dir.Boot, Sandbox: v.name, Run: run}
	if err := v.dir.WithRoom("its disks", func() error { return v.dir.WriteMark(v.sandboxID, mark) }); err != nil {
		return err
	}
	v.guest.Machine.Outlive()
	return v.claim.Update(ctx, func(r *record.Record) {
		if r.Run != "" && r.Run != run {
			r.LeaveBehind(v.disksStoredAt)
		}
		r.Enter(model.Running)
		r.RenewTTL()
		r.DiskAhead, r.Run, r.RunHome = false, run, v.daemonID
		r.Saved, r.Served, r.Platform = v.files.Base(), v.files.Served(), v.platform
		if change != nil {
			change(r)
		}
	})
}
