package tarutil

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// stage unpacks entries into a private, empty directory. Directories stay
// writable: their attributes wait for applyDir, when nothing more goes into them.
type stage struct {
	tree, links cursor
	dirs        map[pathKey]dirAttributes
	spool       *os.File // the extended attributes of dirs, which could fill the memory
	update      *update  // nil but for UpdateDir

	isRoot    bool
	uid, gid  uint32 // the owner that a new file gets
	changed   *Report
	otherIDs  int64 // entries that did not get their owner
	lastOwner error // why not
}

type dirAttributes struct {
	mode, uid, gid, nsec uint32
	sec                  int64
	xattrsAt             int64 // in the spool, or -1
}

// fill returns nil only when the whole archive has checked out.
func (s *stage) fill(r *Reader) error {
	for {
		e, err := r.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := s.add(e, r); r.err != nil {
			return r.err
		} else if err != nil {
			return fmt.Errorf("extract %s: %w", quote(e.Path), err)
		}
	}
}

func (s *stage) add(e *Entry, r *Reader) error {
	if e.Type == Dir {
		return s.addDir(e)
	} else if s.update != nil {
		return s.update.add(s, e, r)
	}
	return s.addNew(e, r, nil)
}

// addNew calls catchUp, if set, to write the data that was taken from r already.
func (s *stage) addNew(e *Entry, r *Reader, catchUp func(fd int) error) error {
	n, err := s.tree.node(e.Path)
	if err != nil {
		return err
	}
	fd, err := create(n, e, &s.links)
	if errors.Is(err, unix.EEXIST) {
		if !r.policy.replaced {
			return errors.New("this filesystem takes another name in the archive for the same one; use one that tells case apart")
		}
		if err = unix.Unlinkat(n.fd, n.name, 0); err == nil {
			fd, err = create(n, e, &s.links)
		}
	}
	switch {
	case err != nil || e.Type == HardLink:
		return err
	case e.Type != File:
		err = s.apply(n, e, true)
	default:
		if catchUp != nil {
			err = catchUp(fd)
		}
		if err == nil {
			err = writeRuns(fd, e.Size, r)
		}
		if err == nil {
			err = s.apply(node{fd: fd}, e, true)
		}
		err = errors.Join(err, os.NewSyscallError("close", unix.Close(fd)))
	}
	if err != nil {
		return err
	}
	return n.setModTime(e.ModTime)
}

// create fails if the name exists. It returns a descriptor for a File only.
func create(n node, e *Entry, links *cursor) (int, error) {
	switch e.Type {
	case File:
		return openAt(n.fd, n.name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, 0o600)
	case Symlink:
		return -1, retry(func() error { return unix.Symlinkat(e.Link, n.fd, n.name) })
	case FIFO:
		return -1, retry(func() error { return unix.Mkfifoat(n.fd, n.name, 0o600) })
	}
	file, err := links.node(e.Link)
	if err != nil {
		return -1, err
	}
	return -1, retry(func() error { return unix.Linkat(file.fd, file.name, n.fd, n.name, 0) })
}

func writeRuns(fd int, size int64, r *Reader) error {
	var end int64
	for {
		offset, data, err := r.ReadRun()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		if err := writeAt(fd, data, offset); err != nil {
			return err
		}
		end = offset + int64(len(data))
	}
	if end == size {
		return nil
	}
	return os.NewSyscallError("truncate", retry(func() error { return unix.Ftruncate(fd, size) }))
}

func (s *stage) addDir(e *Entry) (err error) {
	if _, err := s.tree.open(e.Path); err != nil {
		return err
	}
	d := dirAttributes{mode: e.Mode, uid: e.UID, gid: e.GID, sec: e.ModTime.Unix(), nsec: uint32(e.ModTime.Nanosecond()), xattrsAt: -1}
	if len(e.Xattrs) > 0 {
		if d.xattrsAt, err = s.spool.Seek(0, io.SeekEnd); err != nil {
			return err
		}
		var pairs [][2][]byte // as strings, JSON would alter them
		for name, value := range e.Xattrs {
			pairs = append(pairs, [2][]byte{[]byte(name), []byte(value)})
		}
		if err := json.NewEncoder(s.spool).Encode(pairs); err != nil {
			return err
		}
	}
	s.dirs[keyOf(e.Path)] = d
	return nil
}

