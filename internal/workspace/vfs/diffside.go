package vfs

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"syscall"

	"wsfs/internal/base/lru"
	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/volume"
)

// eachChangedInode calls fn, in order, for each inode with a key that may differ between two trees.
// Its chunks before the offset sameUpTo do not.
func eachChangedInode(ctx context.Context, before, after *volume.Reader, fn func(ino, sameUpTo uint64) error) error {
	var current, sameUpTo uint64 // inode 0 is no file
	moveTo := func(ino uint64) (err error) {
		if current != 0 {
			err = fn(current, sameUpTo)
		}
		current, sameUpTo = ino, MaxFileSize
		return err
	}
	add := func(key string) (err error) {
		ino, k, _ := splitKey(key)
		if ino != current {
			err = moveTo(ino)
		}
		if k == kindChunk {
			index, _ := splitNumber(key)
			sameUpTo = min(sameUpTo, index*chunkSize)
		}
		return err
	}
	logged := slices.Concat(before.LogKeys(), after.LogKeys())
	slices.Sort(logged)
	addLogged := func(upTo string) (err error) {
		for ; err == nil && len(logged) > 0 && logged[0] < upTo; logged = logged[1:] {
			err = add(logged[0])
		}
		return err
	}
	err := btree.Diff(ctx, before.Store().Nodes(), before.Point().Root.Ref, after.Point().Root.Ref, func(d btree.Difference) error {
		if err := addLogged(d.Key); err != nil {
			return err
		}
		return add(d.Key)
	})
	if err == nil {
		err = addLogged(btree.End)
	}
	if err != nil {
		return err
	}
	return moveTo(0)
}

const (
	// dirPathMemory bounds the paths of directories that a diffSide remembers. Each counts for
	// dirPathOverhead more than its length.
	dirPathMemory   = 2 << 20
	dirPathOverhead = 128
)

// diffSide reads one of the trees of a Differ. A read that fails sets err, and finds nothing.
type diffSide struct {
	ctx  context.Context
	tree *FS
	dirs *lru.Cache[uint64, string] // the results of prefix
	err  error
}

func newDiffSide(ctx context.Context, r *volume.Reader) *diffSide {
	return &diffSide{ctx: ctx, tree: New(r), dirs: lru.New[uint64, string](dirPathMemory, nil)}
}

func (s *diffSide) ok(err error) bool {
	s.err = cmp.Or(s.err, err)
	return s.err == nil
}

// find returns the zero Inode if nothing is at the path.
func (s *diffSide) find(at string) Inode {
	n, err := s.tree.Find(s.ctx, at)
	if !s.ok(err) {
		return Inode{}
	}
	return n
}

// isErrno reports whether err is one of the filesystem's own answers, and not a failure of the
// store or the disk that wraps one.
func isErrno(err error, answers ...syscall.Errno) bool {
	errno, bare := err.(syscall.Errno) //nolint:errorlint // as the comment says
	return bare && slices.Contains(answers, errno)
}

func (s *diffSide) xattrs(n Inode) []Xattr {
	if !n.HasXattrs() {
		return nil
	}
	all, err := s.tree.Xattrs(s.ctx, n.Ino)
	s.ok(err)
	return all
}

// diffFile is an inode with its paths. It is zero if the tree has no such inode.
type diffFile struct {
	Inode
	paths pathCursor // at the first; a copy goes through them
}

func (s *diffSide) file(ino uint64) diffFile {
	n, err := s.tree.FindInode(s.ctx, ino)
	if !s.ok(err) || n.Mode == 0 {
		return diffFile{}
	}
	f := diffFile{n, pathCursor{side: s, rest: keyOf(ino, kindParent, "")}}
	if f.paths.load(); ino == RootIno {
		f.paths.page = []string{"."}
	}
	return f
}

func (f *diffFile) isAt(at string) bool {
	if f.paths.rest == "" {
		return slices.Contains(f.paths.page, at)
	}
	return f.paths.side.find(at).Ino == f.Ino
}

// pathCursor goes through the paths of an inode a page at a time, since it may have any number.
type pathCursor struct {
	side *diffSide
	page []string
	rest string // the key from which the next page starts, or empty if there is none
}

// next returns the empty string at the end.
func (c *pathCursor) next() (at string) {
	for len(c.page) == 0 && c.rest != "" {
		c.load()
	}
	if len(c.page) > 0 {
		at, c.page = c.page[0], c.page[1:]
	}
	return at
}

func (c *pathCursor) load() {
	s, from := c.side, c.rest
	ino, _, suffix := splitKey(from)
	c.page, c.rest = nil, ""
	var keys []string
	err := s.tree.view(s.ctx, func(t *txn) error {
		keys = keys[:0]
		t.scanKind(ino, kindParent, suffix, func(key, _ string) bool {
			keys = append(keys, key)
			return len(keys) < pageSize
		})
		return nil
	})
	if !s.ok(cmp.Or(err, s.ctx.Err())) {
		return
	}
	for _, key := range keys {
		dir, name := splitNumber(key)
		if prefix, found := s.prefix(dir); found {
			c.page = append(c.page, prefix+name)
		}
	}
	if len(keys) == pageSize {
		c.rest = keys[pageSize-1] + "\x00"
	}
}

// errNoPath reports a directory that cannot be reached from the root.
var errNoPath = errors.New("the directory has no path")

// prefix returns what the paths of a directory's entries start with.
func (s *diffSide) prefix(dir uint64) (prefix string, found bool) {
	if prefix, found = s.dirs.Get(dir); found || dir == RootIno {
		return prefix, true
	}
	var names []string
	err := s.tree.view(s.ctx, func(t *txn) error {
		names, prefix, found = names[:0], "", false
		for at := dir; !found && at != RootIno; prefix, found = s.dirs.Get(at) {
			link := t.firstLink(at)
			// The bound keeps a damaged tree from leading round in a circle.
			if link.Dir == 0 || int64(len(names)) > t.Usage.Inodes {
				return errNoPath
			}
			names, at = append(names, link.Name), link.Dir
		}
		return nil
	})
	if errors.Is(err, errNoPath) || !s.ok(err) {
		return "", false
	}
	slices.Reverse(names)
	prefix += strings.Join(names, "/") + "/"
	s.dirs.Add(dir, prefix, int64(len(prefix)+dirPathOverhead))
	return prefix, true
}
