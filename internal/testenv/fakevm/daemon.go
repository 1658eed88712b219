package fakevm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"wsfs/sandbox/vmm"
)

var errDaemonDead = errors.New("the daemon has died")

// Daemon is a Host as one process sees it.
type Daemon struct {
	host *Host
	life context.Context
	end  context.CancelCauseFunc
}

var _ vmm.Host = (*Daemon)(nil)

// NewDaemon returns the vmm.Host for a new process.
func (h *Host) NewDaemon() *Daemon {
	d := &Daemon{host: h}
	d.life, d.end = context.WithCancelCause(context.Background())
	return d
}

// Die does to the monitors what the end of the process would. Those that were told to outlive
// it lose their connections, and the rest end. To the dead daemon's goroutines all of them
// seem to have ended, and nothing that those goroutines do reaches a monitor.
func (d *Daemon) Die() {
	d.end(errDaemonDead)
	for _, m := range d.host.Machines() {
		m.orphan(d)
	}
}

// begin returns why an operation may not go ahead.
func (d *Daemon) begin(ctx context.Context, op string, m *Machine) error {
	if err := context.Cause(d.life); err != nil {
		return err
	}
	return cmp.Or(d.host.before(op, m), context.Cause(d.life), context.Cause(ctx))
}

// Platform implements vmm.Driver.
func (d *Daemon) Platform() vmm.Platform { return d.host.platform() }

// CanRestore implements vmm.Driver.
func (d *Daemon) CanRestore(saved vmm.Platform) error {
	if here := d.Platform(); saved.Driver != here.Driver || saved.CPU != here.CPU {
		return fmt.Errorf("it was saved by the driver %q on the CPU %q, and this host has %q on %q", saved.Driver, saved.CPU, here.Driver, here.CPU)
	}
	return nil
}

// Restored implements vmm.Driver.
func (d *Daemon) Restored(saved vmm.Platform) vmm.Platform { return saved.RestoredOn(d.Platform()) }

// Traits implements vmm.Host.
func (*Daemon) Traits() vmm.Traits { return vmm.Traits{} }

// Fingerprint implements vmm.Host.
func (d *Daemon) Fingerprint(bool) (string, error) {
	return fmt.Sprint(d.Platform(), d.host.Kernel, d.host.Modules, d.host.NoFUSE), nil
}

// PlaceKernel implements vmm.Host.
func (*Daemon) PlaceKernel(dir string) error {
	return errors.Join(os.WriteFile(filepath.Join(dir, vmm.KernelFile), nil, 0o600), os.WriteFile(filepath.Join(dir, vmm.InitrdFile), nil, 0o600))
}

// ModulesDisk implements vmm.Host.
func (d *Daemon) ModulesDisk() string { return d.host.Modules }

// MakeBuiltInImage implements vmm.Host.
func (*Daemon) MakeBuiltInImage(_ context.Context, path string) error {
	return os.WriteFile(path, []byte("the built-in image"), 0o600)
}

// MakeDisk implements vmm.Host.
func (d *Daemon) MakeDisk(_ context.Context, path string, size int64) error {
	document, _ := documentOf(newDisk(size, d.host.ImageFiles))
	return writeSparse(path, diskFileSize, map[int64][]byte{0: document})
}

// Boot implements vmm.Driver.
func (d *Daemon) Boot(ctx context.Context, dir string, shape vmm.Shape) (vmm.Machine, error) {
	return d.boot(ctx, storage{host: d.host, dir: dir}, shape)
}

func (d *Daemon) boot(ctx context.Context, files storage, shape vmm.Shape) (vmm.Machine, error) {
	if err := d.begin(ctx, Boot, nil); err != nil {
		return nil, err
	}
	return d.start(ctx, files, shape, func(ctx context.Context) (memory, error) { return bootMemory(ctx, files) })
}

// Restore implements vmm.Driver.
func (d *Daemon) Restore(ctx context.Context, dir string, shape vmm.Shape, saved vmm.Platform) (vmm.Machine, error) {
	return d.restore(ctx, storage{host: d.host, dir: dir}, shape, saved)
}

func (d *Daemon) restore(ctx context.Context, files storage, shape vmm.Shape, saved vmm.Platform) (vmm.Machine, error) {
	if err := cmp.Or(d.begin(ctx, Restore, nil), d.CanRestore(saved)); err != nil {
		return nil, err
	}
	return d.start(ctx, files, shape, func(ctx context.Context) (memory, error) { return loadMemory(ctx, files, shape) })
}

func (d *Daemon) start(ctx context.Context, files storage, shape vmm.Shape, load func(context.Context) (memory, error)) (vmm.Machine, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(d.life, cancel)()
	mem, err := load(ctx)
	if err != nil {
		d.host.noteHarm(err)
		return nil, err
	}
	m := startMachine(d, files, shape, mem)
	if err := context.Cause(d.life); err != nil { // Die may have missed it
		m.Kill()
		return nil, err
	}
	return d.handleOf(m), nil
}

// FindMonitor implements vmm.Host.
func (d *Daemon) FindMonitor(dir string) (vmm.Monitor, error) {
	for _, m := range d.host.Machines() {
		if m.Dir() == dir {
			return d.handleOf(m), nil
		}
	}
	return nil, vmm.ErrNoMonitor
}

// Adopt implements vmm.Driver.
func (d *Daemon) Adopt(ctx context.Context, monitor vmm.Monitor) (vmm.Machine, error) {
	h, ok := monitor.(*handle)
	if !ok {
		return nil, errors.New("that monitor is not a fake one")
	}
	if err := d.begin(ctx, Adopt, h.machine); err != nil {
		return nil, err
	}
	if err := h.machine.runOn(d); err != nil {
		return nil, err
	}
	return h, nil
}

// handle is a daemon's reference to a monitor.
type handle struct {
	daemon  *Daemon
	machine *Machine
	life    context.Context // ends with the daemon or the monitor
}

func (d *Daemon) handleOf(m *Machine) *handle {
	life, end := context.WithCancel(m.life)
	context.AfterFunc(d.life, end)
	return &handle{daemon: d, machine: m, life: life}
}

func (h *handle) PID() int                { return h.machine.pid }
func (h *handle) Exited() <-chan struct{} { return h.life.Done() }
func (h *handle) Console() string         { return h.machine.consoleText() }

func (h *handle) Kill() {
	if h.daemon.life.Err() == nil {
		h.machine.Kill()
	}
	<-h.Exited()
}

func (h *handle) Outlive() {
	m := h.machine
	m.mu.Lock()
	defer m.mu.Unlock()
	m.outlives = m.outlives || h.daemon.life.Err() == nil
}

func (h *handle) Dial(ctx context.Context, stream int) (net.Conn, error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	return h.machine.connect(h.daemon, stream)
}

func (h *handle) Save(ctx context.Context) error {
	if err := h.daemon.begin(ctx, Save, h.machine); err != nil {
		return err
	}
	return h.machine.save()
}

func (h *handle) Continue(ctx context.Context) error {
	if err := h.daemon.begin(ctx, Continue, h.machine); err != nil {
		return err
	}
	return h.machine.runOn(h.daemon)
}