// applyDir gives an open directory what the archive says about path. A fresh
// directory that the archive only implies gets mode 0755.
func (s *stage) applyDir(fd int, path string, fresh bool) error {
	n := node{fd: fd}
	d, ok := s.dirs[keyOf(path)]
	if !ok {
		if fresh {
			return n.chmod(0o755)
		}
		return nil
	}
	e := &Entry{Path: path, Type: Dir, Mode: d.mode, UID: d.uid, GID: d.gid}
	if d.xattrsAt >= 0 {
		var pairs [][2][]byte
		if err := json.NewDecoder(io.NewSectionReader(s.spool, d.xattrsAt, maxInt64)).Decode(&pairs); err != nil {
			return err
		}
		e.Xattrs = map[string]string{}
		for _, pair := range pairs {
			e.Xattrs[string(pair[0])] = string(pair[1])
		}
	}
	if err := s.apply(n, e, fresh); err != nil {
		return err
	}
	return n.setModTime(time.Unix(d.sec, int64(d.nsec)))
}

// apply sets the owner first, because that clears capabilities and set-ID bits,
// and the mode last, because it may forbid setting extended attributes.
func (s *stage) apply(n node, e *Entry, fresh bool) error {
	mode, err := s.applyOwner(n, e, fresh)
	if err != nil {
		return err
	}
	if len(e.Xattrs) > 0 {
		// In reverse, "user." comes before an ACL that takes away write permission.
		for _, name := range slices.Backward(slices.Sorted(maps.Keys(e.Xattrs))) {
			if err := n.setXattr(name, e.Xattrs[name]); errors.Is(err, unix.EIO) {
				return fmt.Errorf("set extended attribute %s: %w", quote(name), err)
			} else if err != nil {
				s.changed.add(e.Path, 0, fmt.Sprintf("extended attribute %s was not set: %v", quote(name), err))
			}
		}
	}
	if e.Type == Symlink {
		return nil
	}
	return os.NewSyscallError("chmod", n.chmod(mode))
}

// applyOwner returns the mode to set. A file that does not get its owner loses
// its set-ID bits, which would otherwise lend it the caller's rights.
func (s *stage) applyOwner(n node, e *Entry, fresh bool) (mode uint32, err error) {
	if e.UID == s.uid && e.GID == s.gid && (fresh || !s.isRoot) {
		return e.Mode, nil
	}
	if err = unix.EPERM; s.isRoot {
		err = n.chown(e.UID, e.GID)
	}
	if err == nil {
		return e.Mode, nil
	}
	// Root too is refused in a user namespace, and on some network filesystems.
	if !errors.Is(err, unix.EPERM) && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOTSUP) {
		return 0, os.NewSyscallError("chown", err)
	}
	s.otherIDs, s.lastOwner = s.otherIDs+1, err
	if mode = e.Mode; e.Type == File && e.UID != s.uid {
		mode &^= unix.S_ISUID
	}
	if e.Type == File && e.GID != s.gid {
		mode &^= unix.S_ISGID
	}
	if mode != e.Mode {
		s.changed.add(e.Path, 0, "a set-ID bit was cleared, because the owner was not restored")
	}
	return mode, nil
}

// reportOwners makes one note for all, so that they do not crowd out the others.
func (s *stage) reportOwners() {
	if s.otherIDs > 0 {
		s.changed.add(".", 0, fmt.Sprintf("%d entries belong to %d:%d and not to their owner in the archive: %v",
			s.otherIDs, s.uid, s.gid, s.lastOwner))
	}
}
