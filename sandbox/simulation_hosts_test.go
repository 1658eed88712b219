package sandbox

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing/synctest"
	"time"

	"wsfs/fs"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv/fakevm"
	"wsfs/sandbox/vmm"
)

// All hosts are in one process, and the engine needs no help to tell them apart. It judges a
// daemon to be dead by the file locks in its own state directory, which a copy of that
// directory does not have. Leases from other state directories count until they run out.

const (
	simStoreID = "store"

	// These delays before a daemon starts are not times.
	simWhenHealed time.Duration = -1
	simNever      time.Duration = -2
)

// simHost is a machine. It always has a daemon, which may not have started yet.
type simHost struct {
	sim    *simulation
	name   string
	vms    *fakevm.Host
	outage atomic.Pointer[simOutage]
	daemon atomic.Pointer[simDaemon]

	// These belong to the goroutine that runs the scenario.
	troubled bool // it has had an outage or a crash
	gone     bool // it never comes back
}

// simDaemon is one process.
type simDaemon struct {
	sim      *simulation
	host     *simHost
	number   int
	stateDir string
	vms      *fakevm.Daemon
	life     context.Context
	end      context.CancelFunc
	started  atomic.Bool
	manager  atomic.Pointer[Manager] // nil until Open returns
}

func (d *simDaemon) String() string { return fmt.Sprint(d.host.name, d.number) }
func (d *simDaemon) crashed() bool  { return d.life.Err() != nil }

// vmDirs returns the directory that has those of the VMs.
func (d *simDaemon) vmDirs() string {
	return filepath.Join(d.stateDir, "vms", simStoreID, volume.DefaultNamespace)
}

func (s *simulation) addHost(name string, wholeFiles bool) {
	h := &simHost{sim: s, name: name}
	h.vms = &fakevm.Host{Name: name, WholeFiles: wholeFiles, OnTick: func(tick fakevm.Tick) { s.noteTick(h, tick) }}
	h.vms.OnHarm = func(err error) { s.failf(brokeInstant, "a guest on host %s: %v", name, err) }
	h.vms.SetHook(h.beforeVMCall)
	s.hosts = append(s.hosts, h)
	h.newDaemon(1).start(0)
}

// beforeVMCall makes the slow calls take time, in which a fault can strike.
func (h *simHost) beforeVMCall(op string, m *fakevm.Machine) error {
	switch op {
	case string(proto.OpConfigure):
		h.sim.noteConnected(h, m)
	case string(proto.OpEndJobs):
		h.sim.noteJobsEnded(h, m)
		time.Sleep(10 * time.Millisecond)
	case fakevm.Save:
		h.sim.noteSave(h, m)
		time.Sleep(10 * time.Millisecond)
	case fakevm.Boot, fakevm.Restore, fakevm.Adopt, fakevm.Continue:
		time.Sleep(10 * time.Millisecond)
	}
	return nil
}

func (h *simHost) newDaemon(number int) *simDaemon {
	d := &simDaemon{sim: h.sim, host: h, number: number, vms: h.vms.NewDaemon()}
	d.stateDir = filepath.Join(h.sim.dir, d.String())
	d.life, d.end = context.WithCancel(context.Background())
	h.daemon.Store(d)
	return d
}

// start runs the daemon after a delay, until it dies.
func (d *simDaemon) start(delay time.Duration) {
	var due <-chan time.Time
	if delay >= 0 {
		due = time.After(delay)
	}
	returning := d.sim.returning
	if delay == simNever {
		returning = nil
	}
	d.sim.processes.Go(func() {
		select {
		case <-due:
		case <-returning:
		case <-d.life.Done():
			return
		}
		d.started.Store(true)
		d.run()
	})
}

