// Package sandbox runs microVMs on workspaces, and pauses them into the store so
// that any host can resume them.
//
// A sandbox is a record in the store. The daemon that runs it holds a claim, which
// is the record's lease, and a vm, which is the monitor with its mounts. Its disks
// and, when paused, its memory are files of its VM workspace, an internal one.
package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/lru"
	"wsfs/internal/fuse/bucketfs"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/policy"
)

// pausesAtOnce bounds the VMs that a shutdown or a drain stores at the same time.
const pausesAtOnce = 4

// DefaultGuestTimeout is longer than the agent's own waits, whose errors say more.
const DefaultGuestTimeout = 90 * time.Second

var errShutdown = errcode.Errorf(errcode.Unavailable, "the daemon is shutting down")

// Manager runs the sandboxes of one store and namespace on this host. It is safe
// for concurrent use; the changes of one sandbox's state take turns.
type Manager struct {
	store    *volume.Store
	host     *Host
	log      *slog.Logger
	opts     Options
	local    *localState
	home     string // tells this daemon's leases from those of others
	buffers  *bucketfs.Budget
	digests  digests
	policy   *policy.Namespace
	images   imageStore
	ports    portTable
	counting sync.Mutex // held from a new record until the sandboxes are counted
	unstored sync.Map   // has as keys the workspaces whose dead journals wait for another try
	uploads  diskUploads

	// These have sandboxes' IDs as keys.
	found     sync.Map // the *vmm.Process that a dead daemon left, until it is adopted or killed
	unswept   sync.Map // the error that has kept the sweep from judging a directory
	unwritten sync.Map // the []notice that an ended claim could not store

	listed   *lru.Cache[string, listed] // by the record's key
	draining atomic.Bool
	lookNow  chan struct{} // asks for a look at the notes

	// fault, if set, runs each stage of a change of state in its place.
	fault func(stage string, run func() error) error

	ctx     context.Context // ends when a shutdown runs out of time
	cancel  context.CancelCauseFunc
	watches sync.WaitGroup

	working   context.Context // ends when the daemon begins to stop
	endChores context.CancelFunc
	chores    sync.WaitGroup

	mu        sync.Mutex
	closing   bool
	answered  time.Time                // when the store last did
	turns     map[string]chan struct{} // closed when the change under way ends
	claims    map[string]string        // the token of each claim
	vms       map[string]*vm           // those that are recorded as running
	abandoned []string                 // the names of those that are left for the next daemon
}

// Options configures a Manager. The zero value schedules nothing.
type Options struct {
	// Policy is the namespace's rules. Nil restricts nothing.
	Policy *policy.Namespace
	Audit  *audit.Log

	// HostName is what listings call this host. Empty means the kernel's name for it.
	HostName string
	// URL is where other daemons reach this one's API, if they can.
	URL string

	// Lease is how long the daemon's leases outlast it. Zero means volume.DefaultLease.
	Lease time.Duration

	// GuestTimeout bounds a call to a VM's agent or monitor. Zero means
	// DefaultGuestTimeout.
	GuestTimeout time.Duration

	// WorkspaceQuota bounds the file data that a guest can bring its workspace
	// to, and what it has yet to upload to its bucket mounts. Zero means no bound.
	WorkspaceQuota int64

	// SnapshotEvery is how often the named workspace of each running sandbox
	// gets a snapshot, if it has changed. Of such snapshots the last SnapshotKeep
	// stay, and those younger than SnapshotKeepFor.
	SnapshotEvery   time.Duration
	SnapshotKeep    int
	SnapshotKeepFor time.Duration

	// GCEvery is how often garbage is collected, with the grace period GCGrace.
	GCEvery, GCGrace time.Duration
}

// Open returns the manager of a store. Only one may use a state directory for it.
func Open(ctx context.Context, store *volume.Store, host *Host, opts Options) (*Manager, error) {
	opts.Lease = cmp.Or(opts.Lease, volume.DefaultLease)
	opts.GuestTimeout = cmp.Or(opts.GuestTimeout, DefaultGuestTimeout)
	hostname, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	opts.HostName = cmp.Or(opts.HostName, hostname)
	local, err := openLocalState(store)
	if err != nil {
		return nil, err
	}
	m := &Manager{
		store: store, host: host, log: store.Log(), opts: opts,
		local: local, home: local.id + "@" + opts.HostName, buffers: bucketfs.NewBudget(bucketMemory),
		listed: lru.New[string, listed](listMemory, nil), lookNow: make(chan struct{}, 1),
		turns: map[string]chan struct{}{}, claims: map[string]string{}, vms: map[string]*vm{},
	}
	m.policy = cmp.Or(opts.Policy, new(policy.Config).Namespace(store.Config().Namespace))
	m.ctx, m.cancel = context.WithCancelCause(context.Background())
	m.working, m.endChores = context.WithCancel(m.ctx)
	m.uploads.slots = semaphore.NewWeighted(pausesAtOnce)
	if err := m.sweep(ctx); err != nil {
		m.endChores()
		local.close()
		return nil, err
	}
	m.openPorts(ctx)
	m.storeAnswered()
	return m, nil
}

