package proto

import "strings"

// These operations have root's rights, and give what they create to the call's user. Their paths are as
// for FromHome, and they make missing parents. The released agent lacks them.
const (
	RootRead   FileOp = rootPrefix + "read"   // as FileRead
	RootWrite  FileOp = rootPrefix + "write"  // as FileWrite, and replaces the metadata → Entry, with only its paths
	RootStat   FileOp = rootPrefix + "stat"   // → Entry
	RootWalk   FileOp = rootPrefix + "list"   // writes a line with an Entry for all down to the depth Length, each directory before its content
	RootMkdir  FileOp = rootPrefix + "mkdir"  // → Entry
	RootMove   FileOp = rootPrefix + "move"   // to the path Name, on any filesystem → Entry
	RootRemove FileOp = rootPrefix + "remove" // removes a tree, if there is one

	rootPrefix = "root."
)

// AsRoot reports whether the operation is one of those.
func (op FileOp) AsRoot() bool { return strings.HasPrefix(string(op), rootPrefix) }

// A file's metadata are its extended attributes whose names have a prefix, which E2B's programs expect.
const (
	MetadataPrefix = "user.e2b."
	MaxMetadata    = 4096 // bytes of those names and values together
)

// MaxEntry bounds the JSON of an Entry or a Change.
const MaxEntry = 64 << 10

// Entry describes a file, or a symlink itself. Its Path is the one by which it was reached, and its
// Target is resolved.
type Entry struct {
	FileInfo
	Resolved   []byte            `json:"resolved,omitempty"`    // Path without symlinks, after a write or a move
	TargetMode uint32            `json:"target_mode,omitempty"` // of what a symlink leads to, if that exists
	Owner      string            `json:"owner,omitempty"`       // empty if the ID has no name
	Group      string            `json:"group,omitempty"`
	Metadata   map[string]string `json:"metadata,omitempty"`
}
