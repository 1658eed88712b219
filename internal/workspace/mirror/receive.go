// Package mirror is the workspace's side of a bridge. It applies the changes that a guest sends, lists
// a tree for the guest, and finds the part of a tree that the guest lacks. Package tracker is the
// other side, and package changes has the format.
package mirror

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"syscall"

	"wsfs/internal/guest/changes"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// recordsPerMember bounds the records of a stream, other than chunks, by the limit on members.
const recordsPerMember = 4

// ErrOutOfStep reports changes that start from another tree. The guest needs a listing.
var ErrOutOfStep = errors.New("the changes do not fit the workspace's tree")

// isMirrored reports whether there is a file, and of a type that an archive can have.
func isMirrored(n *vfs.Inode) bool {
	t := ops.EntryType(n)
	return t != 0 && t != tarutil.Socket && t != tarutil.Device
}

// Receive applies a guest's changes to a Revision, with their owners swapped, and finishes it. It
// trusts nothing in src. The result obeys the rules of an archive with those limits, and a breach of
// them is a *tarutil.Error. Past the quota, the error wraps ENOSPC directly.
func Receive(to *vfs.Revision, src io.Reader, owners vfs.OwnerMap, limits tarutil.Limits) (root volume.Root, err error) {
	defaults := tarutil.DefaultLimits()
	members := cmp.Or(limits.Members, defaults.Members)
	r := &receiver{
		to: to, owners: owners, limits: limits, files: []uint64{changes.Root: vfs.RootIno},
		recordsLeft: members * recordsPerMember, bytesLeft: cmp.Or(limits.Bytes, defaults.Bytes),
	}
	stream := changes.NewReader(src)
	if err = stream.Each(r.apply); err == nil {
		err = expectEnd(stream)
	}
	if err == nil {
		root, err = to.Finish(func(path string) error { return limits.Check(&tarutil.Entry{Path: path}) })
	}
	if err == nil && root.Inodes > members {
		err = &tarutil.Error{Reason: fmt.Sprintf("the tree has more than the limit of %d files", members)}
	}
	return root, explain(err)
}

// expectEnd also gets the error of a sender that has failed after its last record.
func expectEnd(stream *changes.Reader) error {
	_, err := io.ReadFull(stream.Rest(), make([]byte, 1))
	if err == io.EOF { //nolint:errorlint // a wrapped one is a failure
		return nil
	}
	return cmp.Or(err, fmt.Errorf("%w: bytes follow its end", changes.ErrMalformed))
}

// explain puts the filesystem's refusals into words.
func explain(err error) error {
	switch errno, _ := err.(syscall.Errno); errno { //nolint:errorlint // a wrapped one is not the filesystem's
	case 0:
		return err
	case syscall.ENOSPC:
		return fmt.Errorf("the changes do not fit the workspace's quota: %w", err)
	case syscall.E2BIG, syscall.EFBIG:
		return &tarutil.Error{Reason: "a file, or its extended attributes, are larger than a workspace allows"}
	default:
		return fmt.Errorf("%w: %s", ErrOutOfStep, errno.Error())
	}
}

type receiver struct {
	to     *vfs.Revision
	owners vfs.OwnerMap
	limits tarutil.Limits
	files  []uint64 // the inode of each number in the stream

	recordsLeft, bytesLeft int64
}

func (r *receiver) apply(c *changes.Record) error {
	if max(c.File, c.Dir) >= uint64(len(r.files)) {
		return fmt.Errorf("%w: it names an unknown file", changes.ErrMalformed)
	} else if err := r.charge(c); err != nil {
		return err
	}
	file, dir := r.files[c.File], r.files[c.Dir]
	switch c.Op {
	case changes.Find:
		n, err := r.to.Lookup(dir, c.Name)
		r.files = append(r.files, n.Ino)
		return err
	case changes.Make, changes.Set:
		spec, xattrs, err := r.check(c)
		if err != nil {
			return err
		} else if c.Op == changes.Set {
			return r.to.Set(file, spec, xattrs)
		}
		file, err = r.to.Make(dir, c.Name, spec, xattrs)
		r.files = append(r.files, file)
		return err
	case changes.Link:
		return r.to.Link(dir, c.Name, file)
	case changes.Unlink:
		return r.to.Unlink(dir, c.Name)
	case changes.Chunk:
		return r.to.PutChunk(file, c.Index, c.Data)
	}
	return fmt.Errorf("%w: it has a record of kind %d", changes.ErrMalformed, c.Op)
}

// charge keeps a stream from going on for ever. A chunk counts for at least the block that it takes
// on a disk.
func (r *receiver) charge(c *changes.Record) error {
	if c.Op == changes.Chunk {
		r.bytesLeft -= int64(max(len(c.Data), vfs.BlockSize))
	} else {
		r.recordsLeft--
	}
	for _, x := range c.Attrs.Xattrs {
		r.bytesLeft -= int64(len(x.Name) + len(x.Value))
	}
	if r.bytesLeft < 0 || r.recordsLeft < 0 {
		return &tarutil.Error{Reason: "the changes are past the limit on bytes or on members"}
	}
	return nil
}

func (r *receiver) check(c *changes.Record) (spec vfs.Inode, xattrs []vfs.Xattr, err error) {
	a := &c.Attrs
	spec = vfs.Inode{Mode: a.Mode, Owner: r.owners.Swap(vfs.Owner{UID: a.UID, GID: a.GID}), Size: a.Size, Mtime: vfs.Time{Sec: a.Sec, Nsec: a.Nsec}, Target: a.Target}
	e := tarutil.Entry{Path: c.Name, Type: ops.EntryType(&spec), UID: spec.UID, GID: spec.GID, Link: a.Target}
	if !isMirrored(&spec) {
		e.Type = tarutil.Device // which the check refuses
	}
	if len(a.Xattrs) > 0 {
		e.Xattrs = map[string]string{}
	}
	for _, x := range a.Xattrs {
		e.Xattrs[x.Name], xattrs = x.Value, append(xattrs, r.owners.SwapXattr(vfs.Xattr(x)))
	}
	return spec, xattrs, r.limits.Check(&e)
}
