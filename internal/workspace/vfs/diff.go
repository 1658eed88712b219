package vfs

import (
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"syscall"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// Difference is a path at which two trees differ.
type Difference struct {
	Path string
	// From is the path that the same file had before, if it was renamed.
	From string
	// Before and After have a zero Mode where there is no file.
	Before, After Inode
	// Fields says what differs between the two, if there are two: "type",
	// "content", "mode", "owner", "mtime" and "xattrs".
	Fields []string
}

// Diff returns the differences between two trees, by path. It looks only where
// their keys differ, so a renamed directory is one difference, whatever it holds.
func Diff(ctx context.Context, before, after *volume.Reader) ([]Difference, error) {
	d := differ{ctx: ctx, a: New(before), b: New(after), candidates: map[string]bool{}}
	err := btree.Diff(ctx, before.Store().Nodes(), before.Point().Root.Ref, after.Point().Root.Ref,
		func(key btree.Difference) error { return d.addCandidates(key.Key) })
	for _, key := range slices.Concat(before.LogKeys(), after.LogKeys()) {
		if err == nil {
			err = d.addCandidates(key)
		}
	}
	if err != nil {
		return nil, err
	}
	var found []Difference
	renamed := map[string]bool{}
	for _, at := range slices.Sorted(maps.Keys(d.candidates)) {
		diff, err := d.compare(at, renamed)
		if err != nil {
			return nil, err
		}
		if diff.From != "" || len(diff.Fields) > 0 || (diff.Before.Mode == 0) != (diff.After.Mode == 0) {
			found = append(found, diff)
		}
	}
	return slices.DeleteFunc(found, func(diff Difference) bool { return diff.After.Mode == 0 && renamed[diff.Path] }), nil
}

type differ struct {
	ctx        context.Context
	a, b       *FS
	candidates map[string]bool
	ino        uint64   // of the last key
	paths      []string // of that inode, in either tree
}

// addCandidates notes the paths that may differ because a key does.
func (d *differ) addCandidates(key string) error {
	ino, k, name := splitKey(key)
	if ino != d.ino {
		before, err := d.a.Paths(d.ctx, ino)
		if err != nil {
			return err
		}
		after, err := d.b.Paths(d.ctx, ino)
		if err != nil {
			return err
		}
		d.ino, d.paths = ino, append(before, after...)
	}
	for _, at := range d.paths {
		if k == kindName {
			at = path.Join(at, name)
		}
		d.candidates[at] = true
	}
	return nil
}

// find returns the zero Inode if nothing is at the path.
func (d *differ) find(f *FS, at string) (Inode, error) {
	n, err := f.Resolve(d.ctx, at)
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ENOTDIR) {
		return Inode{}, nil
	}
	return n, err
}

// sameFile tells inodes apart even between workspaces that share no history.
func sameFile(a, b Inode) bool { return a.Ino == b.Ino && a.Birth == b.Birth }

func (d *differ) compare(at string, renamed map[string]bool) (diff Difference, err error) {
	diff.Path = at
	if diff.Before, err = d.find(d.a, at); err != nil {
		return diff, err
	}
	if diff.After, err = d.find(d.b, at); err != nil || diff.After.Mode == 0 {
		return diff, err
	}
	if !sameFile(diff.Before, diff.After) {
		former, err := d.a.Paths(d.ctx, diff.After.Ino)
		if err != nil {
			return diff, err
		}
		for _, from := range former {
			was, errWas := d.find(d.a, from)
			is, errIs := d.find(d.b, from)
			if err := errors.Join(errWas, errIs); err != nil {
				return diff, err
			}
			if sameFile(was, diff.After) && !sameFile(is, was) && !renamed[from] {
				diff.From, diff.Before, renamed[from] = from, was, true
				break
			}
		}
	}
	if diff.Before.Mode != 0 {
		diff.Fields, err = d.fields(diff.Before, diff.After)
	}
	return diff, err
}

func (d *differ) fields(a, b Inode) (fields []string, err error) {
	if a.Type() != b.Type() {
		return []string{"type"}, nil
	}
	same := a.IsDir() || a.Size == b.Size && a.Target == b.Target && a.Rdev == b.Rdev
	if same && a.IsRegular() {
		same, err = sameContent(d.ctx, d.a, a.Ino, d.b, b.Ino)
	}
	xattrsA, errA := d.a.Xattrs(d.ctx, a.Ino)
	xattrsB, errB := d.b.Xattrs(d.ctx, b.Ino)
	note := func(field string, differs bool) {
		if differs {
			fields = append(fields, field)
		}
	}
	note("content", !same)
	note("mode", a.Mode != b.Mode)
	note("owner", a.Owner != b.Owner)
	note("mtime", a.Mtime != b.Mtime && !a.IsDir()) // a directory's mtime only follows its entries
	note("xattrs", !slices.Equal(xattrsA, xattrsB))
	return fields, errors.Join(err, errA, errB)
}

// sameContent compares two files of one size by their hashes.
func sameContent(ctx context.Context, a *FS, inoA uint64, b *FS, inoB uint64) (bool, error) {
	x, y := storedChunks{f: a, ino: inoA}, storedChunks{f: b, ino: inoB}
	for {
		p, err := x.next(ctx)
		if err != nil {
			return false, err
		}
		q, err := y.next(ctx)
		if err != nil || p != q {
			return false, err
		}
		if p == (hashedChunk{}) {
			return true, nil
		}
	}
}

// hashedChunk stands for the bytes of a chunk, uncommitted writes included.
type hashedChunk struct {
	offset uint64
	hash   pack.Hash
}

// storedChunks yields the chunks of a file that are not all zeros, then the zero hashedChunk.
type storedChunks struct {
	f      *FS
	ino    uint64
	offset uint64
	page   []Extent
	last   bool // there is no page after this one
}

func (s *storedChunks) next(ctx context.Context) (c hashedChunk, err error) {
	for c.hash == (pack.Hash{}) {
		if len(s.page) == 0 && !s.last {
			s.page, err = s.f.Extents(ctx, s.ino, s.offset, pageSize)
			s.last = len(s.page) < pageSize
		}
		if err != nil || len(s.page) == 0 {
			return hashedChunk{}, err
		}
		e := s.page[0]
		s.page, s.offset, c.offset = s.page[1:], e.Offset+1, e.Offset
		if e.Clean() {
			c.hash = e.Stored.Hash()
			continue
		}
		plain := make([]byte, chunkSize)
		if err := e.Read(ctx, s.f.Store(), plain); err != nil {
			return hashedChunk{}, err
		}
		if plain = volume.TrimZeros(plain); len(plain) > 0 {
			c.hash = pack.Sum(plain)
		}
	}
	return c, nil
}
