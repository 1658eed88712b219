package record

import (
	"cmp"

	"wsfs/sandbox/model"
)

// Hardware is the size of a VM. A zero field says nothing.
type Hardware struct {
	MemoryMiB int   `json:"memory_mib,omitempty"`
	CPUs      int   `json:"cpus,omitempty"`
	DiskBytes int64 `json:"disk_bytes,omitempty"`
}

// AtBoot returns the record with the hardware that a boot gives the sandbox.
func (r Record) AtBoot() Record {
	r.Shape.MemoryMiB, r.Shape.CPUs = cmp.Or(r.Wanted.MemoryMiB, r.Shape.MemoryMiB), cmp.Or(r.Wanted.CPUs, r.Shape.CPUs)
	r.DiskBytes = max(r.DiskBytes, r.Wanted.DiskBytes)
	return r
}

// Pending returns the parts of the hardware that the next boot changes.
func (r *Record) Pending() model.Hardware {
	next := r.AtBoot()
	return model.Hardware{
		MemoryMiB: unless(r.Shape.MemoryMiB, next.Shape.MemoryMiB), CPUs: unless(r.Shape.CPUs, next.Shape.CPUs),
		DiskBytes: unless(r.DiskBytes, next.DiskBytes),
	}
}

// unless returns value, or zero if that is the usual one.
func unless[T comparable](usual, value T) (zero T) {
	if value == usual {
		return zero
	}
	return value
}

// TakeHardware gives a sandbox the disk of a checkpoint that it goes back to, and with warm the
// machine that the memory needs. Its next boot returns to what it has now.
func (r *Record) TakeHardware(from Record, warm bool) {
	own := r.AtBoot()
	if warm && r.Shape != from.Shape {
		r.Shape, r.Wanted.MemoryMiB, r.Wanted.CPUs = from.Shape, own.Shape.MemoryMiB, own.Shape.CPUs
	}
	if r.DiskBytes != from.DiskBytes {
		r.DiskBytes, r.Wanted.DiskBytes = from.DiskBytes, own.DiskBytes
	}
}
