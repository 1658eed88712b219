// Package fleet runs the engine for tests: daemons on fake hosts, which share a store in memory.
package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/fs"
	"wsfs/internal/base/audit"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fakevm"
	"wsfs/sandbox"
)

// Image is the image that needs no registry.
const Image = "busybox:host"

// silent is a log level above all others.
const silent = slog.LevelError + 1

// Fleet is a store, and the hosts that use it. The end of its test stops them all.
type Fleet struct {
	*testing.T
	Objects *testenv.Memory
	Bucket  *Bucket // for bucket mounts and archives

	// WholeFiles is that of the hosts that are made from now on.
	WholeFiles bool

	inBubble bool

	mu    sync.Mutex // guards ticks
	ticks []fakevm.Tick
}

// New returns a fleet on the real clock, for a test that needs sockets or other programs.
func New(t *testing.T) *Fleet {
	return &Fleet{T: t, Objects: testenv.NewMemory(), Bucket: startBucket(t)}
}

// Run runs a test in a synctest bubble, where waiting takes no time. It also fails the test
// if a goroutine is left once the daemons have stopped.
func Run(t *testing.T, test func(*Fleet)) {
	f := New(t)
	synctest.Test(t, func(t *testing.T) {
		f.T, f.inBubble = t, true
		// The clock stops when the clean-ups are over, so let short sleeps end first.
		t.Cleanup(func() { time.Sleep(time.Minute) })
		test(f)
	})
}

// RunBothWays is Run twice: on hosts that serve the files of their VMs, and on hosts that copy them whole.
func RunBothWays(t *testing.T, test func(*Fleet)) {
	for _, way := range []string{"served", "whole"} {
		t.Run(way, func(t *testing.T) {
			Run(t, func(f *Fleet) {
				f.WholeFiles = way == "whole"
				test(f)
			})
		})
	}
}

// Pass lets time pass in a bubble, and then waits until every goroutine is blocked.
func (f *Fleet) Pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// Ticks returns the ticks with a label, from all hosts, oldest first.
func (f *Fleet) Ticks(label string) []fakevm.Tick {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(f.ticks), func(tick fakevm.Tick) bool { return tick.Label != label })
}

func (f *Fleet) noteTick(tick fakevm.Tick) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.ticks = append(f.ticks, tick)
}

// Daemon is a Manager on a host. Before Serve, a test may change Options and Namespace.
type Daemon struct {
	*sandbox.Manager
	Options   sandbox.Options
	Namespace string

	Host     *fakevm.Host
	StateDir string
	Store    *volume.Store
	Objects  *testenv.Hooked // its way to the store, for faults

	fleet    *Fleet
	process  *fakevm.Daemon
	lifeline *testenv.Hooked // is cut when it dies
	logLevel slog.LevelVar
	auditLog string
	stopped  bool
}

// NewDaemon returns a daemon on a new host. It is not started yet.
func (f *Fleet) NewDaemon(hostName string) *Daemon {
	d := &Daemon{fleet: f, Host: &fakevm.Host{Name: hostName, WholeFiles: f.WholeFiles, OnTick: f.noteTick}, StateDir: f.TempDir()}
	d.Host.OnHarm = func(err error) { f.Errorf("a guest on host %s is harmed: %v", hostName, err) }
	d.Options = sandbox.Options{HostName: hostName, NoControlSocket: f.inBubble}
	d.Objects = testenv.WithHooks(f.Objects)
	f.Cleanup(d.Host.PowerOff)
	return d
}

// Start starts a daemon on a new host.
func (f *Fleet) Start(hostName string) *Daemon {
	f.Helper()
	return f.NewDaemon(hostName).Serve()
}

// Serve opens the Manager, and starts its scheduler.
func (d *Daemon) Serve() *Daemon {
	d.fleet.Helper()
	d.fleet.Check(d.Open(d.fleet.Context()))
	d.StartScheduler()
	return d
}

