package vmm

import (
	"context"
	"io"
	"os"
	"path/filepath"
)

// A VM gets its memory and disks in one of two ways. Either they are whole files in its
// directory, which is all that a Driver needs. Or the engine serves them from the store through a
// FileServer, and the monitor fetches only what the guest touches.

// PageSize is the grain at which a guest's memory is tracked.
const PageSize = 4096

// File is a read-only disk, or saved memory, that the engine serves. Its methods are safe for
// concurrent use. They wait for as long as the store is away, and return early only when ctx ends
// or the data is damaged.
type File interface {
	Size() int64
	// Read fills dst, which lies within the file.
	Read(ctx context.Context, offset int64, dst []byte) error
}

// Disk is a File that the guest can write. A write survives the daemon once it has returned.
type Disk interface {
	File
	// Write stores up to 1 MiB in one step.
	Write(ctx context.Context, offset int64, data []byte) error
	// Discard makes a range read as zeros.
	Discard(ctx context.Context, offset, length int64) error
	// Flush makes the writes so far survive a power cut.
	Flush(ctx context.Context) error
}

// Served has the names under which a VM's files are offered. A VM that boots has no Memory, and
// any may lack Modules.
type Served struct{ Image, Disk, Modules, Memory string }

// HasModules reports whether the VM in dir has a modules disk. With whole files, s is nil.
func (s *Served) HasModules(dir string) bool {
	if s != nil {
		return s.Modules != ""
	}
	_, err := os.Stat(filepath.Join(dir, ModulesFile))
	return err == nil
}

// FileServer starts VMs on files that the engine serves. Such a VM outlives the daemon. Its
// reads and writes then wait until a successor offers the files again, under the same names.
type FileServer interface {
	// Unavailable returns why new VMs need whole files on this host, or nil. The VMs of an
	// earlier daemon are served all the same.
	Unavailable() error

	// Offer serves a file until withdraw is called, which waits for the calls under way. A name
	// stands for one content for ever, apart from the writes to a Disk. Several may offer the
	// same read-only name, and their VMs then share its pages on the host.
	Offer(name string, file File) (withdraw func())

	// Boot and Restore are those of Driver, with only the kernel and DevicesFile in dir. The VM
	// writes to a private copy of its memory, so its Save writes DevicesFile alone, unless it is a
	// MemoryWriter. Either kind of Restore accepts what either kind of VM has saved.
	Boot(ctx context.Context, dir string, shape Shape, files Served) (Machine, error)
	Restore(ctx context.Context, dir string, shape Shape, saved Platform, files Served) (Machine, error)

	// OpenRAM returns the memory of a VM that this or an earlier FileServer has started. That of a
	// VM which has booted can be opened only after a Save, and holds until the VM continues.
	OpenRAM(machine Machine, shape Shape) (RAM, error)

	// Close ends the serving. VMs that still run wait for a successor.
	Close()
}

// ServedDriver is a Driver that a FileServer can use.
type ServedDriver interface {
	// CanServe says why this release of the monitor cannot run on served files.
	CanServe() error
	// On returns a Driver whose Boot and Restore are those of FileServer, for one VM.
	On(files Served, launch Launch) Driver
}

// MemoryWriter is a Machine whose memory may be out of reach in its monitor's process.
type MemoryWriter interface {
	// MemoryFile returns the path to which Save writes all the memory, or "" if it does not.
	MemoryFile() string
}

// Pages is a run of pages of a guest's memory.
type Pages struct{ First, Count int64 }

// RAM is the memory of a running monitor, with the layout of MemoryFile. It is safe for
// concurrent use. Its lists are in order.
type RAM interface {
	io.ReaderAt
	io.Closer

	// Written returns the pages that may differ from those that the VM began with.
	Written() ([]Pages, error)
	// Touched returns the pages that the VM has read or written.
	Touched() ([]Pages, error)
	// Free returns pages that a stopped guest's kernel has no use for, so that their content
	// does not matter. layout is the address that the agent gives for the kernel's description
	// of its own memory.
	Free(layout uint64) ([]Pages, error)
}
