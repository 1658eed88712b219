// Package vmm is the seam between sandboxes and virtual machine monitors. A
// driver only starts, saves, restores, adopts and kills a VM, and gives byte streams to
// it; all that happens inside goes through the guest protocol.
package vmm

import (
	"context"
	"net"
)

// The files of a VM, within its directory. A monitor runs in that directory and
// knows them by these names alone, so a VM can be restored in another.
const (
	KernelFile  = "kernel"
	InitrdFile  = "initrd"
	ImageFile   = "image.ext4" // the read-only disk
	DiskFile    = "disk.ext4"  // the writable disk
	MemoryFile  = "memory"     // flat guest RAM; whole only after Save
	DevicesFile = "devices"    // CPU and device state, written by Save

	// ModulesFile is a second read-only disk, with the kernel's modules. A VM has that device only if
	// it has this file, so Restore must find the one that Boot did.
	ModulesFile = "modules.ext4"
)

// Shape is the virtual hardware of a VM. It cannot change between Save and
// Restore.
type Shape struct {
	MemoryMiB int `json:"memory_mib"`
	CPUs      int `json:"cpus"`
	Streams   int `json:"streams"` // byte streams to the guest, numbered from 0
}

// Driver runs VMs on one kind of monitor. Contexts bound a call, never the life
// of the VM that it returns. A save or restore has no other time limit.
type Driver interface {
	// Platform describes the VMs that Boot starts.
	Platform() Platform

	// Boot starts a VM from the kernel, initramfs and disks in dir. It returns
	// before the guest is up.
	Boot(ctx context.Context, dir string, shape Shape) (Machine, error)

	// CanRestore says why a VM that was saved on a platform cannot run here.
	CanRestore(saved Platform) error

	// Restored describes the VM that Restore makes of one that CanRestore accepts.
	// Its next Save must be recorded with this platform.
	Restored(saved Platform) Platform

	// Restore continues a saved VM from the disks, memory and device state in
	// dir. It may change DiskFile and MemoryFile in place; the other files
	// may be hard links that other VMs share.
	Restore(ctx context.Context, dir string, shape Shape, saved Platform) (Machine, error)

	// Adopt takes over a monitor of this driver's that Host.FindMonitor has found, and
	// lets its VM run on if a Save had stopped it.
	Adopt(ctx context.Context, monitor Monitor) (Machine, error)
}

// Monitor is a monitor's process. For the real drivers it is a *Process.
type Monitor interface {
	// Kill ends the monitor and waits for that. It may be repeated.
	Kill()

	// PID returns the monitor's process ID.
	PID() int

	// Exited is closed when the monitor has ended, for whatever reason.
	Exited() <-chan struct{}
}

// Machine is a monitor that this process controls.
type Machine interface {
	Monitor

	// Dial connects to a stream, and may wait until the guest has opened it. A
	// stream has one connection at a time, and Save may break it.
	Dial(ctx context.Context, stream int) (net.Conn, error)

	// Save stops the CPUs and writes the VM's state. The files in its directory
	// then stay unchanged until Continue, which must also follow a failed Save.
	Save(ctx context.Context) error

	// Continue lets a VM run on after Save.
	Continue(ctx context.Context) error

	// Outlive lets the monitor run on when this process ends.
	Outlive()

	// Console returns the last output of the guest's console and of the monitor.
	// The guest controls this text.
	Console() string
}
