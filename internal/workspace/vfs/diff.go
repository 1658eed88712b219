package vfs

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"strings"

	"wsfs/internal/base/disksort"
	"wsfs/internal/storage/volume"
	"wsfs/internal/storage/wire"
)

// diffMemory bounds the differences that a Differ keeps in memory. The rest wait in the state
// directory, and take about 100 bytes each.
const diffMemory = 8 << 20

// Difference is a path at which two trees differ.
type Difference struct {
	Path string // from the root, which is "."
	// From is the path that the same file had before, if it was renamed.
	From string
	// Before and After have a zero Mode where there is no file. With From, Before is the file there.
	Before, After Inode
	// Replaced is the file that was at Path, if there was one and From is set.
	Replaced Inode
	// Fields says what differs between Before and After, if there are both: "type",
	// "content", "mode", "owner", "mtime" and "xattrs".
	Fields []string
}

// Differ returns the differences between two trees, in the order of their paths' bytes. It looks
// only where their keys differ, so a renamed directory is one difference, whatever it holds. Its
// memory does not grow with the differences. After an error, it can only be closed.
//
// Keys are in the order of inodes. So Diff goes through the inodes that differ, and notes what
// became of each one's paths. Next takes those notes in sorted order, and joins the two that a path
// has if it now leads to another file.
type Differ struct {
	ctx           context.Context
	before, after *diffSide
	endScan       func()
	notes         *disksort.Sorter
	ahead         Difference // the next note, or zero at the end
}

// Diff compares two trees, which must stay open until the caller closes the Differ.
func Diff(ctx context.Context, before, after *volume.Reader) (*Differ, error) {
	return diffWithin(ctx, before, after, diffMemory)
}

