package tarutil

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/atomicfile"
)

// Source is an open directory or file of a tree that is being archived. Its methods act and fail
// like the system calls that they are named after. A name is that of an entry of the directory, or
// empty for the Source itself. No method follows a symlink.
type Source interface {
	Stat(name string) (unix.Stat_t, error)
	OpenDir(name string) (Source, error)
	OpenFile(name string) (Source, error)
	Readlink(name string) (string, error)
	// Xattrs returns all the extended attributes that may be read.
	Xattrs(name string) (map[string]string, error)
	// Names returns, in order, the names in a directory that come after the given one. If it returns
	// only the first few, it sets more.
	Names(after string) (names []string, more bool, err error)
	Pread(p []byte, offset int64) (int, error)
	// Lseek takes SEEK_DATA and SEEK_HOLE.
	Lseek(offset int64, whence int) (int64, error)
	Close()
}

// Target is an open directory of a tree that an [Unpacker] writes. The rules of [Source] apply.
type Target interface {
	Stat(name string) (unix.Stat_t, error)
	OpenDir(name string) (Target, error)
	Mkdir(name string, mode uint32) error
	Mkfifo(name string) error
	Symlink(name, target string) error
	// Link gives the file that is called old in the directory from another name.
	Link(name string, from Target, old string) error
	Rename(old, name string) error
	Remove(name string) error
	Chmod(name string, mode uint32) error
	SetModTime(name string, t time.Time) error
	// SetXattr sets an extended attribute of the directory itself.
	SetXattr(attribute, value string) error
	// Create returns a file with the data of an entry, which is to get the name.
	Create(name string, e *Entry) (NewFile, error)
	Close()
}

// NewFile is a file that does not have its name yet.
type NewFile interface {
	SetXattr(attribute, value string) error
	// Commit gives the file its mode, its time unless that is zero, and its name. It replaces
	// whatever had that name.
	Commit(mode uint32, modTime time.Time) error
	// Discard deletes the file unless it was committed.
	Discard()
}

// diskSource is a Source of this machine's.
type diskSource struct {
	fd  int
	buf []byte // of at least maxXattrValue bytes, and shared by the whole tree
}

func (s diskSource) Stat(name string) (unix.Stat_t, error) { return node{s.fd, name}.stat() }

func (s diskSource) OpenDir(name string) (Source, error) {
	fd, err := openDirAt(s.fd, name)
	return diskSource{fd, s.buf}, err
}

func (s diskSource) OpenFile(name string) (Source, error) {
	// Without O_NONBLOCK, a FIFO swapped in for the file would hang the walk.
	fd, err := openAt(s.fd, name, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	return diskSource{fd, s.buf}, err
}

func (s diskSource) Readlink(name string) (string, error) {
	n, err := unix.Readlinkat(s.fd, name, s.buf)
	return string(s.buf[:max(n, 0)]), err
}

func (s diskSource) Xattrs(name string) (map[string]string, error) {
	return node{s.fd, name}.xattrs(s.buf)
}

func (s diskSource) Names(after string) (names []string, more bool, err error) {
	names, err = listDir(s.fd, s.buf)
	return slices.DeleteFunc(names, func(name string) bool { return name <= after }), false, err
}

func (s diskSource) Pread(p []byte, offset int64) (n int, err error) {
	err = retry(func() error {
		n, err = unix.Pread(s.fd, p, offset)
		return err
	})
	return n, err
}

func (s diskSource) Lseek(offset int64, whence int) (int64, error) {
	return unix.Seek(s.fd, offset, whence)
}

func (s diskSource) Close() { closeFD(s.fd) }

// diskTarget is a Target of this machine's. It needs each entry to be added as soon as it is read.
type diskTarget struct {
	fd   int
	data *Reader
}

func (t *diskTarget) Stat(name string) (unix.Stat_t, error) { return node{t.fd, name}.stat() }

func (t *diskTarget) OpenDir(name string) (Target, error) {
	fd, err := openDirAt(t.fd, name)
	return &diskTarget{fd, t.data}, err
}

func (t *diskTarget) Mkdir(name string, mode uint32) error {
	return retry(func() error { return unix.Mkdirat(t.fd, name, mode) })
}

func (t *diskTarget) Mkfifo(name string) error {
	return retry(func() error { return unix.Mkfifoat(t.fd, name, 0o600) })
}

func (t *diskTarget) Symlink(name, target string) error {
	return retry(func() error { return unix.Symlinkat(target, t.fd, name) })
}

func (t *diskTarget) Link(name string, from Target, old string) error {
	return retry(func() error { return unix.Linkat(from.(*diskTarget).fd, old, t.fd, name, 0) })
}

func (t *diskTarget) Rename(old, name string) error {
	return retry(func() error { return unix.Renameat(t.fd, old, t.fd, name) })
}

func (t *diskTarget) Remove(name string) error {
	return retry(func() error { return unix.Unlinkat(t.fd, name, 0) })
}

func (t *diskTarget) Chmod(name string, mode uint32) error { return node{t.fd, name}.chmod(mode) }

func (t *diskTarget) SetModTime(name string, when time.Time) error {
	return node{t.fd, name}.setModTime(when)
}

func (t *diskTarget) SetXattr(attribute, value string) error {
	return node{fd: t.fd}.setXattr(attribute, value)
}

func (t *diskTarget) Create(name string, e *Entry) (NewFile, error) {
	temp, err := atomicfile.Begin(t.fd, name)
	if err != nil {
		return nil, err
	}
	if err := writeRuns(int(temp.Fd()), e.Size, t.data); err != nil {
		temp.Discard()
		return nil, err
	}
	return diskFile{temp}, nil
}

func (t *diskTarget) Close() { closeFD(t.fd) }

type diskFile struct{ *atomicfile.File }

func (f diskFile) SetXattr(attribute, value string) error {
	return node{fd: int(f.Fd())}.setXattr(attribute, value)
}