// StartChores begins the scheduled work, and the taking of moving sandboxes. It is
// called once, when the daemon is sure to serve, and before Close or Leave.
func (m *Manager) StartChores() {
	ctx := m.working
	m.every(ctx, time.Second, m.keepRoom())
	m.every(ctx, m.opts.SnapshotEvery, m.takeSnapshots)
	m.chores.Go(func() { m.followNotes(ctx) })
	m.every(ctx, m.opts.GCEvery, m.collectGarbage)
	m.every(ctx, m.opts.Lease/2, m.retryJournals)
}

// Close pauses every sandbox that runs here, as moving if the daemon is drained. One
// that cannot be paused, or not before ctx ends, runs on for the next daemon to adopt.
// The error names it, and the process must then end.
func (m *Manager) Close(ctx context.Context) error {
	defer m.cancel(errShutdown)
	defer context.AfterFunc(ctx, func() { m.cancel(context.Cause(ctx)) })()
	m.endChores()
	if m.Draining() {
		_, _ = m.Drain() // what it leaves is tried once more, and reported, below
	}
	m.mu.Lock()
	m.closing = true
	m.mu.Unlock()
	m.chores.Wait()
	var failed atomic.Bool
	err := m.eachVM(func(v *vm) (err error) {
		// Once one has waited for the store in vain, the others need not.
		if safe, _ := v.claim.standing(); safe > 0 || !failed.Load() {
			err = v.pause(m.ctx)
		}
		if m.vm(v.name) == v {
			failed.Store(true)
			v.abandon()
		}
		return err
	})
	m.watches.Wait()
	m.closePorts()
	if len(m.abandoned) == 0 {
		m.local.close()
		return err
	}
	// The state directory stays locked while this process still serves their mounts.
	slices.Sort(m.abandoned)
	return errors.Join(err, fmt.Errorf("these sandboxes are not paused, and their VMs wait for the next `snapd serve` on this state directory: %s",
		strings.Join(m.abandoned, ", ")))
}

// eachVM runs do for the VMs that are here once the changes under way have
// ended, pausesAtOnce at a time.
func (m *Manager) eachVM(do func(*vm) error) error {
	m.mu.Lock()
	turns := maps.Clone(m.turns)
	names := slices.AppendSeq(slices.Collect(maps.Keys(m.vms)), maps.Keys(turns))
	m.mu.Unlock()
	slices.Sort(names)
	names = slices.Compact(names)

	errs, slots := make([]error, len(names)), make(chan struct{}, pausesAtOnce)
	var pauses sync.WaitGroup
	for i, name := range names {
		pauses.Go(func() {
			// Each waits only for its own change, so one that is stuck holds up no other.
			if turn := turns[name]; turn != nil {
				<-turn
			}
			v := m.vm(name)
			if v == nil {
				return
			}
			slots <- struct{}{}
			defer func() { <-slots }()
			errs[i] = do(v)
		})
	}
	pauses.Wait()
	return errors.Join(errs...)
}

// change runs do in the turn of a name. Once begun, it goes on when ctx ends: a
// caller that hangs up must not leave a sandbox half changed, nor the audit log
// without the outcome.
func (m *Manager) change(ctx context.Context, name string, do func(context.Context) error) error {
	turn, err := m.takeTurn(ctx, name)
	if err != nil {
		return err
	}
	defer func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.turns, name)
		close(turn)
	}()
	if m.vm(name) != nil {
		traceOf(ctx, name).find(Finding{Acted: true})
	}
	return do(keepTrace(ctx, m.ctx))
}

func (m *Manager) takeTurn(ctx context.Context, name string) (chan struct{}, error) {
	for {
		m.mu.Lock()
		closing, before := m.closing, m.turns[name]
		if !closing && before == nil {
			defer m.mu.Unlock()
			m.turns[name] = make(chan struct{})
			return m.turns[name], nil
		}
		m.mu.Unlock()
		if closing {
			return nil, errShutdown
		}
		select {
		case <-before:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// changing reports whether a sandbox runs here, or its state is being changed.
func (m *Manager) changing(name string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.vms[name] != nil || m.turns[name] != nil
}

func (m *Manager) vm(name string) *vm {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.vms[name]
}

func (m *Manager) running() []*vm {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.vms))
}

func (m *Manager) claimOn(name string) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.claims[name]
}

func (m *Manager) setClaim(name, token string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.claims[name] = token; token == "" {
		delete(m.claims, name)
	}
}
