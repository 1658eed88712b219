package mirror

import (
	"context"
	"io"
	"path"

	"wsfs/internal/guest/changes"
	"wsfs/internal/storage/pack"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// List writes the listing of a tree that does not change: its names, its attributes and the hashes
// of its chunks. It leaves out sockets, and devices other than whiteouts, as an archive does.
func List(ctx context.Context, tree *vfs.FS, dst io.Writer) error {
	l := &lister{ctx: ctx, tree: tree, out: changes.NewWriter(dst), linked: map[uint64]uint64{}}
	root, err := tree.Stat(ctx, vfs.RootIno)
	if err == nil {
		err = l.add(changes.Record{Op: changes.Set, File: changes.Root}, ".", root)
	}
	if err != nil {
		return err
	}
	return l.out.Close()
}

type lister struct {
	ctx    context.Context
	tree   *vfs.FS
	out    *changes.Writer
	linked map[uint64]uint64 // the number of each inode that has several names
}

// add completes a record with the attributes of n, and writes it and all that n holds.
func (l *lister) add(r changes.Record, at string, n vfs.Inode) error {
	if number, ok := l.linked[n.Ino]; ok {
		r.Op, r.File = changes.Link, number
		l.out.Add(r)
		return nil
	} else if !isMirrored(&n) {
		return nil
	}
	r.Attrs = changes.Attrs{Mode: n.Mode, UID: n.UID, GID: n.GID, Sec: n.Mtime.Sec, Nsec: n.Mtime.Nsec, Target: n.Target}
	if n.IsRegular() {
		r.Attrs.Size = n.Size
	}
	if n.HasXattrs() {
		xattrs, err := l.tree.Xattrs(l.ctx, n.Ino)
		if err != nil {
			return err
		}
		for _, x := range xattrs {
			r.Attrs.Xattrs = append(r.Attrs.Xattrs, changes.Xattr(x))
		}
	}
	number := l.out.Add(r)
	if err := l.out.Err(); err != nil {
		return err
	}
	if !n.IsDir() {
		if n.Nlink > 1 {
			l.linked[n.Ino] = number
		}
		return l.tree.EachHash(l.ctx, n, func(index uint64, hash pack.Hash) {
			l.out.Add(changes.Record{Op: changes.Sum, File: number, Index: index, Data: hash[:len(changes.Hash{})]})
		})
	}
	if err := (tarutil.Limits{}).Check(&tarutil.Entry{Path: at}); err != nil { // which bounds the depth
		return err
	}
	return l.tree.Each(l.ctx, n.Ino, func(child vfs.Listed) error {
		return l.add(changes.Record{Op: changes.Make, Dir: number, Name: child.Name}, path.Join(at, child.Name), child.Inode)
	})
}
