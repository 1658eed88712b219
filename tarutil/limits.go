package tarutil

import (
	"cmp"
	"errors"
	"math"
)

// Limits bounds an archive. A zero field takes its value from [DefaultLimits].
type Limits struct {
	// Bytes bounds the data of all files together. A member's headers count too, beyond their first
	// 32 KiB.
	Bytes int64
	// Members bounds the number of members, plus parent directories that have no member of their
	// own.
	Members int64
	// Depth bounds the number of components in a path.
	Depth int
	// NameLength bounds the bytes in a whole path.
	NameLength int
}

// DefaultLimits returns the limits that apply where none is given.
func DefaultLimits() Limits {
	return Limits{Bytes: 256 << 30, Members: 5_000_000, Depth: 1024, NameLength: 4096}
}

// Bounds that cannot be changed. The first four are those of Linux.
const (
	maxComponent  = 255
	maxLinkTarget = 4095
	maxXattrName  = 255
	maxXattrValue = 64 << 10

	maxHeaderBytes  = 8 << 20   // of all extension headers of one member
	maxExtensions   = 16        // extension headers before one member
	freeHeaderBytes = 32 << 10  // of one member, not charged to Limits.Bytes
	maxExtents      = 1 << 20   // in one sparse map
	maxPadding      = 16 << 20  // of zeros after the end of an archive
	maxWindow       = 128 << 20 // of a zstd or xz decoder
	maxID           = math.MaxUint32 - 1
	noID            = math.MaxUint32 // -1, which tells chown to leave the ID unchanged
	maxInt64        = math.MaxInt64
)

func (l Limits) withDefaults() (Limits, error) {
	if l.Bytes < 0 || l.Members < 0 || l.Depth < 0 || l.NameLength < 0 {
		return l, errors.New("a limit on archives is negative: give a positive number, or 0 for the default")
	}
	d := DefaultLimits()
	return Limits{
		Bytes:      cmp.Or(l.Bytes, d.Bytes),
		Members:    cmp.Or(l.Members, d.Members),
		Depth:      cmp.Or(l.Depth, d.Depth),
		NameLength: cmp.Or(l.NameLength, d.NameLength),
	}, nil
}
