package mirror

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"

	"wsfs/internal/guest/changes"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

const (
	// maxPathBytes bounds the memory of Paths. Each path counts for pathOverhead more than its length.
	maxPathBytes = 64 << 20
	pathOverhead = 64
)

// ErrTooManyPaths reports trees that differ so much that all of one had better be copied.
var ErrTooManyPaths = errors.New("the trees differ in too many paths")

// Paths is the paths at which a guest's directory differs from a tree.
type Paths struct {
	set   map[string]bool // true if what lies beneath the path has been added too
	bytes int
}

func (p *Paths) add(at string, withAllBeneath bool) error {
	had, known := p.set[at]
	if !known {
		p.bytes += len(at) + pathOverhead
	}
	if p.set[at] = had || withAllBeneath; p.bytes > maxPathBytes {
		return ErrTooManyPaths
	}
	return nil
}

// ReadPaths reads the result of a guest's own comparison, which it does not trust.
func ReadPaths(src io.Reader) (*Paths, error) {
	p, stream := &Paths{set: map[string]bool{}}, changes.NewReader(src)
	err := stream.Each(func(r *changes.Record) error {
		at := string(r.Data)
		if _, repeated := p.set[at]; r.Op != changes.Path || repeated || path.Clean(at) != at {
			return fmt.Errorf("%w: a record is not a new, clean path", changes.ErrMalformed)
		}
		return p.add(at, false)
	})
	if err != nil {
		return nil, err
	}
	return p, expectEnd(stream)
}

// Between returns the paths at which two trees differ, at a cost that follows the difference. It
// reads no file data.
func Between(ctx context.Context, s *volume.Store, before, after volume.Root) (*Paths, error) {
	d := &differ{Paths: Paths{set: map[string]bool{}}, ctx: ctx, before: vfs.At(s, before), after: vfs.At(s, after)}
	return &d.Paths, vfs.Compare(ctx, s, before, after, d.name, d.inode)
}

type differ struct {
	Paths
	ctx           context.Context
	before, after *vfs.FS
}

// name adds an entry that has come, gone, or come to lead elsewhere.
func (d *differ) name(l vfs.Link) error {
	dirs, err := d.after.Paths(d.ctx, l.Dir)
	if err != nil || len(dirs) == 0 { // the directory has gone too
		return err
	}
	return d.tree(path.Join(dirs[0], l.Name))
}

// inode adds the names of a file whose attributes or data differ.
func (d *differ) inode(delta vfs.Delta) error {
	a, b := delta.Before, delta.After
	a.Atime, a.Ctime = b.Atime, b.Ctime // neither is mirrored
	if a == b && !delta.Content && !delta.Xattrs {
		return nil
	}
	paths, err := d.after.Paths(d.ctx, delta.Ino)
	for i := 0; err == nil && i < len(paths); i++ {
		err = d.add(paths[i], false)
	}
	return err
}

// tree adds a path and what lies beneath it, unless it leads to the same inode in both trees.
func (d *differ) tree(at string) error {
	if d.set[at] {
		return nil
	}
	was, errWas := d.before.Find(d.ctx, at)
	is, errIs := d.after.Find(d.ctx, at)
	if err := errors.Join(errWas, errIs); err != nil || was.Ino == is.Ino {
		return err
	} else if err := d.add(at, true); err != nil || !is.IsDir() {
		return err
	}
	child := func(l vfs.Listed) error { return d.tree(path.Join(at, l.Name)) }
	if err := d.after.Each(d.ctx, is.Ino, child); err != nil || !was.IsDir() {
		return err
	}
	return d.before.Each(d.ctx, was.Ino, child)
}

func isMissing(err error) bool {
	return err == syscall.ENOENT || err == syscall.ENOTDIR //nolint:errorlint // a wrapped one is not the filesystem's
}

// WritePatch writes what makes a directory that differs from a tree at these paths equal to it: the
// paths to remove, and then an archive of the others, with the directories that lead to either.
func (p *Paths) WritePatch(ctx context.Context, tree *vfs.FS, dst io.Writer, opts ops.PersistOptions) (tarutil.Summary, error) {
	s := &selection{tree: tree, removed: changes.NewWriter(dst), entries: map[uint64]map[string]bool{}, linked: map[uint64]bool{}}
	for _, at := range slices.Sorted(maps.Keys(p.set)) {
		if err := s.add(ctx, at); err != nil {
			return tarutil.Summary{}, fmt.Errorf("find %.200q: %w", at, err)
		}
	}
	if err := s.removed.Close(); err != nil {
		return tarutil.Summary{}, err
	}
	return ops.PersistPart(ctx, tree, s.list, dst, opts)
}

// selection is a part of a tree.
type selection struct {
	tree    *vfs.FS
	removed *changes.Writer
	entries map[uint64]map[string]bool // of each directory
	linked  map[uint64]bool            // files with several names, all of which are selected
}

func (s *selection) add(ctx context.Context, at string) (err error) {
	if at == "." {
		return nil
	}
	n, names := vfs.Inode{Ino: vfs.RootIno}, strings.Split(at, "/")
	for i, name := range names {
		dir := n.Ino
		if n, err = s.tree.Lookup(ctx, dir, name); err != nil && !isMissing(err) {
			return err
		}
		if i == len(names)-1 && !isMirrored(&n) {
			s.removed.Add(changes.Record{Op: changes.Path, Data: []byte(at)})
		}
		if err != nil {
			return nil
		} else if s.entries[dir] == nil {
			s.entries[dir] = map[string]bool{}
		}
		s.entries[dir][name] = true
	}
	if n.IsDir() || n.Nlink < 2 || s.linked[n.Ino] {
		return nil
	}
	s.linked[n.Ino] = true
	others, err := s.tree.Paths(ctx, n.Ino)
	for i := 0; err == nil && i < len(others); i++ {
		err = s.add(ctx, others[i])
	}
	return err
}

// list implements ops.Lister.
func (s *selection) list(ctx context.Context, dir uint64, fn func(vfs.Listed) error) error {
	for _, name := range slices.Sorted(maps.Keys(s.entries[dir])) {
		n, err := s.tree.Lookup(ctx, dir, name)
		if err == nil {
			err = fn(vfs.Listed{Entry: vfs.Entry{Name: name, Ino: n.Ino, Type: n.Type()}, Inode: n})
		}
		if err != nil {
			return err
		}
	}
	return nil
}
