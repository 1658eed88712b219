package tracker

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/zeros"
	"wsfs/internal/guest/changes"
)

// maxDepth keeps a walk from using up the agent's descriptors. The host allows less.
const maxDepth = 2048

var errTooDeep = fmt.Errorf("it lies more than %d directories deep", maxDepth)

type stat struct{ unix.Statx_t }

// statAt follows no symlink. An empty name stands for dir itself.
func statAt(dir int, name string) (st stat, err error) {
	err = unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &st.Statx_t)
	return st, err
}

func nanoseconds(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }

// coarseNow reads the clock that sets the times of files.
func coarseNow() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) // it cannot fail
	return now.Nano()
}

func (st *stat) kind() uint32 { return uint32(st.Mode) & unix.S_IFMT }

func (st *stat) size() uint64 {
	if st.kind() != unix.S_IFREG {
		return 0
	}
	return st.Size
}

func (st *stat) isMirrored() bool {
	return slices.Contains([]uint32{unix.S_IFREG, unix.S_IFDIR, unix.S_IFLNK, unix.S_IFIFO}, st.kind()) ||
		st.kind() == unix.S_IFCHR && st.Rdev_major == 0 && st.Rdev_minor == 0 // a whiteout
}

func (st *stat) attrs() changes.Attrs {
	return changes.Attrs{Mode: uint32(st.Mode), UID: st.Uid, GID: st.Gid, Size: st.size(), Sec: st.Mtime.Sec, Nsec: st.Mtime.Nsec}
}

// file is an open file of any type.
type file struct {
	fd int
	stat
}

// errGone reports a name that a job has removed or replaced since it was looked up.
var errGone = errors.New("it has just changed")

// open opens the file that st describes. An empty name stands for dir itself.
func open(dir int, name string, st *stat) (f file, err error) {
	flags := unix.O_PATH // opening a FIFO would wake its writer
	if st.kind() == unix.S_IFREG || st.kind() == unix.S_IFDIR {
		flags = unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY
	}
	if name == "" {
		name = "."
	}
	f.fd, err = unix.Openat(dir, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENXIO) {
		return f, errGone
	} else if err != nil {
		return f, os.NewSyscallError("open", err)
	}
	if f.stat, err = statAt(f.fd, ""); err == nil && (f.Ino != st.Ino || f.Btime != st.Btime || f.kind() != st.kind()) {
		err = errGone
	}
	if err != nil {
		f.close()
	}
	return f, err
}

func (f *file) close() { _ = unix.Close(f.fd) }

// allAttrs uses buf, which must have room for any extended attribute.
func (f *file) allAttrs(buf []byte) (a changes.Attrs, err error) {
	a = f.attrs()
	if f.kind() == unix.S_IFLNK {
		n, err := unix.Readlinkat(f.fd, "", buf)
		if err != nil {
			return a, os.NewSyscallError("readlink", err)
		}
		a.Target = string(buf[:n])
	}
	list, get := unix.Flistxattr, unix.Fgetxattr
	if f.kind() != unix.S_IFREG && f.kind() != unix.S_IFDIR { // these calls refuse O_PATH
		path := fmt.Sprintf("/proc/self/fd/%d", f.fd)
		list = func(_ int, dst []byte) (int, error) { return unix.Listxattr(path, dst) }
		get = func(_ int, name string, dst []byte) (int, error) { return unix.Getxattr(path, name, dst) }
	}
	// The kernel allocates as much as it is offered, so first ask whether there are any.
	n, err := list(f.fd, nil)
	if err == nil && n > 0 {
		n, err = list(f.fd, buf)
	}
	if err != nil || n == 0 {
		return a, os.NewSyscallError("listxattr", err)
	}
	for _, name := range slices.Sorted(strings.SplitSeq(string(buf[:n-1]), "\x00")) {
		if n, err := get(f.fd, name, buf); err == nil {
			a.Xattrs = append(a.Xattrs, changes.Xattr{Name: name, Value: string(buf[:n])})
		} else if !errors.Is(err, unix.ENODATA) {
			return a, os.NewSyscallError("getxattr", err)
		}
	}
	return a, nil
}

// allNames returns the names in a directory, with those that the index has there, in order.
func (f *file) allNames(d *node, buf []byte) (names []string, err error) {
	for {
		n, err := unix.ReadDirent(f.fd, buf)
		if errors.Is(err, unix.ENOENT) || err == nil && n == 0 { // a job may have just removed it
			break
		} else if err != nil {
			return nil, os.NewSyscallError("getdents", err)
		}
		_, _, names = unix.ParseDirent(buf[:n], -1, names)
	}
	for name := range d.dir.entries {
		names = append(names, name)
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

// eachChunk calls fn for the chunks that are not all zeros, without their trailing zeros. It skips
// holes, and reads no further than the size that the file had when it was opened.
func (f *file) eachChunk(buf []byte, fn func(index uint64, data []byte) error) error {
	sparse := f.Blocks*512 < f.Size
	for at := uint64(0); at < f.Size; at += changes.ChunkSize {
		if sparse {
			data, err := unix.Seek(f.fd, int64(at), unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) || err == nil && uint64(data) >= f.Size {
				return nil
			} else if err != nil {
				return os.NewSyscallError("lseek", err)
			}
			at = uint64(data) / changes.ChunkSize * changes.ChunkSize
		}
		chunk, filled := buf[:min(changes.ChunkSize, f.Size-at)], 0
		for filled < len(chunk) {
			n, err := unix.Pread(f.fd, chunk[filled:], int64(at)+int64(filled))
			if err != nil {
				return os.NewSyscallError("read", err)
			} else if n == 0 { // it has shrunk, which an event will say
				break
			}
			filled += n
		}
		if chunk = zeros.Trim(chunk[:filled]); len(chunk) > 0 {
			if err := fn(at/changes.ChunkSize, chunk); err != nil {
				return err
			}
		}
	}
	return nil
}

// pathError is a failure at one file.
type pathError struct {
	path string
	error
}

func (e pathError) Error() string { return fmt.Sprintf("read %.200q: %v", e.path, e.error) }
func (e pathError) Unwrap() error { return e.error }

// at names the file in an error, unless it is from one further down.
func at(d *node, name string, err error) error {
	if _, named := errors.AsType[pathError](err); err == nil || named {
		return err
	}
	return pathError{d.pathOf(name), err}
}
