package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/keylock"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/machine"
	"wsfs/sandbox/internal/mounts"
	"wsfs/sandbox/internal/network"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
	"wsfs/sandbox/vmm"
)

// vm is a sandbox while it is on this host. The methods that change its state need the
// sandbox's lock.
type vm struct {
	*parts
	name, sandboxID string
	path            string // of its directory
	log             *slog.Logger

	claim    *record.Claim
	guest    *guest.Guest
	files    machine.Files
	mounts   *mounts.Set
	jobs     *jobKeeper
	bound    *boundSecrets
	samples  samples
	activity activity
	limiters sync.Map // an *audit.Limiter for each action and outcome, so that no flood hides another kind

	firstPolicy    *policy.Namespace // the rules when it began to come up
	applyingEgress keylock.Mutex
	connections    atomic.Int32 // from Ports.Connect

	// These are set while it comes up, and not changed afterwards.
	network       *network.Network
	platform      vmm.Platform
	fromTemplate  bool
	disksStoredAt time.Time // of the disks that it booted on, if they were fetched
}

func newVM(p *parts, c *record.Claim) *vm {
	r := c.Record()
	v := &vm{parts: p, name: r.Name, sandboxID: r.ID, path: p.dir.VM(r.ID), log: p.log.With("sandbox", r.Name), claim: c}
	v.firstPolicy = p.policy.Now()
	v.guest = guest.New(guest.Config{
		Sandbox: r.Name, MemoryMiB: r.Shape.MemoryMiB, Timeout: p.opts.GuestTimeout,
		Daemon: p.tasks.ctx, Go: p.tasks.others.Go,
		Notify: c.Notify, HostProblem: p.dir.Problem, AroundStage: p.aroundStage,
		WaitsForStore: func() bool { return v.files.Waiting() },
	})
	v.files = p.machines.NewFiles(c, v.guest)
	v.mounts = p.mountProvider.NewSet(c, v.guest, v.audit)
	v.jobs = &jobKeeper{vm: v, tracks: r.TrackJobs}
	v.bound = newBoundSecrets(v)
	return v
}

// serve makes a VM that is recorded as running available to callers.
func (v *vm) serve(ctx context.Context) {
	v.events.auditPause(v.claim.Record(), func() ([]volume.Snapshot, error) { return v.mounts.Workspace.Snapshots(ctx) })
	v.mounts.Workspace.DropPauseSnapshots(ctx)
	v.listen(ctx)
	v.activity.touch()
	v.registry.add(v)
	if v.policy.Now() != v.firstPolicy { // SetPolicy has missed it
		v.obeyPolicy()
	}
	v.tasks.others.Go(v.watch)
	v.tasks.others.Go(v.enforceLifetime)
	v.tasks.others.Go(v.checkpointPeriodically)
	if v.claim.Record().KeepStats {
		v.tasks.others.Go(v.sampleRegularly)
	}
}

// serveIfStillHere ends the phase of a pause that has failed. After one that has succeeded,
// the phase stays, so that a caller who has just looked the VM up does not use it.
func (v *vm) serveIfStillHere() {
	if v.registry.has(v) {
		v.activity.enter(serving)
	}
}

// listen lets commands on this host reach the workspace. The sandbox is running by now,
// so a failure becomes a notice.
func (v *vm) listen(ctx context.Context) {
	if err := v.mounts.Workspace.Listen(); err != nil {
		v.claim.Notify("wsfs commands on its host cannot reach its workspace until it is next resumed or started, "+
			"and see only what is committed: %v", err)
		_ = v.claim.Update(ctx, nil) // or else the next renewal stores the notice
	}
}

// withLock runs a change that the daemon makes by itself, unless the VM has left by then.
func (v *vm) withLock(do func(context.Context) error) error {
	return v.registry.withLock(v.tasks.ctx, v.name, func(ctx context.Context) error {
		if !v.registry.has(v) {
			return nil
		}
		return do(ctx)
	})
}

const reasonTakenOver = "another daemon took it over"

// watch runs for as long as the VM does, and cleans up if it dies.
func (v *vm) watch() {
	<-v.guest.Context().Done()
	reason := reasonTakenOver
	if !errors.Is(v.guest.Err(), record.ErrTakenOver) {
		reason = "its VM ended" + v.guest.WhyEnded()
	}
	// During a shutdown the lock is refused, and Close cleans up instead.
	_ = v.withLock(func(ctx context.Context) error {
		v.cannotRunOn(ctx, reason)
		return nil
	})
}

// watchLease must be called once the guest is connected, and before its jobs can run. Any
// later step may wait for the store until the lease has lapsed.
func (v *vm) watchLease() { v.tasks.others.Go(v.freezeWhileLeaseIsInDoubt) }

