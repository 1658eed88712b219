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
	// Whiteout is the character device 0:0, by which a layer of an overlay hides a name. It leads to no driver.
	Whiteout
)

// String returns the type's name, as used in messages.
func (t Type) String() string {
	if t < File || t > Whiteout {
		return fmt.Sprintf("type %d", uint8(t))
	}
	return [...]string{"file", "directory", "symlink", "hard link", "FIFO", "socket", "device", "whiteout"}[t-File]
}

// Entry describes one name in a tree.
type Entry struct {
	// Path is clean, relative and slash-separated, and may contain any byte except NUL. The root is
	// ".".
	Path string
	Type Type
	// Mode is the 12 permission bits, as chmod(2) takes them.
	Mode     uint32
	UID, GID uint32
	// ModTime has nanosecond precision. It may lie outside the years that
	// UnixNano can express.
	ModTime time.Time
	// Size is the length of a File, holes included, and zero for other types.
	Size int64
	// Link is the target of a Symlink. For a HardLink it is the Path of an earlier entry other
	// than a Dir, from which the HardLink takes all its other attributes.
	Link string
	// Xattrs maps the names of extended attributes to their raw values. POSIX ACLs are among
	// them, as Linux has them.
	Xattrs map[string]string
}

// Extent is a range of a file that has data.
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
