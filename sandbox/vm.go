package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/vmm"
)

const bootTimeout = 2 * time.Minute

var errGuestSilent = errors.New("the VM did not answer in time")

// deadline bounds a call that may rightly wait for patience.
func (v *vm) deadline(ctx context.Context, patience time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, v.m.opts.GuestTimeout+patience, errGuestSilent)
}

// steps runs calls to a VM in order, each under its own deadline.
func (v *vm) steps(ctx context.Context, calls ...func(context.Context) error) error {
	for _, call := range calls {
		ctx, cancel := v.deadline(ctx, 0)
		err := call(ctx)
		cancel()
		if err != nil {
			return err
		}
	}
	return nil
}

// bulkStep runs a call that may move as many bytes as the guest has memory. For each
// GiB of that, it gets the time of one ordinary call more.
func (v *vm) bulkStep(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := v.deadline(ctx, v.m.opts.GuestTimeout/1024*time.Duration(v.claim.record().Shape.MemoryMiB))
	defer cancel()
	return call(ctx)
}

// stage runs one part of a change of state, and names it in its error.
func (v *vm) stage(name string, run func() error) (err error) {
	if v.m.fault != nil {
		err = v.m.fault(name, run)
	} else {
		err = run()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// vm is a sandbox while it is on this host. Its state changes in its name's turn.
type vm struct {
	m       *Manager
	name    string
	dir     string
	log     *slog.Logger
	claim   *claim
	denials sync.Map // an *audit.Limiter for each action and outcome, so that no flood hides another kind

	// These are set while it comes up, and not changed afterwards.
	platform    vmm.Platform
	machine     vmm.Machine
	guest       *link.Client
	mounts      []mount // outermost first
	workspace   *workspace
	user        account
	network     network
	disksStored time.Time // when the disks that it booted on were stored, if they were fetched

	gate     sync.RWMutex  // held to start a job; held exclusively to pause or stop
	pauses   atomic.Uint64 // odd while a pause has the VM stopped
	commands atomic.Int32  // under way on its workspace
	killed   atomic.Bool   // on purpose, so it is stopped and not lost

	// noBridge is set before a boot whose disk is too full for a bridged workspace.
	noBridge bool

	// endedBy is set when the daemon begins to end the jobs by itself. It is the error
	// for those who wait for one.
	endedBy atomic.Pointer[error]

	// These are guarded by the Manager's lock.
	calls  int       // of users
	used   time.Time // when the last one ended, or a job last ran
	dozing bool      // an idle pause has begun

	freezing sync.Mutex
	freezes  int // reasons for which the jobs are frozen

	life    context.Context // its cause is what callers are told afterwards
	endLife context.CancelCauseFunc
}

func (m *Manager) newVM(c *claim) *vm {
	r := c.record()
	v := &vm{m: m, name: r.Name, dir: m.local.vmDir(r.ID), log: m.log.With("sandbox", r.Name), claim: c}
	v.life, v.endLife = context.WithCancelCause(context.Background())
	return v
}

// fate says why the VM is no longer here.
func (v *vm) fate() error { return context.Cause(v.life) }

// connect makes a monitor the VM's, and waits for its agent.
func (v *vm) connect(ctx context.Context, machine vmm.Machine) error {
	v.machine, v.guest = machine, link.NewClient(dialer(machine, proto.ControlStream))
	v.m.watches.Go(func() {
		select {
		case <-machine.Exited():
			v.endLife(errcode.Errorf(errcode.WrongState, "the VM of sandbox %s has ended%s; run `snapd start %[1]s`", v.name, v.whyEnded()))
		case <-v.life.Done():
		}
		v.guest.Close()
	})
	return awaitAgent(ctx, machine, v.guest)
}

// serve makes a VM that is recorded as running available to callers.
func (v *vm) serve() {
	v.workspace.listen()
	v.m.mu.Lock()
	v.m.vms[v.name], v.used = v, time.Now()
	v.m.mu.Unlock()
	v.m.watches.Go(v.watch)
	v.m.watches.Go(v.keepTime)
}

// watch keeps the jobs frozen while the lease is in doubt, since another host
// may be starting the sandbox, and cleans up when the VM dies. It goes by its own
// timer, because a write to the record can hang for longer than a lease lasts.
func (v *vm) watch() {
	var thaw func() error
	for v.life.Err() == nil {
		safe, lost := v.claim.standing()
		var lapses <-chan time.Time
		switch {
		case lost:
			v.kill(errTakenOver)
		case safe <= 0 && thaw == nil:
			v.log.Warn("freezing a sandbox until its lease is renewed")
			// The freeze takes hold at once; its answer may wait for the store.
			ctx, cancel := context.WithTimeout(v.life, v.m.opts.Lease/4)
			thaw, _ = v.freeze(ctx)
			cancel()
		case safe > 0 && thaw != nil:
			v.log.Info("thawing a sandbox whose lease is renewed")
			if err := thaw(); err != nil {
				v.log.Error("cannot thaw a sandbox", "error", err)
			}
			thaw = nil
			continue
		case safe > 0:
			lapses = time.After(safe)
		}
		select {
		case <-v.life.Done():
		case <-v.claim.news:
		case <-lapses:
		}
	}
	reason := "another daemon took it over"
	if !errors.Is(v.fate(), errTakenOver) {
		reason = "its VM ended" + v.whyEnded()
	}
	// During a shutdown this is refused, and Close cleans up instead.
	_ = v.inTurn(func(ctx context.Context) error {
		v.lose(ctx, reason)
		return nil
	})
}

// whyEnded returns what is known of the end of the VM, to append to a message.
func (v *vm) whyEnded() string {
	if full := v.m.diskProblem(); full != "" {
		return " while " + full + lastWords(v.machine)
	}
	return lastWords(v.machine)
}

// alive reports whether the VM has a monitor that has not ended.
func (v *vm) alive() bool {
	if v.machine == nil || v.life.Err() != nil {
		return false
	}
	select {
	case <-v.machine.Exited():
		return false
	default:
		return true
	}
}

// freeze stops the jobs until thaw is called, which must be done after an error
// too. They run again when nobody wants them frozen.
func (v *vm) freeze(ctx context.Context) (thaw func() error, err error) {
	v.freezing.Lock()
	v.freezes++
	v.freezing.Unlock()
	return func() error {
		v.freezing.Lock()
		defer v.freezing.Unlock()
		if v.freezes--; v.freezes > 0 {
			return nil
		}
		// This outlives the caller, but not a shutdown that has been given up.
		return v.outlastPause(v.m.ctx, 0, func(ctx context.Context) error { return v.guest.Thaw(ctx, proto.Thaw{}) })
	}, v.steps(ctx, v.guest.Freeze)
}

func (v *vm) flush(ctx context.Context, f proto.Flush) error {
	err := v.bulkStep(ctx, func(ctx context.Context) error { return v.guest.Flush(ctx, f) })
	// The guest says this only once, and perhaps to an idle pause or a schedule.
	if lost, ok := errors.AsType[*proto.Error](err); ok && lost.Code == proto.CodePagesLost {
		v.claim.notify("%s", lost.Message)
	}
	return err
}

// whileFlushed runs do with the jobs frozen, and all that they have written to
// FUSE mounts on the host. A guest that has ended has nothing more to give.
func (v *vm) whileFlushed(ctx context.Context, do func() error) error {
	thaw, err := v.freeze(ctx)
	if err == nil {
		err = v.flush(ctx, proto.Flush{})
	}
	if err = unlessEnded(err); err != nil {
		return fmt.Errorf("flush sandbox %s: %w", v.name, errors.Join(err, thaw()))
	}
	err = do()
	if thawed := unlessEnded(thaw()); thawed != nil {
		return errors.Join(err, fmt.Errorf("thaw sandbox %s: %w", v.name, thawed))
	}
	return err
}

// kill ends the monitor. Callers that were waiting on the guest are told fate.
func (v *vm) kill(fate error) {
	v.endLife(fate)
	if v.machine != nil {
		v.machine.Kill()
	}
}

// end kills the VM, then commits its workspace and releases that lease.
func (v *vm) end(ctx context.Context, fate error) error {
	v.kill(fate)
	v.m.mu.Lock()
	delete(v.m.vms, v.name)
	v.m.mu.Unlock()
	v.workspace.stopListening()
	for _, mt := range slices.Backward(v.mounts) {
		mt.close()
	}
	if err := v.workspace.close(ctx); err != nil {
		return fmt.Errorf("release the workspace: %w", err)
	}
	return nil
}

// abandon leaves the VM as it is for the next daemon to adopt, as a crash of this one
// would. Only a daemon that is stopping may do so, since nothing is closed.
func (v *vm) abandon() {
	v.m.mu.Lock()
	delete(v.m.vms, v.name)
	v.m.abandoned = append(v.m.abandoned, v.name)
	v.m.mu.Unlock()
	v.endLife(errShutdown)
	v.workspace.leaveToSuccessor()
}

// lose records a running sandbox as lost, unless it has ended otherwise.
func (v *vm) lose(ctx context.Context, reason string) {
	if v.m.vm(v.name) != v {
		return
	}
	if ctx.Err() != nil && v.alive() {
		v.abandon() // what failed was only cut short by a shutdown that was given up
		return
	} else if v.killed.Load() {
		if err := v.shelve(ctx, nil); err != nil {
			v.log.Error("a sandbox was killed, and not all of it is stored", "error", err)
		}
		return
	}
	v.forfeit(ctx, reason)
}

// forfeit ends a claimed sandbox as lost, and has its disks stored.
func (v *vm) forfeit(ctx context.Context, reason string) {
	ended := v.end(ctx, errcode.Errorf(errcode.WrongState, "sandbox %s is lost: %s", v.name, reason))
	err := v.claim.update(ctx, func(r *record) {
		r.enter(client.Lost)
		r.Reason = reason
	})
	if err == nil {
		err = v.m.storeLost(ctx, v.claim)
	}
	if err != nil {
		v.claim.end()
		v.m.recoverDirLater(v.claim.record().ID)
	}
	v.log.Error("a sandbox is lost", "reason", reason, "error", errors.Join(ended, err))
}
