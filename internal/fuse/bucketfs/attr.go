package bucketfs

import (
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/storage/s3io"
	"wsfs/internal/workspace/vfs"
)

// forever is how long the kernel may cache what changes only through itself.
const forever = 24 * time.Hour

// attrs are the attributes of a node that its object has as metadata.
type attrs struct {
	Perm  uint32   `json:"perm"`
	Mtime vfs.Time `json:"mtime"`
	// UID and GID count only if Owned is set.
	Owned bool   `json:"owned,omitempty"`
	UID   uint32 `json:"uid,omitempty"`
	GID   uint32 `json:"gid,omitempty"`
}

// attrChange is a change of attrs. A nil field changes nothing.
type attrChange struct {
	Perm  *uint32   `json:"perm,omitempty"`
	Mtime *vfs.Time `json:"mtime,omitempty"`
	UID   *uint32   `json:"uid,omitempty"`
	GID   *uint32   `json:"gid,omitempty"`
}

// changeOf returns what a SETATTR request changes besides the size. No access time is kept.
func changeOf(in *fuse.SetAttrIn) (c attrChange) {
	if in.Valid&fuse.FATTR_MODE != 0 {
		c.Perm = new(in.Mode)
	}
	if in.Valid&fuse.FATTR_UID != 0 {
		c.UID = new(in.Uid)
	}
	if in.Valid&fuse.FATTR_GID != 0 {
		c.GID = new(in.Gid)
	}
	switch {
	case in.Valid&fuse.FATTR_MTIME == 0:
	case in.Valid&fuse.FATTR_MTIME_NOW != 0:
		c.Mtime = new(now())
	default:
		c.Mtime = &vfs.Time{Sec: int64(in.Mtime), Nsec: min(in.Mtimensec, 999_999_999)}
	}
	return c
}

// owner returns the owner that is shown.
func (t *nodeTable) owner(a attrs) vfs.Owner {
	if a.Owned && t.opts.KeepOwners {
		return vfs.Owner{UID: a.UID, GID: a.GID}
	}
	return t.opts.Owner
}

// changed returns attributes after a change.
func (t *nodeTable) changed(a attrs, c attrChange) attrs {
	if c.Perm != nil {
		a.Perm = *c.Perm & 0o777
	}
	if c.Mtime != nil {
		a.Mtime = *c.Mtime
	}
	owner := t.owner(a)
	if c.UID != nil {
		owner.UID = *c.UID
	}
	if c.GID != nil {
		owner.GID = *c.GID
	}
	if t.opts.KeepOwners && owner != t.owner(a) {
		a.Owned, a.UID, a.GID = true, owner.UID, owner.GID
	}
	return a
}

// setAttrs changes a node's attributes here. A dirty file takes them into its upload.
func (t *nodeTable) setAttrs(n *node, c attrChange) {
	before := n.attrs
	n.attrs = t.changed(before, c)
	t.log.nodeChanged(n)
	if n.dirty() && n.attrs != before {
		t.markDirty(n, c.Mtime != nil) // the time is the last thing that touch and tar give an empty file
	}
}

// metadata returns attributes as an object of a type has them.
func (a attrs) metadata(fileType uint32) s3io.Attributes {
	return s3io.Attributes{
		Type: fileType, Perm: a.Perm, HasPerm: true, Mtime: time.Unix(a.Mtime.Sec, int64(a.Mtime.Nsec)),
		UID: a.UID, GID: a.GID, HasUID: a.Owned, HasGID: a.Owned,
	}
}

// describe gives a node the attributes that its object had, no earlier than n.checked.
func (t *nodeTable) describe(n *node, o object) {
	if o.attributes == nil || n.Unstored || n.dirty() {
		return
	}
	if n.Modified = o.Modified; n.checked.Unix() <= o.Modified+1 {
		n.Modified = 0 // another change may yet get the same time
	}
	t.log.nodeChanged(n)
	a := *o.attributes
	if n.Dir {
		if n.marker != nil && *n.marker == a {
			return // its time here may be later, from a change of its names
		}
		n.marker = &a
	}
	c := attrChange{Mtime: &vfs.Time{Sec: o.Modified}}
	if !a.Mtime.IsZero() {
		c.Mtime = &vfs.Time{Sec: a.Mtime.Unix(), Nsec: uint32(a.Mtime.Nanosecond())}
	}
	if a.HasPerm {
		c.Perm = &a.Perm
	}
	if a.HasUID {
		c.UID = &a.UID
	}
	if a.HasGID {
		c.GID = &a.GID
	}
	n.attrs = t.changed(n.attrs, c)
}

// stored records that a node's object was just written here, with its attributes.
func (t *nodeTable) stored(n *node, etag string) {
	if n.Dir {
		n.marker = new(n.metadata(n.fileType()))
	} else {
		n.ETag = etag
	}
	n.Modified, n.Unstored, n.checked = 0, false, time.Now()
	t.log.nodeChanged(n)
}

func (t *nodeTable) fillAttr(out *fuse.Attr, n *node) {
	sec, nsec, size, owner := uint64(n.Mtime.Sec), n.Mtime.Nsec, uint64(n.Size-n.Grown), t.owner(n.attrs)
	*out = fuse.Attr{
		Ino: n.ID, Size: size, Blocks: (size + 511) / 512, Blksize: blockSize, Mode: n.fileType() | n.Perm,
		Atime: sec, Mtime: sec, Ctime: sec, Atimensec: nsec, Mtimensec: nsec, Ctimensec: nsec,
		Owner: fuse.Owner{Uid: owner.UID, Gid: owner.GID},
	}
	if n.Dir {
		out.Size, out.Blksize = vfs.BlockSize, vfs.BlockSize
	}
	if n.named() {
		out.Nlink = 1 // a directory's subdirectories are not counted
	}
}

// timeLeft returns for how much longer a node counts as matching the bucket.
func (t *nodeTable) timeLeft(n *node) time.Duration {
	return t.opts.Refresh - min(time.Since(n.checked), t.opts.Refresh)
}

// attrLifetime returns how long the kernel may cache a node's attributes. Each lookup
// renews them, so this matters for a file that is open.
func (t *nodeTable) attrLifetime(n *node) time.Duration {
	switch {
	case n.Grown > 0 || n.permanent && n.marker == nil:
		return 0
	case n.Dir:
		return forever
	case n.watched():
		return t.timeLeft(n)
	}
	return t.opts.Refresh
}

// fillAttrOut describes a node in the reply to GETATTR or SETATTR.
func (t *nodeTable) fillAttrOut(out *fuse.AttrOut, n *node) {
	out.SetTimeout(t.attrLifetime(n))
	t.fillAttr(&out.Attr, n)
}

// fillEntry describes a node in a reply, and counts that as a lookup by the kernel. The
// kernel may cache the name for what is left of the refresh time.
func (t *nodeTable) fillEntry(out *fuse.EntryOut, n *node) {
	lifetime := t.timeLeft(n)
	if n.permanent {
		lifetime = forever
	} else if n.dirty() {
		lifetime = t.opts.Refresh
	}
	n.Lookups++
	n.expires, n.Misnamed, n.held = time.Now().Add(lifetime), false, false
	t.log.nodeChanged(n)
	out.NodeId = n.ID
	out.SetEntryTimeout(lifetime)
	out.SetAttrTimeout(t.attrLifetime(n))
	t.fillAttr(&out.Attr, n)
}

func (n *node) fileType() uint32 {
	switch {
	case n.Dir:
		return syscall.S_IFDIR
	case n.Link:
		return syscall.S_IFLNK
	}
	return syscall.S_IFREG
}
