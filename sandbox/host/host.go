// Package host finds out how this machine can run VMs, and provides the files that they
// boot from. `snapd setup` installs the guest kernel that it needs.
package host

import (
	"context"
	"sync"

	"wsfs/internal/vmimage/boot"
	"wsfs/sandbox/firecracker"
	"wsfs/sandbox/vmm"
)

// Host is the vmm.Host of this machine.
type Host struct {
	vmm.Driver

	reason  string // why that driver was chosen
	kernel  *boot.Kernel
	opts    Options
	digests digests

	serving struct { // set by WholeFiles
		sync.Once
		obstacle      error
		driver        vmm.ServedDriver
		userNamespace bool // each monitor needs one
	}
}

// Options configures Open. An empty choice is "auto".
type Options struct {
	// GuestDir is where the guest kernel is installed. The default is that of `snapd setup`.
	GuestDir string

	// Agent is the path of the program snapd-guest. By default it is beside this program.
	Agent string

	// Driver is "firecracker", "qemu", or "auto" for the first that works.
	Driver string

	// Accelerator is "kvm", "tcg" for emulation, or "auto" for KVM if it works.
	Accelerator string

	// CPUModel is "host", which is the default, "x86-64-v2" or "x86-64-v3".
	CPUModel string

	// Firecracker configures that driver. With a jailer no other is tried.
	Firecracker firecracker.Options

	// WholeFiles copies each VM's memory and disks to this host and back, even if they could be
	// served from the store.
	WholeFiles bool

	// Reprobe tries KVM again, rather than trust the remembered outcome.
	Reprobe bool

	// Progress, if set, is told before a wait of several seconds.
	Progress func(string)
}

// Open finds the kernel and the agent, and chooses how to run VMs.
func Open(ctx context.Context, opts Options) (_ *Host, err error) {
	if opts.GuestDir == "" {
		if opts.GuestDir, err = boot.DefaultDir(); err != nil {
			return nil, err
		}
	}
	h := &Host{opts: opts}
	if h.kernel, err = boot.LoadKernel(opts.GuestDir); err != nil {
		return nil, err
	}
	if opts.Agent == "" {
		if h.opts.Agent, err = boot.FindAgent(); err != nil {
			return nil, err
		}
	}
	if err := h.choose(ctx); err != nil {
		return nil, err
	}
	if err := h.setCPUModel(ctx); err != nil {
		return nil, err
	}
	return h, nil
}

// Choice says how a host runs VMs.
type Choice struct {
	vmm.Platform
	Jailed bool   // Firecracker runs under its jailer
	Reason string // why this driver and accelerator were chosen
	Kernel string // the release of the guest kernel
}

// Choice returns what Open has chosen.
func (h *Host) Choice() Choice {
	return Choice{Platform: h.Platform(), Jailed: h.jailed(), Reason: h.reason, Kernel: h.kernel.Release}
}

// Traits implements vmm.Host. Firecracker writes the memory file only at a save, which can
// fail safely, but it cannot make a guest wait for room.
func (h *Host) Traits() vmm.Traits {
	isQEMU := h.Platform().Driver != firecracker.Name
	return vmm.Traits{MapsMemoryFile: isQEMU, WaitsForSpace: isQEMU}
}

// FindMonitor implements vmm.Host.
func (h *Host) FindMonitor(dir string) (vmm.Monitor, error) {
	process, err := vmm.FindProcess(dir)
	if err != nil {
		return nil, err
	}
	return process, nil
}

func (h *Host) jailed() bool { return h.opts.Firecracker.Jailer != "" }
