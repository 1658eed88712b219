// Package guest is the engine's handle on a VM that runs on this host: its monitor and
// its agent. A guest is untrusted and may hang, so every call to it has a deadline.
package guest

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/vmm"
)

// DefaultTimeout is longer than the agent's own waits, whose errors say more.
const DefaultTimeout = 90 * time.Second

// ErrSilent reports that a call's deadline has passed.
var ErrSilent = errors.New("the VM did not answer in time")

// Config is what a Guest needs to know before its VM starts.
type Config struct {
	Sandbox   string
	MemoryMiB int
	Timeout   time.Duration // of one ordinary call

	// Daemon is the context of the calls that undo something, such as a thaw. They must
	// outlive their caller, but not a shutdown that has run out of time.
	Daemon context.Context
	// Go starts a goroutine that the daemon waits for when it stops.
	Go func(func())

	// Notify adds a notice to the sandbox's record.
	Notify func(format string, args ...any)
	// HostProblem says what on the host may be making the VM fail, or returns "".
	HostProblem func() string
	// WaitsForStore reports whether the VM is held up by a read or write of its served files.
	WaitsForStore func() bool
	// AroundStage, if set, runs each stage. Tests use it to make a chosen one fail.
	AroundStage func(stage string, run func() error) error
}

// Guest is one VM, from before its monitor starts until after it has ended.
type Guest struct {
	Config

	// These are set once, by Connect.
	Machine vmm.Machine
	Agent   *link.Client

	// NewCalls keeps users' calls from beginning during a pause or stop.
	NewCalls *Barrier

	life    context.Context
	endLife context.CancelCauseFunc

	outlastsOutages atomic.Bool

	saves atomic.Uint64 // odd from the start of a save until the VM continues

	freezing  *semaphore.Weighted // guards the two below, and is held through a thaw
	freezes   int                 // how many callers want the jobs frozen
	inherited bool                // the next thaw ends a freeze from before a resume or adoption

	layout atomic.Pointer[proto.Layout] // nil until LearnMemoryLayout has had an answer

	endReason atomic.Pointer[error] // see AnnounceEnd
}

// New returns a Guest that has no monitor yet.
func New(cfg Config) *Guest {
	g := &Guest{Config: cfg, NewCalls: newBarrier(), freezing: semaphore.NewWeighted(1)}
	g.life, g.endLife = context.WithCancelCause(context.Background())
	return g
}

// Connect gives the guest its monitor, and waits until its agent answers.
func (g *Guest) Connect(ctx context.Context, machine vmm.Machine) error {
	g.Machine, g.Agent = machine, link.NewClient(Dialer(machine, proto.ControlStream))
	g.Go(func() {
		select {
		case <-machine.Exited():
			g.endLife(errcode.Errorf(errcode.WrongState, "the VM of sandbox %s has ended%s; run `snapd start %[1]s`", g.Sandbox, g.WhyEnded()))
		case <-g.life.Done():
		}
		g.Agent.Close()
	})
	return AwaitAgent(ctx, machine, g.Agent)
}

// Context ends when the VM does, or when the daemon lets go of it.
func (g *Guest) Context() context.Context { return g.life }

// Err is nil until Context ends. Then it is the error for the callers that were waiting.
func (g *Guest) Err() error { return context.Cause(g.life) }

// Alive reports whether the VM has a monitor that has not ended.
func (g *Guest) Alive() bool {
	if g.Machine == nil || g.life.Err() != nil {
		return false
	}
	select {
	case <-g.Machine.Exited():
		return false
	default:
		return true
	}
}

// Disconnect lets go of the VM and leaves it running. The first cause becomes Err.
func (g *Guest) Disconnect(cause error) { g.endLife(cause) }

// Kill is Disconnect that also ends the monitor.
func (g *Guest) Kill(cause error) {
	g.endLife(cause)
	if g.Machine != nil {
		g.Machine.Kill()
	}
}

