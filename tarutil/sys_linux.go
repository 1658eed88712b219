package tarutil

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// retry repeats a call that a signal interrupted, as happens on FUSE and NFS.
func retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// openAt never follows a symlink.
func openAt(dir int, name string, flags int, mode uint32) (fd int, err error) {
	err = retry(func() error {
		fd, err = unix.Openat(dir, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, mode)
		return err
	})
	return fd, err
}

func openDirAt(dir int, name string) (int, error) {
	return openAt(dir, name, unix.O_RDONLY|unix.O_DIRECTORY, 0)
}

// openRoot opens the directory that the caller named. This is the only place where a symlink is
// followed, including one in /proc/self/fd to a directory that has no path.
func openRoot(dir string) (fd int, err error) {
	err = retry(func() error {
		fd, err = unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return -1, &os.PathError{Op: "open", Path: dir, Err: err}
	}
	return fd, nil
}

func writeAt(fd int, data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := unix.Pwrite(fd, data, offset)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return os.NewSyscallError("write", err)
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}

// closeFD closes a descriptor through which no data was written.
func closeFD(fd int) { _ = unix.Close(fd) }

// listDir returns the sorted names in a directory.
func listDir(fd int, buf []byte) (names []string, err error) {
	if _, err := unix.Seek(fd, 0, unix.SEEK_SET); err != nil {
		return nil, err
	}
	for {
		var n int
		if err := retry(func() error { n, err = unix.ReadDirent(fd, buf); return err }); err != nil {
			return nil, err
		}
		if n == 0 {
			slices.Sort(names)
			return names, nil
		}
		_, _, names = unix.ParseDirent(buf[:n], -1, names)
	}
}

// makeDirAt creates a directory that its owner can write to, whatever the umask.
func makeDirAt(dir int, name string) error {
	if err := retry(func() error { return unix.Mkdirat(dir, name, 0o700) }); err != nil {
		return err
	}
	st, err := node{dir, name}.stat()
	if err == nil && st.Mode&0o700 != 0o700 {
		err = node{dir, name}.chmod(st.Mode | 0o700)
	}
	return err
}

// node is a name in the directory fd or, without a name, the open file fd.
// No method follows a symlink.
type node struct {
	fd   int
	name string
}

func fdPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// path returns a path for the system calls that have no *at form.
func (n node) path() string {
	if n.fd == unix.AT_FDCWD {
		return n.name
	}
	return fdPath(n.fd) + "/" + n.name
}

func (n node) stat() (st unix.Stat_t, err error) {
	err = retry(func() error { return unix.Fstatat(n.fd, n.name, &st, unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH) })
	return st, err
}

func isDir(st unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFDIR }

func (n node) chown(uid, gid uint32) error {
	return retry(func() error {
		return unix.Fchownat(n.fd, n.name, int(uid), int(gid), unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH)
	})
}

func (n node) chmod(mode uint32) error {
	mode &= 0o7777
	if n.name == "" {
		return retry(func() error { return unix.Fchmod(n.fd, mode) })
	}
	// fchmodat follows symlinks, so open the name with O_PATH and check it first.
	fd, err := openAt(n.fd, n.name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	if st, err := (node{fd: fd}).stat(); err != nil {
		return err
	} else if st.Mode&unix.S_IFMT == unix.S_IFLNK {
		return unix.ELOOP
	}
	return retry(func() error { return unix.Chmod(fdPath(fd), mode) })
}

func (n node) setModTime(t time.Time) error {
	mtime, err := unix.TimeToTimespec(t)
	if err != nil {
		return err
	}
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, mtime}
	if n.name == "" {
		return retry(func() error { return unix.UtimesNanoAt(unix.AT_FDCWD, fdPath(n.fd), times, 0) })
	}
	return retry(func() error { return unix.UtimesNanoAt(n.fd, n.name, times, unix.AT_SYMLINK_NOFOLLOW) })
}

func (n node) setXattr(name, value string) error {
	if n.name == "" {
		return retry(func() error { return unix.Fsetxattr(n.fd, name, []byte(value), 0) })
	}
	return retry(func() error { return unix.Lsetxattr(n.path(), name, []byte(value), 0) })
}

// xattrs reads all extended attributes, through a buffer of at least 64 KiB.
func (n node) xattrs(buf []byte) (map[string]string, error) {
	// The kernel allocates as much as the buffer's size, so start with a small one.
	fetch := func(call func([]byte) (int, error)) (string, error) {
		for size := 1 << 10; ; {
			got, err := call(buf[:size])
			if errors.Is(err, unix.ERANGE) && size < maxXattrValue {
				size = maxXattrValue
			} else if !errors.Is(err, unix.EINTR) {
				return string(buf[:max(got, 0)]), err
			}
		}
	}
	list, err := fetch(func(p []byte) (int, error) {
		if n.name == "" {
			return unix.Flistxattr(n.fd, p)
		}
		return unix.Llistxattr(n.path(), p)
	})
	if errors.Is(err, unix.ENOTSUP) || err == nil && list == "" {
		return nil, nil
	} else if err != nil {
		return nil, os.NewSyscallError("listxattr", err)
	}
	xattrs := map[string]string{}
	for name := range strings.SplitSeq(strings.TrimSuffix(list, "\x00"), "\x00") {
		value, err := fetch(func(p []byte) (int, error) {
			if n.name == "" {
				return unix.Fgetxattr(n.fd, name, p)
			}
			return unix.Lgetxattr(n.path(), name, p)
		})
		if err == nil {
			xattrs[name] = value
		} else if !errors.Is(err, unix.ENODATA) {
			return nil, fmt.Errorf("read extended attribute %s: %w", quote(name), err)
		}
	}
	return xattrs, nil
}

// isMountPoint reports whether the directory fd is in another mount than its parent.
func isMountPoint(parent, fd int) bool {
	var x unix.Statx_t
	if unix.Statx(fd, "", unix.AT_EMPTY_PATH, 0, &x) == nil && x.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return true
	}
	if x.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return false
	}
	var outer, inner unix.Stat_t
	return unix.Fstat(parent, &outer) != nil || unix.Fstat(fd, &inner) != nil || outer.Dev != inner.Dev
}

