// Package tarutil reads and writes tar archives of a directory tree under one
// policy: whatever a [Writer] writes a [Reader] accepts, and whatever a Reader
// yields is safe to apply in order.
//
// An archive is a tar stream, plain or compressed. A member is one named item
// in it, and an [Entry] is a member after validation. A file's data is its
// bytes outside holes; limits and counts are charged on data, never on holes.
// A symlink is data too: its target is kept as it is and never followed.
//
// [ArchiveDir], [ExtractDir] and [UpdateDir] connect both to a plain directory.
// [Pack] and [Unpack] are the two halves of a copy such as cp makes.
package tarutil

import (
	"fmt"
	"time"
)

// Type is the kind of an entry.
type Type uint8

// The types of entry. A Reader never yields a Socket or a Device, and a Writer
// only reports them as left out.
const (
	File Type = iota + 1
	Dir
	Symlink
	HardLink
	FIFO
	Socket
	Device
)

// String returns the type as messages name it.
func (t Type) String() string {
	if t < File || t > Device {
		return fmt.Sprintf("type %d", uint8(t))
	}
	return [...]string{"file", "directory", "symlink", "hard link", "FIFO", "socket", "device"}[t-File]
}

// Entry describes one name in a tree.
type Entry struct {
	// Path is clean, relative and slash-separated, and may hold any byte but
	// NUL. The root is ".".
	Path string
	Type Type
	// Mode holds the 12 permission bits, as chmod(2) takes them.
	Mode     uint32
	UID, GID uint32
	// ModTime has nanosecond precision. It may lie outside the years that
	// UnixNano can express.
	ModTime time.Time
	// Size is the length of a File, holes included, and zero for other types.
	Size int64
	// Link is the target of a Symlink, or the Path of the earlier File, Symlink or
	// FIFO that a HardLink shares. A HardLink takes all other attributes from that.
	Link string
	// Xattrs maps the names of extended attributes to their raw values.
	Xattrs map[string]string
}

// Extent is a range of a file that holds data.
type Extent struct {
	Offset, Length int64
}

func (e Extent) end() int64 { return e.Offset + e.Length }

func dataSize(extents []Extent) (n int64) {
	for _, e := range extents {
		n += e.Length
	}
	return n
}

// validExtents reports whether extents ascend without overlap inside size bytes.
func validExtents(extents []Extent, size int64) bool {
	var end int64
	for _, e := range extents {
		if e.Offset < end || e.Length < 0 || e.Offset > size || e.Length > size-e.Offset {
			return false
		}
		end = e.end()
	}
	return true
}
