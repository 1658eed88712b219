package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/fs"
	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/images"
	"wsfs/sandbox/internal/machine"
	"wsfs/sandbox/internal/mounts"
	"wsfs/sandbox/internal/ports"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/secrets"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/policy"
	"wsfs/sandbox/vmm"
)

// DefaultGuestTimeout is the default of Options.GuestTimeout.
const DefaultGuestTimeout = guest.DefaultTimeout

// Options configures a Manager. The zero value is ready to use.
type Options struct {
	// Policy is the namespace's rules. Nil restricts nothing.
	Policy *policy.Namespace
	// Audit is snapd's audit log. Nil records nothing.
	Audit *audit.Log
	// SecretKeys encrypt secrets and the values of variables, after any keys of the policy's. The first
	// is for new ones. Each has at least 32 random characters. With none, a key for secrets is
	// made in the state directory when it is first needed.
	SecretKeys []string

	// HostName is what listings call this host. The default is the kernel's name for it.
	HostName string
	// URL is where other daemons reach this one's API, if they can.
	URL string

	// Lease is how long the daemon's leases outlast it. The default is 30 seconds.
	Lease time.Duration

	// GuestTimeout bounds a call to a VM's agent or monitor.
	GuestTimeout time.Duration

	// WorkspaceQuota bounds the file data in a guest's workspace, and the data that it has
	// yet to upload to its bucket mounts. Zero means no bound.
	WorkspaceQuota int64

	// SnapshotEvery is how often the workspace of each running sandbox gets a
	// snapshot, if it has changed. Of these snapshots the last SnapshotKeep stay, and so do
	// those younger than SnapshotKeepFor. The same goes for those of replaced trees. Zero means never.
	SnapshotEvery   time.Duration
	SnapshotKeep    int
	SnapshotKeepFor time.Duration

	// GCGrace is how long garbage stays after it is first found. The default is
	// snapshot.DefaultGrace, and a negative value means no time at all.
	GCGrace time.Duration
	// GCEvery is how often one of the namespace's daemons collects garbage, and removes what crashes
	// have left. The default is the grace period, but between a second and snapshot.DefaultGCEvery.
	// A negative value means never.
	GCEvery time.Duration

	// NoControlSocket makes no socket for the workspaces of running sandboxes. Other processes
	// on this host, such as `wsfs snapshot`, then cannot reach them. It is for tests under
	// testing/synctest, whose clock stands still while a socket listens.
	NoControlSocket bool
}

// Manager runs the sandboxes of one store and namespace on this host. It is safe for
// concurrent use.
//
// Changes of one sandbox's state happen one at a time. Once a change has begun, it goes
// on if the caller's context ends. A call for a sandbox that another daemon holds fails
// with a *model.HeldElsewhereError.
type Manager struct{ *parts }

// parts is what a Manager is made of. lifecycle, vm, recovery, scheduler and checkpointKeeper
// embed the same parts, and reach each other through it. Nothing here changes after Open.
type parts struct {
	opts     Options
	gc       gcTimes
	log      *slog.Logger
	store    *volume.Store
	host     vmm.Host
	policy   *policy.Live
	daemonID string // tells this daemon's leases from those of others

	dir           *statedir.Dir
	records       *record.Store
	secrets       *secrets.Store
	workspaces    *workspaces.Store
	saved         *saved.Store
	images        *images.Store
	machines      *machine.Provider
	mountProvider *mounts.Provider
	ports         *ports.Table

	tasks     *tasks
	registry  *registry
	lifecycle *lifecycle
	recovery  *recovery
	scheduler *scheduler

	checkpoints *checkpointKeeper
	events      *reporter
	streams     *semaphore.Weighted // see maxStreams

	aroundStage func(stage string, run func() error) error // for tests: see guest.Config
}