// removeTree removes a name and all beneath it, read-only directories included.
// It never enters another mount.
func removeTree(parent int, name string, buf []byte) error {
	err := retry(func() error { return unix.Unlinkat(parent, name, 0) })
	if !errors.Is(err, unix.EISDIR) {
		return err
	}
	if st, err := (node{parent, name}).stat(); err == nil && st.Mode&0o700 != 0o700 {
		_ = node{parent, name}.chmod(st.Mode | 0o700) // if this fails, so does a call below
	}
	fd, err := openDirAt(parent, name)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	if isMountPoint(parent, fd) {
		return unix.EBUSY
	}
	names, err := listDir(fd, buf)
	for _, child := range names {
		if childErr := removeTree(fd, child, buf); err == nil {
			err = childErr
		}
	}
	if err != nil {
		return err
	}
	return retry(func() error { return unix.Unlinkat(parent, name, unix.AT_REMOVEDIR) })
}

// cursor opens directories beneath a root one component at a time. It keeps the last path open,
// since the next one usually shares a prefix with it.
type cursor struct {
	root   int
	create bool // make missing directories
	names  []string
	fds    []int
}

// open returns a descriptor that is valid until the next call.
func (c *cursor) open(path string) (int, error) {
	if path == "." {
		return c.root, nil
	}
	fd, depth := c.root, 0
	for name := range strings.SplitSeq(path, "/") {
		if depth == len(c.names) || c.names[depth] != name {
			c.closeFrom(depth)
			child, err := openDirAt(fd, name)
			if c.create && errors.Is(err, unix.ENOENT) {
				if err = makeDirAt(fd, name); err == nil {
					child, err = openDirAt(fd, name)
				}
			}
			if err != nil {
				return -1, err
			}
			c.names, c.fds = append(c.names, name), append(c.fds, child)
		}
		fd = c.fds[depth]
		depth++
	}
	return fd, nil
}

// node returns path as a name in its open parent.
func (c *cursor) node(path string) (node, error) {
	if path == "." {
		return node{fd: c.root}, nil
	}
	parent, name := splitPath(path)
	fd, err := c.open(parent)
	return node{fd, name}, err
}

func (c *cursor) closeFrom(depth int) {
	for _, fd := range c.fds[depth:] {
		closeFD(fd)
	}
	c.names, c.fds = c.names[:depth], c.fds[:depth]
}

func (c *cursor) close() { c.closeFrom(0) }