// freezeWhileLeaseIsInDoubt keeps the jobs frozen whenever another host may be starting the
// sandbox, and kills the VM if one has. It goes by its own timer, because a write to the
// record can hang for longer than a lease lasts. It returns when the VM has ended.
func (v *vm) freezeWhileLeaseIsInDoubt() {
	var thaw func() error
	for v.guest.Err() == nil {
		left, takenOver := v.claim.Remaining()
		var lapse <-chan time.Time
		switch {
		case takenOver:
			v.guest.Kill(record.ErrTakenOver)
		case left <= 0 && thaw == nil:
			v.log.Warn("freezing a sandbox until its lease is renewed")
			// The freeze takes effect at once, but its answer may wait for the store.
			ctx, cancel := context.WithTimeout(v.guest.Context(), v.opts.Lease/4)
			thaw, _ = v.guest.Freeze(ctx)
			cancel()
		case left > 0 && thaw != nil:
			v.log.Info("thawing a sandbox whose lease is renewed")
			if err := thaw(); err != nil {
				v.log.Error("cannot thaw a sandbox", "error", err)
			}
			thaw = nil
			continue
		case left > 0:
			lapse = time.After(left)
		}
		select {
		case <-v.guest.Context().Done():
		case <-v.claim.News():
		case <-lapse:
		}
	}
}

// stateError is what the callers that are waiting on the guest get when it leaves for a state.
func (v *vm) stateError(state model.State) error {
	return &model.StateError{Sandbox: v.name, State: state, Labels: v.claim.Record().Labels}
}

// end kills the VM, then commits its workspace and its root disk, and releases those leases. Callers that are
// waiting on the guest get cause.
func (v *vm) end(ctx context.Context, cause error) error {
	v.guest.Kill(cause)
	v.registry.remove(v)
	v.jobs.cutAll(ctx, false)
	v.jobs.close()
	filesClosed := make(chan error, 1)
	go func() { filesClosed <- v.files.Close(ctx) }()
	err := v.mounts.Close(ctx)
	if err != nil {
		v.recovery.journalsLeft.Store(true)
	}
	// Nothing is lost if this fails. Either the VM is stored, or its directory stays for recovery.
	if err := <-filesClosed; err != nil {
		v.log.Warn("cannot release the workspace of a VM", "error", err)
		v.recovery.journalsLeft.Store(true)
	}
	return err
}

// abandon leaves the VM as it is for the next daemon to adopt, as a crash of this one would.
// Only a daemon that is stopping may do so, since nothing is closed.
func (v *vm) abandon() {
	v.registry.abandon(v)
	v.guest.Disconnect(errShutdown)
	v.jobs.close()
	v.mounts.Workspace.LeaveToSuccessor()
}

// cannotRunOn ends a registered VM that has died, or that a change has left unusable. It
// chooses among abandon, storeStopped and, usually, markLost.
func (v *vm) cannotRunOn(ctx context.Context, reason string) {
	switch {
	case ctx.Err() != nil && v.guest.Alive():
		v.abandon() // the VM is sound, and a shutdown that ran out of time has cut the work short
	case v.activity.current() == killed:
		if err := v.storeStopped(ctx, nil); err != nil {
			v.log.Error("a sandbox was killed, and not all of it is stored", "error", err)
		}
	default:
		v.markLost(ctx, reason)
	}
}

// markLost ends the VM, records the sandbox as lost, and begins the upload of its disks.
func (v *vm) markLost(ctx context.Context, reason string) {
	endErr := v.end(ctx, errcode.Errorf(errcode.WrongState, "sandbox %s is lost: %s", v.name, reason))
	err := v.claim.Update(ctx, func(r *record.Record) {
		r.Enter(model.Lost)
		r.Reason = reason
	})
	if err == nil {
		err = v.recovery.storeLost(ctx, v.claim)
	}
	if err != nil {
		v.claim.End()
		v.recovery.recoverDirLater(v.sandboxID)
	}
	v.log.Error("a sandbox is lost", "reason", reason, "error", errors.Join(endErr, err))
}

// startNetwork lets the guest reach the allowed hosts, and lets the host reach its ports.
// inherited says that its jobs may have used the network before.
func (v *vm) startNetwork(ctx context.Context, allowed []string, inherited bool) error {
	rules, err := v.policy.Now().EgressOf(allowed)
	if err != nil {
		return err
	}
	if inherited {
		v.bound.inherit(ctx)
	}
	r := v.claim.Record()
	v.network, err = network.Start(ctx, v.guest, network.Config{
		Stream: r.Shape.Streams - 1, Egress: rules, Interceptor: v.bound.proxy, Log: v.log,
		Audit: v.audit, Inherited: inherited || v.fromTemplate,
	})
	return err
}

// audit records what the guest did, or tried and was refused with err.
func (v *vm) audit(action, target string, err error) {
	r := v.claim.Record()
	e := r.AuditEntry(v.policy.Name(), "guest", action, err)
	if v.opts.Audit == nil && e.Outcome != audit.Denied {
		return
	}
	// A job may put a secret into a path or a host's name.
	e.Target, e.Reason = v.jobs.conceal(target), v.jobs.conceal(e.Reason)
	var remedy policy.Remedy
	if refused, ok := errors.AsType[*policy.EgressError](err); ok && e.Target == target {
		if both := refused.Egress + " " + refused.Setting; v.jobs.conceal(both) == both {
			remedy = refused.Remedy
		}
	}
	v.events.denialWith(e, r.ID, remedy)
	limiter, _ := v.limiters.LoadOrStore(action+" "+e.Outcome, &audit.Limiter{Log: v.opts.Audit})
	limiter.(*audit.Limiter).Record(e)
}
