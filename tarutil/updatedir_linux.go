package tarutil

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// UpdateDir is ExtractDir for an existing directory that programs are using. Those programs must be
// frozen during the call.
//
// Directories that are in both trees keep their inodes. So do files, FIFOs and whiteouts that are
// unchanged, which therefore take no extra space, and sockets and other devices whose directory remains.
//
// mountPoints are paths, relative to dir, where something is mounted in another view of dir, such
// as a bind mount. They are kept, and an archive that would replace one is an error.
func UpdateDir(ctx context.Context, src io.Reader, dir string, opts ReadOptions, mountPoints []string) (Summary, error) {
	return UpdateDirWith(ctx, src, dir, UpdateOptions{ReadOptions: opts, MountPoints: mountPoints})
}

// UpdateOptions configures UpdateDirWith. The zero value is ready to use.
type UpdateOptions struct {
	ReadOptions
	MountPoints []string // as for UpdateDir

	// Patch is for an archive of only what has changed. Of the paths that the archive lacks, those in
	// Removed go, and the others stay. The archive must have the directories that hold those paths.
	// The cost follows the archive, and not the tree.
	Patch   bool
	Removed []string

	// Beside keeps the temporary files in the directory's parent, where programs that watch the
	// directory do not hear of them. That must be in the same mount, and serve no other update. What
	// a killed update has left there is removed, so the caller needs another copy of the old tree.
	Beside bool
}

// UpdateDirWith is UpdateDir with more options.
func UpdateDirWith(ctx context.Context, src io.Reader, dir string, opts UpdateOptions) (Summary, error) {
	r, err := NewReader(ctx, src, opts.ReadOptions)
	if err != nil {
		return Summary{}, err
	}
	defer r.Close()
	u := &update{beside: opts.Beside, mounted: map[string]bool{}, reused: map[uint64]bool{}, buf: make([]byte, aheadBufferSize)}
	if opts.Patch {
		u.removed = make(map[string]bool, len(opts.Removed))
		for _, path := range opts.Removed {
			u.removed[path] = true
		}
	}
	for _, point := range opts.MountPoints {
		for path := point; path != "." && path != ""; path, _ = splitPath(path) {
			u.mounted[path] = true
		}
	}
	if err := extractInto(ctx, r, dir, false, u); err != nil {
		return Summary{}, err
	}
	return r.Summary(), nil
}

// update is what UpdateDir adds to a swap. It stages each unchanged file as a hard link to the old
// inode, and the plan then leaves that file in place.
type update struct {
	old     *cursor
	beside  bool
	removed map[string]bool // nil except for a patch
	mounted map[string]bool // mount points and their ancestors
	reused  map[uint64]bool // old inodes with several names that were already reused for an entry
	buf     []byte
}

// sameAttributes returns the old file at e's path, if it equals e in everything except possibly its
// data.
func (u *update) sameAttributes(e *Entry) (n node, st unix.Stat_t, ok bool) {
	if e.Type != File && e.Type != FIFO && e.Type != Whiteout {
		return n, st, false
	}
	n, err := u.old.node(e.Path)
	if err == nil {
		st, err = n.stat()
	}
	if err != nil || u.reused[st.Ino] {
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
	old, st, ok := u.sameAttributes(e)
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
		u.reused[st.Ino] = true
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

// compare reads a file's data from r for as long as it equals that of the old file. If they differ,
// it returns a function that writes the data read so far to a new file.
func (u *update) compare(old int, size int64, r *Reader) (catchUp func(fd int) error, err error) {
	extents, err := findExtents(diskSource{fd: old}, size)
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
		errHole := u.readRange(old, ahead, matched, offset, func(_ int64, had []byte) error {
			same = same && len(bytes.TrimLeft(had, "\x00")) == 0
			return nil
		})
		errData := u.readRange(old, []Extent{{offset, int64(len(data))}}, offset, size, func(at int64, had []byte) error {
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
			return errors.Join(u.readRange(old, extents, 0, matched, write), write(offset, data))
		}, nil
	}
}

// readRange passes the data of a file's extents between two offsets to use.
func (u *update) readRange(fd int, extents []Extent, from, to int64, use func(at int64, data []byte) error) error {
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
			}
			if n == 0 {
				return errChanging
			}
			if err := use(at, u.buf[:n]); err != nil {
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
		if path := joinPath(dir, name); path != s.stageName && !s.spares(dir, path) {
			had[name] = true
			if err := s.planExisting(path); err != nil {
				return err
			}
		}
	}
	if s.types[keyOf(dir)] != Dir {
		return nil // it is kept only because of a mount point
	}
	names, err = s.list(&s.stage.tree, dir)
	for _, name := range names {
		if err == nil && !had[name] {
			err = s.planEntry(joinPath(dir, name))
		}
	}
	return err
}

// spares reports whether a patch leaves a path in dir alone.
func (s *swap) spares(dir, path string) bool {
	removed := s.stage.update.removed
	return removed != nil && !removed[path] && s.types[keyOf(dir)] == Dir && s.types[keyOf(path)] == 0
}

func (s *swap) planExisting(path string) error {
	old, err := statAt(&s.target, path)
	var staged unix.Stat_t
	_, named := s.types[keyOf(path)]
	if err == nil && named {
		staged, err = statAt(&s.stage.tree, path)
	}
	mounted := s.stage.update.mounted[path]
	stays := isDir(old) && (isDir(staged) || mounted && !named)
	if err == nil && isDir(old) {
		err = s.makeWritable(path, stays)
	}
	was, _ := entryOf(path, &old)
	switch {
	case err != nil:
		return fmt.Errorf("update %s: %w", quote(path), err)
	case stays:
		return s.planUpdate(path)
	case named && staged.Ino == old.Ino, !named && (mounted || was.Type == Socket || was.Type == Device):
		return nil
	case mounted:
		return fmt.Errorf("cannot replace %s while something is mounted there or beneath it", quote(path))
	}
	s.displace(path)
	if !named {
		return nil
	}
	return s.planEntry(path)
}

// announceWrites raises the inotify events of a write for each file that was renamed into place, since
// many programs watch for no others. A failure costs only those events.
func (s *swap) announceWrites() {
	for _, r := range s.renames {
		if r.to != r.path || s.types[keyOf(r.path)] != File {
			continue
		}
		n, err := s.target.node(r.path)
		if err != nil {
			continue
		}
		if st, err := n.stat(); err == nil {
			_ = n.setModTime(time.Unix(st.Mtim.Unix()))
		}
		if fd, err := openAt(n.fd, n.name, unix.O_WRONLY, 0); err == nil {
			closeFD(fd)
		}
	}
}
