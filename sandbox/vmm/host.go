package vmm

import (
	"context"
	"log/slog"
)

// Host is a Driver together with the files that its VMs boot from. It is all that the
// engine needs of the machine that it runs on.
type Host interface {
	Driver

	// Traits says how this host's monitor uses the host's disk.
	Traits() Traits

	// PlaceKernel puts KernelFile and InitrdFile into a VM's directory.
	PlaceKernel(dir string) error

	// ModulesDisk returns the path of the disk with that kernel's modules, or "" if it has none.
	ModulesDisk() string

	// MakeBuiltInImage writes the read-only disk of the image busybox:host to path.
	MakeBuiltInImage(ctx context.Context, path string) error

	// MakeDisk writes an empty root disk to path.
	MakeDisk(ctx context.Context, path string, size int64) error

	// Fingerprint identifies all that a freshly booted guest's memory depends on, apart
	// from its shape and its disks. With builtInImage it covers that image too.
	Fingerprint(builtInImage bool) (string, error)

	// ServeFiles returns the FileServer for the VMs whose directories are in dir. It keeps its own
	// files there too, and takes over from an earlier daemon's.
	ServeFiles(dir string, log *slog.Logger) (FileServer, error)

	// FindMonitor returns the monitor that an earlier daemon left running in dir, or
	// ErrNoMonitor. After any other error a monitor may be running there.
	FindMonitor(dir string) (Monitor, error)
}

// Traits are the differences between monitors that matter when the host's disk is full.
type Traits struct {
	// MapsMemoryFile is set if, with whole files, the guest's RAM is MemoryFile itself. The
	// monitor then dies if a page that the guest touches finds no room.
	MapsMemoryFile bool

	// WaitsForSpace is set if a write to the root disk waits for room, rather than fail.
	WaitsForSpace bool
}
