package bucketfs

import (
	"strings"
	"sync/atomic"
	"syscall"
	"time"
	"unicode/utf8"

	"wsfs/internal/storage/s3io"
	"wsfs/internal/workspace/vfs"
)

const (
	maxKey = 1024 // S3's limit

	filePerm = 0o644
	dirPerm  = 0o755
)

// nodeRecord is the part of a node that Save and the recovery log record.
type nodeRecord struct {
	ID      uint64 `json:"id"`
	Name    string `json:"name,omitempty"`
	Lookups uint64 `json:"lookups,omitempty"`
	ETag    string `json:"etag,omitempty"` // empty for a file that was never uploaded
	Size    int64  `json:"size,omitempty"` // with what the spool file adds, if there is one
	Dir     bool   `json:"dir,omitempty"`
	Link    bool   `json:"link,omitempty"`
	attrs
	// Modified is the time of the object or marker that attrs were read from, or 0.
	Modified int64 `json:"modified,omitempty"`

	// Unstored marks a node from format 1 whose mode or time the bucket does not have. It is
	// kept after the kernel forgets it.
	Unstored bool `json:"kept,omitempty"`
	// Retained keeps a node that was Unseen after the kernel forgets it.
	Retained bool `json:"retained,omitempty"`
	// Followed is an ID from when the node last moved on to someone else's version, or 0.
	Followed uint64 `json:"followed,omitempty"`
	// Grown is how many appended bytes stay hidden until the kernel has dropped its pages.
	Grown int64 `json:"grown,omitempty"`
	// Covered marks a directory whose name an old marker has.
	Covered bool `json:"covered,omitempty"`
	// Emptied keeps a directory whose last object we may have removed.
	Emptied bool `json:"emptied,omitempty"`
	// Unlinked says that the node lost its name through this mount. Any other node
	// without a name is stale.
	Unlinked bool `json:"unlinked,omitempty"`
	// Opened says that a program has opened this version.
	Opened bool `json:"opened,omitempty"`
	// Unseen marks someone else's replacement of a version that was opened here,
	// until it is opened too.
	Unseen bool `json:"unseen,omitempty"`
	// Misnamed marks a conflict copy or partial copy that the kernel knows only by its
	// old name.
	Misnamed bool `json:"misnamed,omitempty"`
	// Resizing says that a truncate request is under way and will upload the file. A
	// successor leaves the upload to that request, which comes again.
	Resizing bool `json:"resizing,omitempty"`
	// Interrupted marks a file whose writer may have been killed, until it is closed
	// and has nothing more to upload.
	Interrupted bool `json:"interrupted,omitempty"`
	// Refused is the last request that was not allowed to rename over the node.
	Refused uint64 `json:"refused,omitempty"`
	// Unremoved is the last request that renamed the node and could not remove its old key.
	Unremoved uint64 `json:"unremoved,omitempty"`
}

// node is a directory, or one version of an object: a file or a symlink.
type node struct {
	nodeRecord
	parent     *node // nil for the root, and once the node has lost its name
	children   map[string]*node
	spool      *spoolFile // nil unless the content is on the local disk
	content    uint64     // identifies its bytes in the Budget
	handles    int
	writers    int  // the handles that are open for writing
	appenders  int  // those of the writers that have O_APPEND
	permanent  bool // the root, a mount point, or an ancestor of one
	mountPoint bool
	inNextStep bool // it is in recoveryLog.nodes
	held       bool // it was looked up ahead of the kernel

	showing chan struct{} // set while follower.showGrowth notifies the kernel

	checked time.Time // when it was last known to match the bucket
	expires time.Time // when the kernel will look its name up again

	// These are for a directory.
	changed    time.Time        // a listing from before this may be wrong about names that have no node
	complete   time.Time        // when its children were known to be all its names
	misses     int              // lookups of unlisted files since the last resolver.refreshPage
	listedMany bool             // a page of it had manyNames
	refreshing bool             // resolver.refreshPage is listing it
	marker     *s3io.Attributes // what its marker had when it was last read or written
}

var lastContentID atomic.Uint64

func newNode(r nodeRecord) *node {
	n := &node{nodeRecord: r, content: lastContentID.Add(1)}
	if r.Dir {
		n.children = map[string]*node{}
	}
	return n
}

func now() vfs.Time {
	t := time.Now()
	return vfs.Time{Sec: t.Unix(), Nsec: uint32(t.Nanosecond())}
}

// dirty reports whether a node has content that is not in the bucket.
func (n *node) dirty() bool { return n.spool != nil && n.spool.Dirty }

// remoteSize returns how many of a file's first bytes are only in the bucket.
func (n *node) remoteSize() int64 {
	if n.spool != nil {
		return n.spool.Base
	}
	return n.Size
}

// watched reports whether a node is a file that is open only for reading, and that this
// mount has not removed.
func (n *node) watched() bool {
	return !n.Dir && n.handles > 0 && n.writers == 0 && !n.dirty() && !n.Unlinked
}

// matches reports whether a listing shows a file's object unchanged, with its metadata.
func (n *node) matches(e entry) bool {
	return !n.Dir && !e.Dir && n.ETag == e.ETag && n.Modified == e.Modified
}

// named reports whether a path leads to a node.
func (n *node) named() bool { return n.parent != nil || n.permanent }

// within reports whether a node is dir, or lies beneath it.
func (n *node) within(dir *node) bool {
	for ; n != nil; n = n.parent {
		if n == dir {
			return true
		}
	}
	return false
}

// place is a name in a directory. With an empty name it is the node itself.
type place struct {
	node *node
	name string
}

func (p place) child() *node { return p.node.children[p.name] }

// dirKey returns the prefix of the keys in a directory.
func dirKey(key string) string {
	if key == "" {
		return ""
	}
	return key + "/"
}

// checkName refuses what cannot be both a file's name and a part of a key. Some
// servers take a backslash for a slash, and trim blanks, before they resolve "..".
func checkName(name string) error {
	switch {
	case len(name) > vfs.MaxName:
		return syscall.ENAMETOOLONG
	case !utf8.ValidString(name):
		return syscall.EILSEQ
	case name == "" || strings.ContainsAny(name, "/\x00"):
		return syscall.EINVAL
	}
	for part := range strings.SplitSeq(name, `\`) {
		part = strings.TrimSpace(part)
		if part == "." || part == ".." {
			return syscall.EINVAL
		}
	}
	return nil
}
