package fakevm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/sandbox/vmm"
)

// Host is a machine that runs fake VMs. The zero value is ready to use. Change its fields
// only while no daemon is at work on it.
type Host struct {
	Name string

	// A VM can be restored only on a host with the same CPU.
	CPU string
	// Kernel is part of the fingerprint, so hosts that differ in it share no template.
	Kernel string
	// Modules is the path of the kernel's modules disk, if it has one.
	Modules string
	// NoFUSE gives the guests that boot here a kernel without FUSE.
	NoFUSE bool
	// NoMirror gives them the agent of the last release, which copies a bridge's whole tree.
	NoMirror bool
	// WholeFiles keeps the host from serving files to new VMs.
	WholeFiles bool
	// ImageFiles are in every image, by their absolute paths.
	ImageFiles map[string]string

	// OnTick is called for each tick command, with its guest stopped. It must not wait, nor
	// call a method of a Machine.
	OnTick func(Tick)
	// OnHarm is told of what would crash a real guest or damage its disk: files that are not of
	// one instant or that change beneath it, and saved memory that it can no longer read. The
	// fake one then crashes, or does not start.
	OnHarm func(error)

	// Hydrated counts the bytes of the archives that bridges have taken.
	Hydrated atomic.Int64

	offers offers

	mu       sync.Mutex // guards the fields below
	machines []*Machine // all that were started
	hook     Hook
}

// Tick shows that a job has made progress.
type Tick struct {
	Host     string // Host.Name
	PID      int    // of the monitor
	Hostname string // the guest's, which is its sandbox's name
	Label    string
	Count    int // the job's ticks so far, this one included
	At       time.Time
}

// The operations of a monitor. A Hook gets one of these, or a proto.Op.
const (
	Boot     = "boot"
	Restore  = "restore"
	Adopt    = "adopt"
	Save     = "save"
	Continue = "continue"
)

// Hook runs before each operation of a monitor and each call to an agent. It may wait. An
// error refuses the operation; a *proto.Error gives an agent's refusal its code. For Boot
// and Restore, m is nil.
type Hook func(op string, m *Machine) error

// SetHook replaces the hook. Nil removes it.
func (h *Host) SetHook(hook Hook) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.hook = hook
}

// Refuse sets a hook that fails one kind of operation.
func (h *Host) Refuse(refused string, err error) {
	h.SetHook(func(op string, _ *Machine) error {
		if op == refused {
			return err
		}
		return nil
	})
}

func (h *Host) before(op string, m *Machine) error {
	h.mu.Lock()
	hook := h.hook
	h.mu.Unlock()
	if hook == nil {
		return nil
	}
	return hook(op, m)
}

// noteHarm reports whether err is a harm, and passes it on if so.
func (h *Host) noteHarm(err error) bool {
	_, isHarm := errors.AsType[harm](err)
	if isHarm && h.OnHarm != nil {
		h.OnHarm(err)
	}
	return isHarm
}

func (h *Host) platform() vmm.Platform {
	return vmm.Platform{Driver: "fake", Version: "1.0", Accelerator: vmm.TCG, CPUModel: vmm.HostCPU, CPU: h.CPU}
}

// add gives a monitor its process ID. The IDs are above any that Linux gives out.
func (h *Host) add(m *Machine) {
	const firstPID = 1 << 23
	h.mu.Lock()
	defer h.mu.Unlock()
	m.pid = firstPID + len(h.machines)
	h.machines = append(h.machines, m)
}

// Machines returns the monitors that run, oldest first.
func (h *Host) Machines() []*Machine {
	h.mu.Lock()
	all := slices.Clone(h.machines)
	h.mu.Unlock()
	return slices.DeleteFunc(all, func(m *Machine) bool { return m.life.Err() != nil })
}

// Machine returns the running monitor of the guest with a host name, or nil.
func (h *Host) Machine(hostname string) *Machine {
	for _, m := range h.Machines() {
		if m.Hostname() == hostname {
			return m
		}
	}
	return nil
}

// PowerOff ends every monitor. Their guests lose what they had not synced.
func (h *Host) PowerOff() {
	for _, m := range h.Machines() {
		m.Kill()
	}
}

// MoveState copies a state directory as it is now, and has the monitors that run in it use
// the copy. A test cannot end the goroutines of a daemon that dies. So it calls MoveState and
// Daemon.Die, gives the copy to the next daemon, and leaves the original to those goroutines.
func (h *Host) MoveState(from, to string) error {
	for _, m := range h.Machines() {
		m.mu.Lock()
		defer m.mu.Unlock() // no guest writes its disk during the copy
		if rest, inside := strings.CutPrefix(m.dir, from+"/"); inside {
			m.dir = filepath.Join(to, rest)
		}
	}
	return filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return fmt.Errorf("copy the state directory: %w", err)
		}
		target := to + strings.TrimPrefix(path, from)
		if entry.IsDir() {
			return os.MkdirAll(target, 0o700)
		}
		if !entry.Type().IsRegular() {
			return nil
		}
		return copySparse(path, target)
	})
}
