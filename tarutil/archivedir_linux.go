package tarutil

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// ArchiveDir writes the tree at dir to dst. It follows no symlink except dir itself, and it
// descends into mounts. If dst is a file inside the tree and has a Stat method, it is left out.
//
// A file that changes while it is read is listed in Summary.Changed, and one that shrinks is an
// error. After an error, dst has an incomplete archive.
func ArchiveDir(ctx context.Context, dst io.Writer, dir string, opts WriteOptions) (Summary, error) {
	root, err := openRoot(dir)
	if err != nil {
		return Summary{}, err
	}
	defer closeFD(root)
	if opts.Portable {
		abs, err := filepath.Abs(dir)
		if err != nil {
			return Summary{}, err
		}
		real, err := filepath.EvalSymlinks(abs)
		if err != nil {
			return Summary{}, err
		}
		opts.Roots = append(slices.Clip(opts.Roots), abs, real)
	}
	w, err := NewWriter(dst, opts)
	if err != nil {
		return Summary{}, err
	}
	a := &archiver{ctx: ctx, w: w, buf: make([]byte, 256<<10)}
	if f, ok := dst.(interface{ Stat() (fs.FileInfo, error) }); ok {
		if info, err := f.Stat(); err == nil && info.Mode().IsRegular() {
			if st, ok := info.Sys().(*syscall.Stat_t); ok {
				a.self = FileID{st.Dev, st.Ino}
			}
		}
	}
	if err := a.visit(diskSource{root, a.buf}, ".", ".", false); err != nil {
		return Summary{}, err
	}
	return w.Close()
}

// archiver walks a tree by open directories. That works for paths of any length, and cannot be
// redirected by a symlink that is swapped in during the walk.
type archiver struct {
	ctx  context.Context
	w    *Writer
	self FileID // the archive being written
	buf  []byte

	// If mustRead is set, only that path must be readable. Anything else that permissions keep from
	// being read is left out instead of failing the archive.
	mustRead string
}

// visit adds one file or tree. Excluded files are only counted, and need not be readable.
func (a *archiver) visit(parent Source, name, path string, excluded bool) error {
	if a.ctx.Err() != nil {
		return context.Cause(a.ctx)
	}
	st, err := parent.Stat(name)
	if err != nil {
		return a.unreadable(path, excluded || a.w.Excludes(path, false), err)
	}
	if (FileID{st.Dev, st.Ino}) == a.self {
		a.w.summary.LeftOut.add(path, 0, "it is the archive being written")
		return nil
	}
	e, c := entryOf(path, &st)
	excluded = excluded || path != "." && (a.w.filter.reason(path, e.Type == Dir) != "" || a.w.isUnfinished(path))
	switch {
	case e.Type == Dir:
		return a.visitDir(parent, name, e, excluded)
	case excluded || e.Type == Socket || e.Type == Device:
		return a.w.Add(e, c)
	case e.Type == File:
		return a.visitFile(parent, name, path)
	case e.Type == Symlink:
		if e.Link, err = parent.Readlink(name); err != nil {
			return a.unreadable(path, false, err)
		}
	}
	if e.Xattrs, err = parent.Xattrs(name); err != nil {
		return a.unreadable(path, false, err)
	}
	return a.w.Add(e, c)
}

func (a *archiver) unreadable(path string, excluded bool, err error) error {
	switch {
	case excluded:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		a.w.summary.LeftOut.add(path, 0, "it was removed while the archive was written")
		return nil
	case errors.Is(err, fs.ErrPermission) && path == a.mustRead:
		return fmt.Errorf("read %s: %w", quote(path), err)
	case errors.Is(err, fs.ErrPermission) && a.mustRead != "":
		a.w.summary.LeftOut.add(path, 0, err.Error())
		return nil
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("archive %s: %w; make it readable, or exclude it", quote(path), err)
	}
	return fmt.Errorf("archive %s: %w", quote(path), err)
}