func diffWithin(ctx context.Context, before, after *volume.Reader, memory int) (*Differ, error) {
	store, endScan := before.Store().ForScan()
	d := &Differ{ctx: ctx, notes: disksort.New(store.Config().StateDir, memory), endScan: endScan}
	before, errBefore := store.At(before.Point())
	after, errAfter := store.At(after.Point())
	d.before, d.after = newDiffSide(ctx, before), newDiffSide(ctx, after)
	err := cmp.Or(errBefore, errAfter)
	if err == nil {
		err = eachChangedInode(ctx, before, after, d.noteInode)
	}
	if err == nil {
		_, err = d.takeNote()
	}
	if err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

// Close frees the Differ's caches and disk space.
func (d *Differ) Close() {
	d.notes.Close()
	d.endScan()
}

// Next returns the next difference. found is false after the last, and with an error.
func (d *Differ) Next() (_ Difference, found bool, _ error) {
	for d.ahead.Path != "" {
		diff, err := d.takeNote()
		var gone Difference
		if err == nil && d.ahead.Path == diff.Path {
			if gone, err = d.takeNote(); gone.After.Mode != 0 {
				diff, gone = gone, diff
			}
		}
		if err == nil {
			found, err = d.complete(&diff, gone.Before)
		}
		if err = cmp.Or(err, d.err()); err != nil {
			return Difference{}, false, err
		} else if found {
			return diff, true, nil
		}
	}
	return Difference{}, false, nil
}

func (d *Differ) err() error { return cmp.Or(d.before.err, d.after.err, d.ctx.Err()) }

// complete adds the file that a note's path has in the other tree. gone is the file of the path's
// second note, if it has one. Without that, the path may still have a file: one that was renamed, or
// that moved with its directory.
func (d *Differ) complete(diff *Difference, gone Inode) (differs bool, err error) {
	former := func() Inode {
		if gone.Mode != 0 {
			return gone
		}
		return d.before.find(diff.Path)
	}
	switch {
	case diff.From != "":
		diff.Replaced = former()
		return true, nil
	case diff.Before.Mode == 0:
		diff.Before = former()
	case diff.After.Mode == 0:
		diff.After = d.after.find(diff.Path)
	default:
		return true, nil
	}
	if diff.Before.Mode == 0 || diff.After.Mode == 0 {
		return true, nil
	}
	diff.Fields, err = d.fields(diff.Before, diff.After, 0)
	return len(diff.Fields) > 0, err
}

// noteInode notes each path that an inode has gained or lost, and if it is modified each that it has
// kept. A gain and a loss together are a rename.
func (d *Differ) noteInode(ino, sameUpTo uint64) (err error) {
	was, is := d.before.file(ino), d.after.file(ino)
	same := was.Is(&is.Inode)
	var fields []string
	if same {
		fields, err = d.fields(was.Inode, is.Inode, sameUpTo)
	}
	oldPaths, newPaths := was.paths, is.paths
	nextLost := func() string {
		for {
			if at := oldPaths.next(); at == "" || !same || !is.isAt(at) {
				return at
			}
		}
	}
	for at := newPaths.next(); at != "" && err == nil; at = newPaths.next() {
		diff, kept := Difference{Path: at, After: is.Inode}, same && was.isAt(at)
		if same && !kept {
			diff.From = nextLost()
		}
		if kept || diff.From != "" {
			diff.Before, diff.Fields = was.Inode, fields
		}
		if !kept || len(fields) > 0 {
			err = d.note(diff)
		}
	}
	for at := nextLost(); at != "" && err == nil; at = nextLost() {
		err = d.note(Difference{Path: at, Before: was.Inode})
	}
	return cmp.Or(err, d.err())
}

// ChangedFields returns what Difference.Fields would say of two files, in trees that do not change.
func ChangedFields(ctx context.Context, before, after *FS, a, b Inode) ([]string, error) {
	d := Differ{ctx: ctx, before: &diffSide{ctx: ctx, tree: before}, after: &diffSide{ctx: ctx, tree: after}}
	fields, err := d.fields(a, b, 0)
	return fields, cmp.Or(err, d.err())
}

// fields compares two files whose chunks are known to be the same up to an offset.
func (d *Differ) fields(a, b Inode, sameUpTo uint64) (fields []string, err error) {
	if a.Type() != b.Type() {
		return []string{"type"}, nil
	}
	same := a.IsDir() || a.Size == b.Size && a.Target == b.Target && a.Rdev == b.Rdev
	if same && a.IsRegular() && sameUpTo < a.Size {
		same, err = sameContent(d.ctx, d.before.tree, a.Ino, d.after.tree, b.Ino, sameUpTo)
	}
	note := func(field string, differs bool) {
		if differs {
			fields = append(fields, field)
		}
	}
	note("content", !same)
	note("mode", a.Mode != b.Mode)
	note("owner", a.Owner != b.Owner)
	note("mtime", a.Mtime != b.Mtime && !a.IsDir()) // a directory's mtime only follows its entries
	note("xattrs", !slices.Equal(d.before.xattrs(a), d.after.xattrs(b)))
	return fields, err
}

// note carries the inodes along, since reading them again in the order of paths would go back and
// forth through both trees.
func (d *Differ) note(diff Difference) error {
	b := wire.AppendBytes(wire.AppendBytes(make([]byte, 0, 256), diff.From), strings.Join(diff.Fields, " "))
	for _, n := range [...]*Inode{&diff.Before, &diff.After} {
		if b = binary.AppendUvarint(b, n.Ino); n.Ino != 0 {
			b = wire.AppendBytes(b, n.encode())
		}
	}
	return d.notes.Add(diff.Path, b)
}

// takeNote returns the note that is ahead, and reads the one after it.
func (d *Differ) takeNote() (Difference, error) {
	taken := d.ahead
	at, value, err := d.notes.Next()
	if d.ahead = (Difference{}); errors.Is(err, io.EOF) {
		return taken, nil
	}
	in := wire.NewReader(value)
	d.ahead.Path, d.ahead.From = at, in.Bytes()
	if fields := in.Bytes(); fields != "" {
		d.ahead.Fields = strings.Fields(fields)
	}
	for _, n := range [...]*Inode{&d.ahead.Before, &d.ahead.After} {
		if ino := in.Uint(); ino != 0 && err == nil {
			err = n.decode(ino, in.Bytes())
		}
	}
	return taken, err
}
