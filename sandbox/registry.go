package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/record"
)

// savesAtOnce bounds the VMs that a shutdown, a drain or a recovery stores at the same time.
const savesAtOnce = 4

var (
	errShutdown           = errcode.New(errcode.Unavailable, "the daemon is shutting down")
	errShutdownAfterDrain = fmt.Errorf("%w: %w", errShutdown, ErrDraining)
)

// registry has the VMs that run on this host, and a lock for each sandbox's name.
type registry struct {
	ctx      context.Context // the daemon's, in which changes run
	draining atomic.Bool

	mu        sync.Mutex
	closed    bool
	changes   map[string]chan struct{} // the locks that are held; each is closed at its release
	vms       map[string]*vm           // those that are recorded as running
	abandoned []*vm                    // those that are left for the next daemon
}

func newRegistry(ctx context.Context) *registry {
	return &registry{ctx: ctx, changes: map[string]chan struct{}{}, vms: map[string]*vm{}}
}

// withLock runs do while it holds a sandbox's lock. ctx bounds only the wait for the lock.
// do gets the daemon's context, because a caller that hangs up must not leave a sandbox
// half changed, nor the audit log without the outcome.
func (g *registry) withLock(ctx context.Context, name string, do func(context.Context) error) error {
	if err := g.lock(ctx, name); err != nil {
		return err
	}
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		close(g.changes[name])
		delete(g.changes, name)
	}()
	return blameShutdown(g.ctx, do(g.ctx))
}

func (g *registry) lock(ctx context.Context, name string) error {
	for {
		g.mu.Lock()
		closed, change := g.closed, g.changes[name]
		if !closed && change == nil {
			g.changes[name] = make(chan struct{})
			g.mu.Unlock()
			return nil
		}
		g.mu.Unlock()
		if closed && g.draining.Load() {
			return errShutdownAfterDrain
		} else if closed {
			return errShutdown
		}
		if err := await(ctx, change); err != nil {
			return err
		}
	}
}

func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// lookup returns a sandbox's VM if it runs here. If its lock is held, it also returns a
// channel that is closed when that change has ended.
func (g *registry) lookup(name string) (v *vm, change <-chan struct{}) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.vms[name], g.changes[name]
}

func (g *registry) vm(name string) *vm {
	v, _ := g.lookup(name)
	return v
}

// recordByID returns the record of the sandbox with an ID, if that runs here.
func (g *registry) recordByID(id string) (record.Record, bool) {
	for _, v := range g.all() {
		if r := v.claim.Record(); r.ID == id {
			return r, true
		}
	}
	return record.Record{}, false
}

func (g *registry) has(v *vm) bool { return g.vm(v.name) == v }

func (g *registry) all() []*vm {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Values(g.vms))
}

func (g *registry) add(v *vm) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.vms[v.name] = v
}

func (g *registry) remove(v *vm) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.vms, v.name)
}

// abandon is remove for a VM that runs on.
func (g *registry) abandon(v *vm) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.vms, v.name)
	g.abandoned = append(g.abandoned, v)
}

func (g *registry) abandonedNames() (names []string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, v := range g.abandoned {
		names = append(names, v.name)
	}
	slices.Sort(names)
	return names
}

// close makes withLock fail from now on. Once the changes under way have ended, the caller
// has in effect the lock of every sandbox.
func (g *registry) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
}

func (g *registry) isClosed() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.closed
}

// awaitChanges waits for the changes that are under way.
func (g *registry) awaitChanges(ctx context.Context) error {
	g.mu.Lock()
	changes := maps.Clone(g.changes)
	g.mu.Unlock()
	for _, change := range changes {
		if err := await(ctx, change); err != nil {
			return err
		}
	}
	return nil
}

// eachVM runs do, savesAtOnce at a time, for each VM that is here once the change that is
// under way on it has ended.
func (g *registry) eachVM(do func(*vm) error) error {
	g.mu.Lock()
	changes := maps.Clone(g.changes)
	names := slices.AppendSeq(slices.Collect(maps.Keys(g.vms)), maps.Keys(changes))
	g.mu.Unlock()
	slices.Sort(names)
	names = slices.Compact(names)

	errs, slots := make([]error, len(names)), make(chan struct{}, savesAtOnce)
	var group sync.WaitGroup
	for i, name := range names {
		group.Go(func() {
			// Each waits only for its own change, so one that is stuck holds up no other.
			if change := changes[name]; change != nil {
				<-change
			}
			v := g.vm(name)
			if v == nil {
				return
			}
			slots <- struct{}{}
			defer func() { <-slots }()
			errs[i] = do(v)
		})
	}
	group.Wait()
	return errors.Join(errs...)
}
