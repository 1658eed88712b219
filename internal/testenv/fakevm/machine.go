package fakevm

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/guest/agent/pipes"
	"wsfs/internal/guest/netmux"
	"wsfs/sandbox/vmm"
)

var (
	errEnded    = errors.New("the monitor has ended")
	errTimedOut = errors.New("the wait timed out")
)

// forever is a time limit that await never reaches.
const forever time.Duration = -1

// Machine is a monitor and its guest. Its goroutines end when it does.
//
// The guest has one CPU, which is mu: its code runs with mu held, and gives it up only in
// await and unlocked. The unexported methods need mu, unless they say otherwise or take it.
type Machine struct {
	pid   int
	shape vmm.Shape
	life  context.Context
	end   context.CancelFunc

	pipes    pipes.Table // a save loses them, as the thaw after a resume would end them
	link     netmux.Link
	arrivals atomic.Uint64 // numbers the calls

	mu      sync.Mutex // guards the fields below
	changed sync.Cond
	memory

	storage                  // only its dir changes
	written map[int64][]byte // by page, what it has written since the monitor started
	syncing bool             // a syncDisk is under way
	mounted bool             // it has made the write to its disk that follows a boot or restore

	daemon   *Daemon // the one that started or adopted it
	outlives bool
	console  string
	conns    map[int]net.Conn // by stream

	stopped     bool // between Save and Continue
	stalled     bool // it waits for a page of its memory
	hung        bool
	networkBusy bool      // a session of link is under way
	steps       int       // how many are under way
	lastFreeze  uint64    // the arrival number of the last freeze or thaw
	countedTo   time.Time // how far memory.Ran is up to date
}

func startMachine(d *Daemon, files storage, shape vmm.Shape, mem memory) *Machine {
	m := &Machine{daemon: d, storage: files, shape: shape, memory: mem, written: map[int64][]byte{}, conns: map[int]net.Conn{}, countedTo: time.Now()}
	if len(m.Seeds) == 0 {
		m.dirty(kernelPage)
	}
	m.changed.L, m.link.Serve = &m.mu, m.serveInbound
	m.life, m.end = context.WithCancel(context.Background())
	for _, f := range m.Mounts {
		f.machine = m
	}
	d.host.add(m)
	for _, j := range mem.Jobs {
		go m.run(j)
	}
	return m
}

// await gives up the CPU until the VM runs and ready is true, or for at most limit.
func (m *Machine) await(limit time.Duration, ready func() bool) error {
	deadline := time.Now().Add(limit)
	if limit > 0 {
		defer time.AfterFunc(limit, func() { m.update(func() {}) }).Stop()
	}
	for {
		switch {
		case m.life.Err() != nil:
			return errEnded
		case m.stopped, m.stalled:
		case ready():
			return nil
		case limit != forever && !time.Now().Before(deadline):
			return errTimedOut
		}
		m.changed.Wait()
	}
}

func always() bool { return true }

// unlocked gives up the CPU while wait runs.
func (m *Machine) unlocked(wait func()) error {
	m.mu.Unlock()
	wait()
	m.mu.Lock()
	return m.await(forever, always)
}

// update takes mu for a change, and wakes all who wait.
func (m *Machine) update(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	m.changed.Broadcast()
}

// onCPU takes mu, and runs do as soon as the VM runs.
func (m *Machine) onCPU(do func() error) (err error) {
	m.update(func() {
		if err = m.await(forever, always); err == nil {
			err = do()
		}
	})
	return err
}

// step runs do once the jobs are thawed. A freeze waits for it.
func (m *Machine) step(do func() error) error {
	if err := m.await(forever, func() bool { return !m.Frozen }); err != nil {
		return err
	}
	m.steps++
	defer m.changed.Broadcast()
	defer func() { m.steps-- }()
	return do()
}

// runningTime returns how long the jobs have been able to run since the boot. It must also be
// called before Frozen or stopped changes.
func (m *Machine) runningTime() time.Duration {
	if !m.Frozen && !m.stopped {
		m.Ran += time.Since(m.countedTo)
	}
	m.countedTo = time.Now()
	return m.Ran
}

// runOn takes mu, and lets a VM continue under a daemon.
func (m *Machine) runOn(d *Daemon) error {
	m.update(func() {
		m.runningTime()
		m.daemon, m.stopped = d, false
	})
	if m.life.Err() != nil {
		return errEnded
	}
	return nil
}

// orphan takes mu, and deals with the death of a daemon.
func (m *Machine) orphan(d *Daemon) {
	m.mu.Lock()
	ours, outlives := m.daemon == d, m.outlives
	m.mu.Unlock()
	switch {
	case ours && outlives:
		m.BreakStreams()
	case ours:
		m.Kill()
	}
}

// Kill ends the monitor.
func (m *Machine) Kill() {
	m.update(m.end)
	m.BreakStreams()
	m.pipes.Abandon(pipes.FileCalls)
	m.pipes.Abandon(pipes.Others)
}

// Crash is Kill with last words on the console.
func (m *Machine) Crash(console string) {
	m.update(func() { m.console = console })
	m.Kill()
}

// BreakStreams closes every connection. The daemon is expected to make new ones.
func (m *Machine) BreakStreams() {
	m.update(func() {
		for _, conn := range m.conns {
			_ = conn.Close()
		}
	})
}

// Hang makes the agent leave all new calls unanswered. The jobs run on.
func (m *Machine) Hang() { m.update(func() { m.hung = true }) }

// Touch makes a served guest's kernel read all its memory. It returns at once, and the VM stands
// still until that is done.
func (m *Machine) Touch() {
	m.mu.Lock()
	m.stalled = m.isServed()
	m.mu.Unlock()
	go m.update(func() { _ = m.touch() }) // which crashes the VM if it fails
}

// PID returns the monitor's process ID, which no real process has.
func (m *Machine) PID() int { return m.pid }

// Dir returns the VM's directory.
func (m *Machine) Dir() string { return get(m, &m.dir) }

// Served reports whether the VM's files are served, rather than whole in its directory.
func (m *Machine) Served() bool { return get(m, &m.storage).isServed() }

// Hostname returns the name that the guest was last given.
func (m *Machine) Hostname() string { return get(m, &m.Name) }

func (m *Machine) consoleText() string { return get(m, &m.console) }

// get takes mu to read one field.
func get[T any](m *Machine, field *T) T {
	m.mu.Lock()
	defer m.mu.Unlock()
	return *field
}
