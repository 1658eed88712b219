package model

import "time"

// FileType is the kind of a file in a guest.
type FileType string

// The types of a FileInfo.
const (
	TypeFile      FileType = "file"
	TypeDirectory FileType = "directory"
	TypeSymlink   FileType = "symlink"
	TypeFIFO      FileType = "fifo"
	TypeSocket    FileType = "socket"
	TypeDevice    FileType = "device"
	TypeMissing   FileType = "missing" // only with StatOptions.MissingOK
)

// FileInfo describes a file in a guest. The guest chose its names, so they are not
// safe to print.
type FileInfo struct {
	Name    string
	Path    string // absolute, and through no symbolic link
	Type    FileType
	Size    int64
	Mode    uint32 // the 12 permission bits
	UID     uint32
	GID     uint32
	ModTime time.Time
	Target  string // of a symbolic link
}

// FilePage is part of a directory's listing.
type FilePage struct {
	Entries []FileInfo
	Next    string // the cursor of the next page, if there is one
}

// FileRange is part of a file. A Length of zero means all the rest.
type FileRange struct{ Offset, Length int64 }

// WriteFileOptions configures the writing of a file.
type WriteFileOptions struct {
	// Mode is the 12 permission bits. By default a new file gets 0644, and an existing
	// one keeps its own.
	Mode    *uint32
	ModTime time.Time
	// NoParents fails where a missing directory would be made.
	NoParents bool
	// IfSHA256, if set, fails with CodeBusy unless the file's content has this hash, in hex. Such writes
	// take turns, so none of them undoes another. A job's writes do not wait for them.
	IfSHA256 string
}

// StatOptions configures the description of a file.
type StatOptions struct {
	// NoFollow describes a symbolic link itself.
	NoFollow bool
	// MissingOK gives TypeMissing, and the Path that a write would make, in place of an error.
	MissingOK bool
}

// MkdirOptions configures the making of a directory.
type MkdirOptions struct {
	Mode *uint32 // 0755 by default
	// Parents makes missing parents too, and accepts a directory that exists.
	Parents bool
}

// FileEntry describes a file, or a symbolic link itself. Its Path is the one by which it was reached,
// and its Target is absolute.
type FileEntry struct {
	FileInfo
	TargetType   FileType // of what a link leads to; TypeMissing for any other file too
	TargetMode   uint32
	Owner, Group string // a name, or else the number
	Metadata     map[string]string
}

// DirWatchOptions configures the watching of a directory in a guest.
type DirWatchOptions struct {
	Recursive bool
	Entries   bool // each event has one, if its file still exists
}

// DirEvent is a change that such a watch has seen.
type DirEvent struct {
	Name string // from the directory, which is itself "."
	// Kind is "create", "write", "chmod", "remove", or "rename" for a name that has moved away.
	Kind  string
	Entry *FileEntry
}
