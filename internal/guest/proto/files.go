package proto

// TaskFile runs a FileCall. It uses a pipe even for operations without data, so that a retried call
// does not run the operation twice.
const TaskFile Task = "file.call"

// FileOp is what a FileCall does.
type FileOp string

// The operations, with their streams and results.
const (
	FileRead   FileOp = "read"  // writes the bytes
	FileWrite  FileOp = "write" // reads the bytes → FileInfo
	FileStat   FileOp = "stat"  // → FileInfo
	FileList   FileOp = "list"  // writes a Listing as JSON, since it may not fit in a frame
	FileMkdir  FileOp = "mkdir"
	FileRemove FileOp = "remove"
	FilePack   FileOp = "pack"   // writes an archive → tarutil.Summary
	FileUnpack FileOp = "unpack" // reads an archive → tarutil.Summary
	FileOwn    FileOp = "own"    // reads paths beneath Path, each ended by a NUL, and gives them to the user
	FileLocate FileOp = "locate" // → Location; the released agent lacks it
)

// HasInput reports whether the operation reads a stream.
func (op FileOp) HasInput() bool {
	return op == FileWrite || op == FileUnpack || op == FileOwn || op == RootWrite
}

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

// FileCall is one file operation, run as one user. Names are byte slices, because JSON strings must
// be UTF-8.
type FileCall struct {
	Op   FileOp `json:"file_op"`
	Path []byte `json:"path"` // absolute, unless Op.AsRoot
	User string `json:"user,omitempty"`

	Offset    int64     `json:"offset,omitempty"`     // read
	Length    int64     `json:"length,omitempty"`     // read: bytes, or zero for all; list: entries
	Mode      *uint32   `json:"mode,omitempty"`       // write, mkdir
	ModTime   *UnixTime `json:"mod_time,omitempty"`   // write
	Recursive bool      `json:"recursive,omitempty"`  // write, mkdir: make parents; remove
	NoFollow  bool      `json:"no_follow,omitempty"`  // stat
	MissingOK bool      `json:"missing_ok,omitempty"` // stat
	Name      []byte    `json:"name,omitempty"`       // list: start after this name; pack, unpack: as in tarutil; locate: as for unpack
	Stream    int       `json:"stream,omitempty"`     // locate: of the mount
	ToWrite   bool      `json:"to_write,omitempty"`   // locate

	Metadata map[string]string `json:"metadata,omitempty"` // RootWrite
}

// Location lets the host copy a tree in one of its FUSE mounts by itself. It tells which directory
// a path leads to for a user, and who that user is. A symlink at the end is not followed.
//
// It is zero if the result could differ from that of a copy in the guest:
//   - The path does not lead to a directory of the mount.
//   - Something else is mounted in the tree.
//   - With ToWrite, the mount is read-only there, or a job uses fanotify.
type Location struct {
	Node uint64 `json:"node,omitempty"`
	Account
	Groups []uint32 `json:"groups,omitempty"`
	Umask  uint32   `json:"umask,omitempty"`
}

// UnixTime is seconds and nanoseconds. It replaces time.Time, whose JSON form cannot express every
// year that a file's time may have.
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

// Listing is one page of a directory, sorted by the bytes of the names.
type Listing struct {
	Dir     []byte     `json:"dir"` // resolved
	Entries []FileInfo `json:"entries"`
	Next    []byte     `json:"next,omitempty"` // the Name to send for the next page, if there is one
}
