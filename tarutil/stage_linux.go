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

// stage unpacks entries into a private, empty directory. Directories stay writable: applyDir sets
// their attributes later, once they are full.
type stage struct {
	tree, links cursor
	dirs        map[pathKey]dirAttributes
	xattrFile   *os.File // a temporary file for the extended attributes of dirs, which could fill the memory
	update      *update  // nil except for UpdateDir

	isRoot       bool
	uid, gid     uint32 // the owner that a new file gets
	changed      *Report
	ownersNotSet int64 // the number of entries whose owner could not be set
	ownerErr     error // the last reason for that
}

type dirAttributes struct {
	mode, uid, gid, nsec uint32
	sec                  int64
	xattrsAt             int64 // the offset in xattrFile, or -1
}

// fill extracts every entry. It returns nil only once the whole archive is validated.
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

// addNew creates an entry. If catchUp is set, it is called first to write the data that was already
// read from r.
func (s *stage) addNew(e *Entry, r *Reader, catchUp func(fd int) error) error {
	n, err := s.tree.node(e.Path)
	if err != nil {
		return err
	}
	fd, err := create(n, e, &s.links)
	if errors.Is(err, unix.EEXIST) {
		if !r.policy.replaced {
			return errors.New("this filesystem treats it as the same name as an earlier member; use a case-sensitive filesystem")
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
	case Whiteout:
		if err := retry(func() error { return unix.Mknodat(n.fd, n.name, unix.S_IFCHR, 0) }); err != nil {
			return -1, fmt.Errorf("make a whiteout, which an overlay cannot hold: %w", err)
		}
		return -1, nil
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
		if d.xattrsAt, err = s.xattrFile.Seek(0, io.SeekEnd); err != nil {
			return err
		}
		var pairs [][2][]byte // not strings, which JSON would alter unless they are UTF-8
		for name, value := range e.Xattrs {
			pairs = append(pairs, [2][]byte{[]byte(name), []byte(value)})
		}
		if err := json.NewEncoder(s.xattrFile).Encode(pairs); err != nil {
			return err
		}
	}
	s.dirs[keyOf(e.Path)] = d
	return nil
}

// applyDir sets the attributes that the archive gives for path on an open directory. A new
// directory that has no member in the archive gets mode 0755.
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
		if err := json.NewDecoder(io.NewSectionReader(s.xattrFile, d.xattrsAt, maxInt64)).Decode(&pairs); err != nil {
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
		// Reverse order sets "user." attributes before an ACL that may remove write permission.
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

// applyOwner sets the owner, and returns the mode to set. If the owner cannot be set, the mode
// loses its set-ID bits, which would otherwise give the file the caller's rights.
func (s *stage) applyOwner(n node, e *Entry, fresh bool) (mode uint32, err error) {
	if e.UID == s.uid && e.GID == s.gid && (fresh || !s.isRoot) {
		return e.Mode, nil
	}
	err = unix.EPERM
	if s.isRoot {
		err = n.chown(e.UID, e.GID)
	}
	if err == nil {
		return e.Mode, nil
	}
	// Even root may be refused, in a user namespace or on some network filesystems.
	if !errors.Is(err, unix.EPERM) && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOTSUP) {
		return 0, os.NewSyscallError("chown", err)
	}
	s.ownersNotSet, s.ownerErr = s.ownersNotSet+1, err
	mode = e.Mode
	if e.Type == File && e.UID != s.uid {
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

// reportOwners adds a single note for all owners that were not set, so that they do not crowd out
// other notes.
func (s *stage) reportOwners() {
	if s.ownersNotSet > 0 {
		s.changed.add(".", 0, fmt.Sprintf("%d entries belong to %d:%d and not to their owner in the archive: %v",
			s.ownersNotSet, s.uid, s.gid, s.ownerErr))
	}
}