func (a *archiver) visitDir(parent Source, name string, e *Entry, excluded bool) error {
	var names []string
	var more bool
	dir, err := parent.OpenDir(name)
	if err == nil {
		defer dir.Close()
		names, more, err = dir.Names("")
	}
	if err == nil && !excluded {
		e.Xattrs, err = dir.Xattrs("")
	}
	if err != nil && !excluded {
		return a.unreadable(e.Path, false, err)
	}
	if err := a.w.Add(e, Content{}); err != nil {
		return err
	}
	for {
		for _, name := range names {
			if err := a.visit(dir, name, joinPath(e.Path, name), excluded); err != nil {
				return err
			}
		}
		if !more {
			return nil
		}
		if names, more, err = dir.Names(names[len(names)-1]); err != nil {
			return a.unreadable(e.Path, excluded, err)
		}
	}
}

func (a *archiver) visitFile(parent Source, name, path string) error {
	file, err := parent.OpenFile(name)
	if err != nil {
		return a.unreadable(path, false, err)
	}
	defer file.Close()
	st, err := file.Stat("")
	if err != nil {
		return a.unreadable(path, false, err)
	}
	e, c := entryOf(path, &st)
	if e.Type != File {
		return a.unreadable(path, false, errChanging)
	}
	if e.Xattrs, err = file.Xattrs(""); err != nil {
		return a.unreadable(path, false, err)
	}
	extents := []Extent{{0, e.Size}}
	c.Extents = func() (_ []Extent, err error) {
		if e.Size > minHole {
			extents, err = findExtents(file, e.Size)
		}
		return extents, err
	}
	c.Copy = func(d *DataWriter) error { return a.copy(d, file, extents) }
	if err := a.w.Add(e, c); err != nil {
		return err
	}
	after, err := file.Stat("")
	if err != nil {
		return a.unreadable(path, false, err)
	}
	if after.Size != st.Size || after.Mtim != st.Mtim {
		a.w.summary.Changed.add(path, e.Size, "it changed while it was read")
	}
	return nil
}

var errChanging = errors.New("it changed while it was read; stop what writes to it, or exclude it")

func (a *archiver) copy(d *DataWriter, file Source, extents []Extent) error {
	for _, e := range extents {
		for at := e.Offset; at < e.end(); {
			if a.ctx.Err() != nil {
				return context.Cause(a.ctx)
			}
			n, err := file.Pread(a.buf[:min(int64(len(a.buf)), e.end()-at)], at)
			switch {
			case err != nil:
				return os.NewSyscallError("read", err)
			case n == 0:
				return errChanging
			}
			if _, err := d.WriteAt(a.buf[:n], at); err != nil {
				return err
			}
			at += int64(n)
		}
	}
	return nil
}

// minHole is the size up to which a file is not checked for holes.
const minHole = 4096

// findExtents returns the ranges of a file that have data. If the filesystem cannot report holes,
// it assumes that there are none.
func findExtents(file Source, size int64) (extents []Extent, err error) {
	for at := int64(0); at < size; {
		hole, err := file.Lseek(at, unix.SEEK_HOLE)
		switch {
		case errors.Is(err, unix.ENXIO):
			return nil, errChanging
		case err != nil || hole < at || hole == at && at > 0:
			hole = size
		}
		hole = min(hole, size)
		if hole > at {
			extents = append(extents, Extent{at, hole - at})
		}
		if hole == size {
			break
		}
		if at, err = file.Lseek(hole, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			break
		} else if err != nil || at <= hole {
			return []Extent{{0, size}}, nil
		}
	}
	return extents, nil
}

func entryOf(path string, st *unix.Stat_t) (*Entry, Content) {
	e := &Entry{Path: path, Mode: st.Mode & 0o7777, UID: st.Uid, GID: st.Gid, ModTime: time.Unix(st.Mtim.Unix())}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		e.Type, e.Size = File, st.Size
	case unix.S_IFDIR:
		e.Type = Dir
	case unix.S_IFLNK:
		e.Type = Symlink
	case unix.S_IFIFO:
		e.Type = FIFO
	case unix.S_IFSOCK:
		e.Type = Socket
	default:
		e.Type = Device
	}
	if st.Mode&unix.S_IFMT == unix.S_IFCHR && st.Rdev == 0 {
		e.Type = Whiteout
	}
	if e.Type == Dir || st.Nlink < 2 {
		return e, Content{}
	}
	return e, Content{ID: FileID{st.Dev, st.Ino}}
}
