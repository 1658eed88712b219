package vfs

import (
	"context"
	"math"
	"slices"
	"strings"
	"syscall"
)

// Listed is an entry with its inode.
type Listed struct {
	Entry
	Inode Inode
}

// ReadDir returns up to limit entries whose cookies follow after, in the order
// of their cookies. Entries that come and go meanwhile do not disturb the rest.
// The inodes are filled in only if withInodes is set.
func (f *FS) ReadDir(ctx context.Context, dir, after uint64, limit int, withInodes bool) ([]Listed, error) {
	return f.list(ctx, numberKey(dir, kindCookie, after)+"\x00", endOf(dir, kindCookie), limit, withInodes)
}

func (f *FS) list(ctx context.Context, from, to string, limit int, withInodes bool) (page []Listed, err error) {
	err = f.view(ctx, func(t *txn) (err error) {
		page = page[:0]
		t.Scan(from, to, func(key, value string) bool {
			var l Listed
			l.Entry, err = decodeEntry(key, value)
			if err == nil && withInodes {
				l.Inode, err = t.peek(l.Ino)
			}
			page = append(page, l)
			return err == nil && len(page) < limit
		})
		return err
	})
	return page, err
}

// Names returns, in order, up to limit names of a directory that come after the given one.
func (f *FS) Names(ctx context.Context, dir uint64, after string, limit int) (names []string, err error) {
	page, err := f.list(ctx, keyOf(dir, kindName, after+"\x00"), endOf(dir, kindName), limit, false)
	for _, l := range page {
		names = append(names, l.Name)
	}
	return names, err
}

const pageSize = 256

// Each calls fn for the entries of a directory in the order of their names,
// with no lock held.
func (f *FS) Each(ctx context.Context, dir uint64, fn func(Listed) error) error {
	for from := ""; ; {
		page, err := f.list(ctx, keyOf(dir, kindName, from), endOf(dir, kindName), pageSize, true)
		if err == nil {
			err = ctx.Err()
		}
		for i := 0; err == nil && i < len(page); i++ {
			err = fn(page[i])
		}
		if err != nil || len(page) < pageSize {
			return err
		}
		from = page[len(page)-1].Name + "\x00"
	}
}

// Link is one name of an inode.
type Link struct {
	Dir  uint64
	Name string
}

func (t *txn) links(ino uint64, limit int) (links []Link) {
	t.scanKind(ino, kindParent, "", func(key, _ string) bool {
		dir, name := splitNumber(key)
		links = append(links, Link{dir, name})
		return len(links) != limit
	})
	return links
}

// firstLink returns the zero Link for the root and for an unlinked inode.
func (t *txn) firstLink(ino uint64) Link {
	if links := t.links(ino, 1); len(links) > 0 {
		return links[0]
	}
	return Link{}
}

// Links returns every name of an inode.
func (f *FS) Links(ctx context.Context, ino uint64) (links []Link, err error) {
	err = f.view(ctx, func(t *txn) error {
		links = t.links(ino, -1)
		return nil
	})
	return links, err
}

// Paths returns the path of every name of an inode, relative to the root, which
// is ".". An unlinked inode has none.
func (f *FS) Paths(ctx context.Context, ino uint64) ([]string, error) {
	return f.pathEnds(ctx, ino, math.MaxInt64)
}

// pathEnds is Paths that gives only the last names of a path that is deeper than depth.
func (f *FS) pathEnds(ctx context.Context, ino uint64, depth int64) (paths []string, err error) {
	if ino == RootIno {
		return []string{"."}, nil
	}
	err = f.view(ctx, func(t *txn) error {
		paths = nil
		for _, link := range t.links(ino, -1) {
			var names []string
			// The bound keeps a damaged tree from leading round in a circle.
			for ; link.Dir != 0 && int64(len(names)) <= min(depth, t.Usage.Inodes); link = t.firstLink(link.Dir) {
				names = append(names, link.Name)
			}
			slices.Reverse(names)
			paths = append(paths, strings.Join(names, "/"))
		}
		return nil
	})
	return paths, err
}

// Resolve returns the inode at a path from the root. It follows no symbolic link.
func (f *FS) Resolve(ctx context.Context, path string) (n Inode, err error) {
	err = f.view(ctx, func(t *txn) (err error) {
		e := Entry{Ino: RootIno, Type: syscall.S_IFDIR}
		for name := range strings.SplitSeq(path, "/") {
			if name == "" || name == "." {
				continue
			}
			if e.Type != syscall.S_IFDIR {
				return syscall.ENOTDIR
			}
			if e, err = t.entry(e.Ino, name); err != nil {
				return err
			}
		}
		n, err = t.peek(e.Ino)
		return err
	})
	return n, err
}

// Find is Resolve that returns the zero Inode if nothing is at the path.
func (f *FS) Find(ctx context.Context, path string) (Inode, error) {
	n, err := f.Resolve(ctx, path)
	if isErrno(err, syscall.ENOENT, syscall.ENOTDIR, syscall.ENAMETOOLONG, syscall.EINVAL) {
		return Inode{}, nil
	}
	return n, err
}

// FindInode is Stat that returns the zero Inode if the tree has no such number.
func (f *FS) FindInode(ctx context.Context, ino uint64) (Inode, error) {
	n, err := f.Stat(ctx, ino)
	if isErrno(err, syscall.ESTALE) {
		return Inode{}, nil
	}
	return n, err
}