// Open returns the manager of a store. It first adopts the VMs that an earlier Manager
// left running. Only one Manager at a time can use a store's state directory.
func Open(ctx context.Context, store *fs.Store, host vmm.Host, opts Options) (*Manager, error) {
	volumes := (*volume.Store)(store).WithQuota(opts.WorkspaceQuota)
	hostname, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	if len(opts.SecretKeys) > 0 {
		if opts.SecretKeys, err = policy.ParseSecretKeys(strings.Join(opts.SecretKeys, ",")); err != nil {
			return nil, errcode.Errorf(errcode.Invalid, "the keys for secrets: %w", err)
		}
	}
	opts.HostName = cmp.Or(opts.HostName, hostname)
	opts.Lease = cmp.Or(opts.Lease, volume.DefaultLease)
	opts.GuestTimeout = cmp.Or(opts.GuestTimeout, DefaultGuestTimeout)
	dir, err := statedir.Open(volumes, opts.HostName)
	if err != nil {
		return nil, err
	}

	fileServer, err := host.ServeFiles(dir.Path, volumes.Log())
	if err != nil {
		dir.Close()
		return nil, err
	}

	p := &parts{opts: opts, gc: gcTimesOf(opts), log: volumes.Log(), store: volumes, host: host, dir: dir, tasks: newTasks()}
	p.policy = policy.NewLive(cmp.Or(opts.Policy, new(policy.Config).Namespace(volumes.Config().Namespace)))
	p.daemonID = record.DaemonID(dir.ID, opts.HostName)
	p.secrets = secrets.New(volumes, p.policy.Now, opts.SecretKeys)
	daemon := record.Daemon{ID: p.daemonID, Host: opts.HostName, URL: opts.URL, Lease: opts.Lease, Keys: p.secrets.Keys}
	p.records = record.NewStore(volumes, daemon)
	p.checkpoints = &checkpointKeeper{parts: p, stored: record.NewCheckpointStore(volumes, daemon)}
	p.events, p.streams = newReporter(p), semaphore.NewWeighted(maxStreams)
	p.workspaces = &workspaces.Store{Volumes: volumes, Lease: opts.Lease, Quota: opts.WorkspaceQuota}
	p.saved = &saved.Store{Workspaces: p.workspaces, Dir: dir}
	p.images = images.New(p.tasks.ctx, p.saved, p.policy)
	p.machines = &machine.Provider{Host: host, Server: fileServer, Saved: p.saved, Images: p.images}
	p.mountProvider = mounts.NewProvider(p.saved, p.policy)
	p.mountProvider.NoControlSocket, p.mountProvider.CommandRan = opts.NoControlSocket, p.events.commandRan
	p.ports = ports.Load(ports.Config{
		Context: p.tasks.ctx, Dir: dir, StoreID: volumes.ID(), Records: p.records, Guests: portServer{p}, Lease: opts.Lease,
		Policy: p.policy, Audit: opts.Audit, Log: p.log,
	})
	p.registry = newRegistry(p.tasks.ctx)
	p.lifecycle = &lifecycle{parts: p, counting: semaphore.NewWeighted(1)}
	p.recovery = &recovery{parts: p, uploadSlots: semaphore.NewWeighted(savesAtOnce)}
	p.scheduler = &scheduler{parts: p, lookNow: make(chan struct{}, 1)}

	if err := p.recovery.sweep(ctx); err != nil {
		p.tasks.beginStop()
		p.events.Close(ctx)
		dir.Close()
		return nil, err
	}
	portServer{p}.start(ctx)
	return &Manager{p}, nil
}

// ID identifies this daemon in the namespace's leases. Only those who can read the store
// can learn it.
func (m *Manager) ID() string { return m.daemonID }

// WholeFiles returns why VMs on this host fetch their memory and disks whole, and keep their root
// disks to themselves while they run. It is nil if those are served from the store.
func (m *Manager) WholeFiles() error { return m.machines.Server.Unavailable() }

// Formats returns the newest version of each format that daemons share through the store,
// by the name that --version shows.
func Formats() map[string]int {
	return map[string]int{"sandbox_record": record.Format, "saved_vm": saved.Format, "image": images.Format, "guest_protocol": proto.Version}
}

// Close pauses every sandbox that runs here. After a drain, it pauses them as moving. A
// sandbox that cannot be paused before ctx ends runs on, for the next daemon to adopt.
// The error then names it, and the process must end.
func (m *Manager) Close(ctx context.Context) error {
	defer m.tasks.cancel(errShutdown)
	defer context.AfterFunc(ctx, func() { m.tasks.cancel(context.Cause(ctx)) })()
	m.tasks.beginStop()
	if m.Draining() {
		_, _ = m.Drain() // what it leaves is tried once more, and reported, below
	}
	m.registry.close()
	m.tasks.periodic.Wait()

	var oneFailed atomic.Bool
	err := m.registry.eachVM(func(v *vm) (err error) {
		// Once one pause has waited for the store in vain, those whose leases have run out need not.
		if left, _ := v.claim.Remaining(); left > 0 || !oneFailed.Load() {
			err = v.pause(m.tasks.ctx)
		}
		if m.registry.has(v) {
			oneFailed.Store(true)
			v.abandon()
		}
		return err
	})
	m.tasks.others.Wait()
	m.ports.Close()
	m.events.Close(ctx)
	abandoned := m.registry.abandonedNames()
	if len(abandoned) == 0 {
		m.machines.Server.Close()
		m.dir.Close()
		return err
	}
	// The state directory stays locked, since this process still serves their mounts.
	return errors.Join(err, fmt.Errorf("these sandboxes are not paused, and their VMs wait for the next `snapd serve` on this state directory: %s",
		strings.Join(abandoned, ", ")))
}

// Leave ends the Manager's work without ending its VMs, for a successor that is about to
// start on the same state directory. The process must then end. Changes of state that are
// still under way when ctx ends are left to the successor too.
func (m *Manager) Leave(ctx context.Context) {
	defer m.events.Close(ctx)
	m.tasks.beginStop()
	m.registry.close()
	if m.registry.awaitChanges(ctx) != nil {
		return
	}
	var syncs sync.WaitGroup
	for _, v := range m.registry.all() {
		syncs.Go(func() {
			workspace := v.mounts.Workspace
			workspace.LeaveToSuccessor()
			// The journal has what is not stored, but only this process knows of a lost write.
			if workspace.Sync(ctx) == nil && workspace.TakeLoss() != nil {
				_ = v.claim.Update(ctx, nil) // which stores the notice
			}
		})
	}
	syncs.Wait()
}
