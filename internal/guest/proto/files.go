package proto

// TaskFile runs a FileCall. It takes a pipe even where no bytes flow, so that a
// repeat does nothing twice.
const TaskFile Task = "file.call"

// FileOp is what a FileCall does.
type FileOp string

// The operations, with their streams and results.
const (
	FileRead   FileOp = "read"  // writes the bytes
	FileWrite  FileOp = "write" // reads the bytes → FileInfo
	FileStat   FileOp = "stat"  // → FileInfo
	FileList   FileOp = "list"  // writes a Listing as JSON, which a frame might not hold
	FileMkdir  FileOp = "mkdir"
	FileRemove FileOp = "remove"
	FilePack   FileOp = "pack"   // writes an archive → tarutil.Summary
	FileUnpack FileOp = "unpack" // reads an archive → tarutil.Summary
)

// The bounds of file calls.
const (
	MaxPath    = 4095 // bytes
	MaxListing = 1000 // entries
)

// The codes of a file call's Error, besides CodeNoSpace and CodeNoUser.
const (
	CodeNoFile       = "no_file"
	CodeFileExists   = "file_exists"
	CodePermission   = "permission"
	CodeReadOnly     = "read_only"
	CodeIsDirectory  = "is_directory"
	CodeNotDirectory = "not_directory"
	CodeNotEmpty     = "not_empty"
	CodeSpecialFile  = "special_file"
	CodeBadPath      = "bad_path"
	CodeBadArchive   = "bad_archive"
)

// FileCall is one operation, as one user. Names are bytes, since JSON's strings
// are UTF-8.
type FileCall struct {
	Op   FileOp `json:"file_op"`
	Path []byte `json:"path"` // absolute
	User string `json:"user,omitempty"`

	Offset    int64     `json:"offset,omitempty"`     // read
	Length    int64     `json:"length,omitempty"`     // read: bytes, or zero for all; list: entries
	Mode      *uint32   `json:"mode,omitempty"`       // write, mkdir
	ModTime   *UnixTime `json:"mod_time,omitempty"`   // write
	Recursive bool      `json:"recursive,omitempty"`  // write, mkdir: make parents; remove
	NoFollow  bool      `json:"no_follow,omitempty"`  // stat
	MissingOK bool      `json:"missing_ok,omitempty"` // stat
	Name      []byte    `json:"name,omitempty"`       // list: the one before the first; pack, unpack: as in tarutil
}

// UnixTime is seconds and nanoseconds. A file's time may lie outside the years
// that JSON can name.
type UnixTime [2]int64

// FileInfo describes a file.
type FileInfo struct {
	Path    []byte   `json:"path"` // resolved; in a Listing, only the name
	Mode    uint32   `json:"mode"` // with the type; zero for a file that is missing
	Size    int64    `json:"size"`
	UID     uint32   `json:"uid"`
	GID     uint32   `json:"gid"`
	ModTime UnixTime `json:"mod_time"`
	Target  []byte   `json:"target,omitempty"`
}

// Listing is a part of a directory, in the order of the names' bytes.
type Listing struct {
	Dir     []byte     `json:"dir"` // resolved
	Entries []FileInfo `json:"entries"`
	Next    []byte     `json:"next,omitempty"` // the Name that asks for the rest, if there is any
}