// Open opens the Manager.
func (d *Daemon) Open(ctx context.Context) (err error) {
	f := d.fleet
	d.process, d.lifeline = d.Host.NewDaemon(), testenv.WithHooks(d.Objects)
	d.logLevel.Set(slog.LevelWarn)
	log := slog.New(slog.NewTextHandler(f.Output(), &slog.HandlerOptions{Level: &d.logLevel})).With("host", d.Host.Name)
	cfg := volume.Config{Store: f.Bucket.storeConfig(), Namespace: d.Namespace, StateDir: d.StateDir, Log: log}
	if d.Store, err = volume.NewStore(d.lifeline, "store", cfg); err != nil {
		return err
	}
	f.Cleanup(d.Store.Close)
	if d.Manager, err = sandbox.Open(ctx, (*fs.Store)(d.Store), d.process, d.Options); err != nil {
		return err
	}
	f.Cleanup(d.cleanUp)
	return nil
}

// FS returns the store as packages fs and snapshot take it.
func (d *Daemon) FS() *fs.Store { return (*fs.Store)(d.Store) }

// ShutDown is the daemon's orderly shutdown.
func (d *Daemon) ShutDown(ctx context.Context) error {
	d.stopped = true
	return d.Close(ctx)
}

// cleanUp ends the daemon's goroutines, whatever state the test has left it in.
func (d *Daemon) cleanUp() {
	if d.stopped {
		return
	}
	d.logLevel.Set(silent)
	d.Heal()
	if d.fleet.inBubble {
		d.fleet.Pass(time.Second) // for an adoption, which Close would leave to the end of the process
	}
	d.process.Die()
	testenv.Eventually(d.fleet, "the end of the VMs", func() bool { return d.Running() == 0 })
	_ = d.Close(context.Background()) // it fails if the daemon has died
}

// Die ends the daemon as a SIGKILL would, at a moment when all its goroutines are blocked. It
// returns the next daemon for the same host and state, not started yet. It needs a bubble.
func (d *Daemon) Die() *Daemon {
	d.fleet.Helper()
	synctest.Wait()
	next := d.Successor()
	next.StateDir = d.fleet.TempDir()
	d.fleet.Check(d.Host.MoveState(d.StateDir, next.StateDir))
	if d.auditLog != "" { // the goroutines of the dead daemon would go on writing to it
		text, err := os.ReadFile(d.auditLog)
		d.fleet.Check(errors.Join(err, os.WriteFile(next.WithAudit().auditLog, text, 0o600)))
	}
	d.logLevel.Set(silent)
	d.lifeline.Before(func(context.Context, testenv.Call) error { return errors.New("the daemon has died") })
	d.process.Die()
	synctest.Wait()
	return next
}

// LosePower is Die that takes the host's VMs along.
func (d *Daemon) LosePower() *Daemon {
	d.fleet.Helper()
	next := d.Die()
	d.Host.PowerOff()
	return next
}

// Successor returns a daemon with the same host, state directory and options, not started yet.
func (d *Daemon) Successor() *Daemon {
	return &Daemon{
		Options: d.Options, Namespace: d.Namespace, Host: d.Host, StateDir: d.StateDir,
		Objects: testenv.WithHooks(d.fleet.Objects), fleet: d.fleet, auditLog: d.auditLog,
	}
}

// WithAudit gives a daemon that is not started yet an audit log.
func (d *Daemon) WithAudit() *Daemon {
	d.fleet.Helper()
	var err error
	d.auditLog = filepath.Join(d.fleet.TempDir(), "audit")
	d.Options.Audit, err = audit.Open(d.auditLog, slog.Default())
	d.fleet.Check(err)
	return d
}

// Audited returns the entries of the audit log that have an action, or with "" all of them.
func (d *Daemon) Audited(action string) (entries []audit.Entry) {
	d.fleet.Helper()
	text, err := os.ReadFile(d.auditLog)
	d.fleet.Check(err)
	for line := range strings.Lines(string(text)) {
		var entry audit.Entry
		if err := json.Unmarshal([]byte(line), &entry); err != nil {
			d.fleet.Fatalf("the audit log has %q: %v", line, err)
		}
		if action == "" || entry.Action == action {
			entries = append(entries, entry)
		}
	}
	return entries
}
