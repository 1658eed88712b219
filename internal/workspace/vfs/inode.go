package vfs

import (
	"encoding/binary"
	"fmt"
	"syscall"
	"time"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/storage/wire"
)

// Limits of a workspace.
const (
	RootIno       = 1
	MaxName       = 255
	MaxTarget     = 4095
	MaxFileSize   = 1 << 50
	MaxXattrValue = 64 << 10
	MaxXattrList  = 64 << 10
	BlockSize     = 4096

	chunkSize = volume.ChunkSize
	permBits  = 0o7777
)

// Time is a point in time, to the nanosecond and with the whole range of time_t.
type Time struct {
	Sec  int64
	Nsec uint32
}

// TimeOf converts from the standard type.
func TimeOf(t time.Time) Time { return Time{t.Unix(), uint32(t.Nanosecond())} }

// Time converts to the standard type.
func (t Time) Time() time.Time { return time.Unix(t.Sec, int64(t.Nsec)) }

// Owner is a user and a group.
type Owner struct {
	UID uint32 `json:"uid"`
	GID uint32 `json:"gid"`
}

// Inode is the attributes of a file of any type.
type Inode struct {
	Ino  uint64
	Mode uint32 // type and permissions
	Owner
	Nlink uint32 // zero once it has no name
	Rdev  uint32
	Size  uint64 // for a directory, the number of entries

	Atime, Mtime, Ctime, Birth Time

	Target string // of a symbolic link

	chunks     uint64 // how many exist
	xattrBytes uint64 // names and values
}

// Type returns the S_IFMT bits.
func (n *Inode) Type() uint32 { return n.Mode & syscall.S_IFMT }

// Is reports whether two inodes, of any two trees, are versions of one file. The number alone does
// not say so, since forks give the same numbers to different files. All roots are one directory.
func (n *Inode) Is(other *Inode) bool {
	return n.Mode != 0 && n.Ino == other.Ino && n.Type() == other.Type() && (n.Birth == other.Birth || n.Ino == RootIno)
}

// IsDir reports whether n is a directory.
func (n *Inode) IsDir() bool { return n.Type() == syscall.S_IFDIR }

// IsRegular reports whether n is a regular file.
func (n *Inode) IsRegular() bool { return n.Type() == syscall.S_IFREG }

// IsWhiteout reports whether n is the character device 0:0, by which an overlay's layer hides a name.
func (n *Inode) IsWhiteout() bool { return n.Type() == syscall.S_IFCHR && n.Rdev == 0 }

// HasXattrs reports whether n has any extended attribute.
func (n *Inode) HasXattrs() bool { return n.xattrBytes > 0 }

// HasHoles reports whether a regular file lacks any of its chunks.
func (n *Inode) HasHoles() bool { return n.chunks*chunkSize < n.Size }

// Allocated returns the bytes of n's data and attributes. Holes count for
// nothing, at the grain of a chunk.
func (n *Inode) Allocated() int64 {
	return int64(min(n.chunks*chunkSize, (n.Size+BlockSize-1)/BlockSize*BlockSize) + n.xattrBytes)
}

func (n *Inode) touch(now Time) { n.Mtime, n.Ctime = now, now }

// times lists the times in their stored order.
func (n *Inode) times() [4]*Time { return [4]*Time{&n.Ctime, &n.Mtime, &n.Atime, &n.Birth} }

func (n *Inode) encode() string {
	b := make([]byte, 0, 96)
	for _, v := range [...]uint64{uint64(n.Mode), uint64(n.UID), uint64(n.GID), uint64(n.Nlink), uint64(n.Rdev), n.Size, n.chunks, n.xattrBytes} {
		b = binary.AppendUvarint(b, v)
	}
	for _, t := range n.times() {
		b = binary.AppendUvarint(binary.AppendVarint(b, t.Sec), uint64(t.Nsec))
	}
	return string(wire.AppendBytes(b, n.Target))
}

func (n *Inode) decode(ino uint64, value string) error {
	in := wire.NewReader(value)
	n.Ino = ino
	for _, field := range [...]*uint32{&n.Mode, &n.UID, &n.GID, &n.Nlink, &n.Rdev} {
		*field = uint32(in.Uint())
	}
	n.Size, n.chunks, n.xattrBytes = in.Uint(), in.Uint(), in.Uint()
	for _, t := range n.times() {
		*t = Time{in.Int(), uint32(in.Uint())}
	}
	n.Target = in.Bytes()
	if in.Err() != nil {
		return fmt.Errorf("malformed inode %d: %w", ino, pack.ErrDamaged)
	}
	return nil
}
