package tarutil

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"

	"golang.org/x/sys/unix"
)

// UpdateDir is ExtractDir for an existing directory that programs are using, and
// that stand still meanwhile. Directories that both trees have stay the inodes
// that they are. So do files and FIFOs that differ in nothing, which take no
// further space, and sockets and devices whose directory stays.
//
// mountPoints are paths, relative to dir, where something is mounted in another
// view of it. They stay, and an archive that would replace one is an error.
func UpdateDir(ctx context.Context, src io.Reader, dir string, opts ReadOptions, mountPoints []string) (Summary, error) {
	r, err := NewReader(ctx, src, opts)
	if err != nil {
		return Summary{}, err
	}
	defer r.Close()
	u := &update{pinned: map[string]bool{}, claimed: map[uint64]bool{}, buf: make([]byte, aheadBufferSize)}
	for _, point := range mountPoints {
		for path := point; path != "." && path != ""; path, _ = splitPath(path) {
			u.pinned[path] = true
		}
	}
	if err := extractInto(ctx, r, dir, false, u); err != nil {
		return Summary{}, err
	}
	return r.Summary(), nil
}

// update is what UpdateDir adds to a swap. It stages what is unchanged as a hard
// link to the old inode, which the plan then leaves where it is.
type update struct {
	old     *cursor
	pinned  map[string]bool // mount points and their ancestors
	claimed map[uint64]bool // old inodes with several names that stand for an entry
	buf     []byte
}

// twin returns the old inode at e's path, if nothing but its data can differ.
func (u *update) twin(e *Entry) (n node, st unix.Stat_t, ok bool) {
	if e.Type != File && e.Type != FIFO {
		return n, st, false
	}
	n, err := u.old.node(e.Path)
	if err == nil {
		st, err = n.stat()
	}
	if err != nil || u.claimed[st.Ino] {
		return n, st, false
	}
	was, _ := entryOf(e.Path, &st)
	if was.Type != e.Type || was.Size != e.Size || was.Mode != e.Mode || was.UID != e.UID || was.GID != e.GID || !was.ModTime.Equal(e.ModTime) {
		return n, st, false
	}
	xattrs, err := n.xattrs(u.buf)
	return n, st, err == nil && maps.Equal(xattrs, e.Xattrs)
}

// add stages an entry that is not a directory.
func (u *update) add(s *stage, e *Entry, r *Reader) error {
	old, st, ok := u.twin(e)
	if !ok {
		return s.addNew(e, r, nil)
	}
	if e.Size > 0 {
		fd, err := openAt(old.fd, old.name, unix.O_RDONLY, 0)
		if err != nil {
			return s.addNew(e, r, nil)
		}
		defer closeFD(fd)
		if catchUp, err := u.compare(fd, e.Size, r); err != nil {
			return err
		} else if catchUp != nil {
			return s.addNew(e, r, catchUp)
		}
	}
	if st.Nlink > 1 {
		u.claimed[st.Ino] = true
	}
	n, err := s.tree.node(e.Path)
	if err == nil && r.policy.replaced {
		err = unix.Unlinkat(n.fd, n.name, 0)
	}
	if err != nil {
		return err
	}
	return retry(func() error { return unix.Linkat(old.fd, old.name, n.fd, n.name, 0) })
}

// compare reads a file's data for as long as the old file has the same. If they
// differ, it returns what writes the data that it has used up to a new file.
func (u *update) compare(old int, size int64, r *Reader) (catchUp func(fd int) error, err error) {
	extents, err := findExtents(old, size)
	if err != nil {
		return nil, err
	}
	for matched, ahead := int64(0), extents; ; {
		offset, data, err := r.ReadRun()
		ended := errors.Is(err, io.EOF)
		if ended {
			offset = size
		} else if err != nil {
			return nil, err
		}
		for len(ahead) > 0 && ahead[0].end() <= matched {
			ahead = ahead[1:]
		}
		same := true
		errHole := u.each(old, ahead, matched, offset, func(_ int64, had []byte) error {
			same = same && len(bytes.TrimLeft(had, "\x00")) == 0
			return nil
		})
		errData := u.each(old, []Extent{{offset, int64(len(data))}}, offset, size, func(at int64, had []byte) error {
			same = same && bytes.Equal(had, data[at-offset:][:len(had)])
			return nil
		})
		if err := errors.Join(errHole, errData); err != nil || same && ended {
			return nil, err
		} else if same {
			matched = offset + int64(len(data))
			continue
		}
		return func(fd int) error {
			write := func(at int64, had []byte) error { return writeAt(fd, had, at) }
			return errors.Join(u.each(old, extents, 0, matched, write), write(offset, data))
		}, nil
	}
}

// each hands over what a file's extents hold between two offsets.
func (u *update) each(fd int, extents []Extent, from, to int64, use func(at int64, data []byte) error) error {
	for _, e := range extents {
		if e.Offset >= to {
			break
		}
		for at, end := max(e.Offset, from), min(e.end(), to); at < end; {
			var n int
			err := retry(func() (err error) {
				n, err = unix.Pread(fd, u.buf[:min(int64(len(u.buf)), end-at)], at)
				return err
			})
			if err != nil {
				return os.NewSyscallError("read", err)
			} else if n == 0 {
				return errChanging
			} else if err := use(at, u.buf[:n]); err != nil {
				return err
			}
			at += int64(n)
		}
	}
	return nil
}

// planUpdate lists the renames for a directory that stays.
func (s *swap) planUpdate(dir string) error {
	names, err := s.list(&s.target, dir)
	if err != nil {
		return err
	}
	had := make(map[string]bool, len(names))
	for _, name := range names {
		if path := joinPath(dir, name); path != s.stageName {
			had[name] = true
			if err := s.planExisting(path); err != nil {
				return err
			}
		}
	}
	if s.types[keyOf(dir)] != Dir {
		return nil // it stays only for a mount
	}
	names, err = s.list(&s.stage.tree, dir)
	for _, name := range names {
		if err == nil && !had[name] {
			err = s.planEntry(joinPath(dir, name))
		}
	}
	return err
}

func (s *swap) planExisting(path string) error {
	old, err := statAt(&s.target, path)
	var staged unix.Stat_t
	_, named := s.types[keyOf(path)]
	if err == nil && named {
		staged, err = statAt(&s.stage.tree, path)
	}
	pinned := s.stage.update.pinned[path]
	stays := isDir(old) && (isDir(staged) || pinned && !named)
	if err == nil && isDir(old) {
		err = s.unlock(path, stays)
	}
	switch was, _ := entryOf(path, &old); {
	case err != nil:
		return fmt.Errorf("update %s: %w", quote(path), err)
	case stays:
		return s.planUpdate(path)
	case named && staged.Ino == old.Ino, !named && (pinned || was.Type == Socket || was.Type == Device):
		return nil
	case pinned:
		return fmt.Errorf("cannot replace %s while something is mounted there or beneath it", quote(path))
	}
	if s.displace(path); !named {
		return nil
	}
	return s.planEntry(path)
}