// AnnounceEnd comes before the daemon ends the jobs by itself, as when a time to live runs
// out. Those who wait for a job then get reason, in place of its exit status.
func (g *Guest) AnnounceEnd(reason error) { g.endReason.Store(&reason) }

// AnnouncedEnd returns what was given to AnnounceEnd, or nil.
func (g *Guest) AnnouncedEnd() error {
	if reason := g.endReason.Load(); reason != nil {
		return *reason
	}
	return nil
}

// Save stops the VM, and has its monitor write its state. Continue must follow, even
// after an error, unless the VM is killed.
func (g *Guest) Save(ctx context.Context) error {
	g.saves.Add(1)
	return g.BulkCall(ctx, g.Machine.Save)
}

// Continue lets the VM run on after Save.
func (g *Guest) Continue(ctx context.Context) error {
	if g.saves.Load()%2 == 1 {
		defer g.saves.Add(1)
	}
	return g.Call(ctx, g.Machine.Continue)
}

// Configure sets the guest's host name and clock, and gives it fresh entropy.
func (g *Guest) Configure(ctx context.Context) error {
	const maxHostname = 63
	return g.Call(ctx, func(ctx context.Context) error {
		return g.Agent.Configure(ctx, g.Sandbox[:min(len(g.Sandbox), maxHostname)])
	})
}

// Deadline bounds a call that may rightly wait in the guest for maxWait.
func (g *Guest) Deadline(ctx context.Context, maxWait time.Duration) (context.Context, context.CancelFunc) {
	if !g.outlastsOutages.Load() {
		return context.WithTimeoutCause(ctx, g.Timeout+maxWait, ErrSilent)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		deadline, looks := time.Now().Add(g.Timeout+maxWait), time.Tick(time.Second)
		for ctx.Err() == nil {
			select {
			case <-ctx.Done():
			case <-looks:
				if g.WaitsForStore() {
					deadline = time.Now().Add(g.Timeout + maxWait)
				} else if !time.Now().Before(deadline) {
					cancel(ErrSilent)
				}
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

// OutlastOutages makes the deadline of each call begin anew while the VM waits for the store, until
// done is called. It is for work whose failure would end the VM, and needs the sandbox's lock.
func (g *Guest) OutlastOutages() (done func()) {
	g.outlastsOutages.Store(true)
	return func() { g.outlastsOutages.Store(false) }
}

// Call runs calls to the VM in order, each under its own deadline, until one fails.
func (g *Guest) Call(ctx context.Context, calls ...func(context.Context) error) error {
	for _, call := range calls {
		ctx, cancel := g.Deadline(ctx, 0)
		err := call(ctx)
		cancel()
		if err != nil {
			return err
		}
	}
	return nil
}

// BulkCall runs a call that may move as many bytes as the guest has memory. For each GiB
// of that, it gets the time of one more ordinary call.
func (g *Guest) BulkCall(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := g.Deadline(ctx, g.Timeout/1024*time.Duration(g.MemoryMiB))
	defer cancel()
	return call(ctx)
}

// CallAcrossSaves runs a call that can be repeated, and that may wait in the guest for
// maxWait. It repeats the call if it times out while the VM is stopped for a save, or waits for
// the store.
func (g *Guest) CallAcrossSaves(ctx context.Context, maxWait time.Duration, call func(context.Context) error) error {
	for {
		saves := g.saves.Load()
		attempt, cancel := g.Deadline(ctx, maxWait)
		err := call(attempt)
		cancel()
		ranThroughout := saves%2 == 0 && saves == g.saves.Load() && !g.WaitsForStore()
		if !errors.Is(err, ErrSilent) || ctx.Err() != nil || ranThroughout {
			return err
		}
	}
}

// Stage runs one part of a change of state, and puts its name before its error.
func (g *Guest) Stage(name string, run func() error) (err error) {
	if g.AroundStage != nil {
		err = g.AroundStage(name, run)
	} else {
		err = run()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}