func (d *simDaemon) run() {
	d.sim.tracef("%s starts", d)
	store, err := volume.NewStore(simLink{d}, simStoreID, volume.Config{StateDir: d.stateDir, Log: slog.New(simLog{simDaemon: d})})
	if err != nil {
		d.sim.must(err)
		return
	}
	defer store.Close()
	opts := Options{HostName: d.host.name, Lease: simLease, GuestTimeout: 3 * simLease, NoControlSocket: true}
	m, err := Open(context.Background(), (*fs.Store)(store), d.vms, opts)
	if err != nil {
		d.sim.must(err)
		return
	}
	m.StartScheduler()
	d.manager.Store(m)

	// The end of a process would end its goroutines. Here they have to unwind, which has no
	// effect on the store, the VMs or the next daemon's state directory.
	<-d.life.Done()
	_ = m.Close(d.life)
	for _, v := range m.registry.abandoned {
		_, _ = v.mounts.Close(d.life), v.files.Close(d.life)
		v.claim.End()
	}
	m.dir.Close()
}

// die cuts the daemon off from the store and its VMs.
func (d *simDaemon) die() {
	d.end()
	d.vms.Die()
}

// simCrash says what ends together with a daemon.
type simCrash string

const (
	simDaemonOnly simCrash = "its VMs run on"
	simWithVMs    simCrash = "its VMs end too"
	simPowerCut   simCrash = "its host loses power"
)

// crash ends the host's daemon at this instant. The next one starts after a delay, on a copy
// of the state directory as it is now.
func (h *simHost) crash(kind simCrash, delay time.Duration) {
	synctest.Wait()
	s, dead := h.sim, h.daemon.Load()
	if !dead.started.Load() {
		return
	}
	s.tracef("FAULT: %s ends, and %s", dead, kind)
	next := h.newDaemon(dead.number + 1)
	s.must(h.vms.MoveState(dead.stateDir, next.stateDir))
	dead.die()
	if kind != simDaemonOnly {
		for _, m := range h.vms.Machines() {
			s.killVM(h, m)
		}
	}
	if kind == simPowerCut || dead.number%2 == 1 { // a cache would hide what the collector has freed too soon
		s.must(os.RemoveAll(filepath.Join(next.stateDir, "cache")))
	}
	if kind == simPowerCut {
		s.notePowerCut(h)
		next.loseUnsyncedFiles()
	}
	h.troubled, h.gone = true, delay == simNever
	next.start(delay)
}

// loseUnsyncedFiles makes the state directory look as it may after a loss of power. It has no
// saved memory, no cached images, and only the journals of root disks, which guests have flushed.
// Its run marks are from another boot.
func (d *simDaemon) loseUnsyncedFiles() {
	lost, _ := filepath.Glob(filepath.Join(d.vmDirs(), "*", vmm.MemoryFile+"*")) // fails only on a bad pattern
	for _, file := range d.journalFiles() {
		if journal := filepath.Dir(file); volume.HasUsersFiles(filepath.Base(filepath.Dir(journal))) {
			lost = append(lost, journal)
		}
	}
	for _, path := range append(lost, filepath.Join(d.stateDir, "images")) {
		d.sim.must(os.RemoveAll(path))
	}
	marks, _ := filepath.Glob(filepath.Join(d.vmDirs(), "*", "run"))
	for _, path := range marks {
		mark, err := os.ReadFile(path)
		d.sim.must(err)
		_, rest, _ := strings.Cut(string(mark), " ")
		d.sim.must(os.WriteFile(path, []byte("an-earlier-boot "+rest), 0o600))
	}
}

// troubled reports whether any host has had an outage or a crash.
func (s *simulation) troubled() bool {
	return slices.ContainsFunc(s.hosts, func(h *simHost) bool { return h.troubled })
}

// shutDown is SIGTERM: the daemon closes its Manager, and ends after a while at the latest.
func (h *simHost) shutDown(patience, delay time.Duration) {
	d := h.daemon.Load()
	m := d.manager.Load()
	if m == nil {
		return
	}
	h.sim.tracef("FAULT: %s is told to shut down", d)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	h.sim.tracef("%s has closed: %v", d, m.Close(ctx))
	if len(m.registry.abandonedNames()) > 0 {
		h.sim.reach(reachedAbandoned)
	}
	h.crash(simDaemonOnly, delay)
}
