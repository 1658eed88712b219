// Package atomicfile writes a file under a temporary name, or none, and gives it its real name only
// once it is complete.
package atomicfile

import (
	"crypto/rand"
	"errors"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// maxExtension bounds the extension that a temporary name copies from the real one.
const maxExtension = 16

const tempPrefix, tempRandom = ".snapd-part-", 9

// The letter after the prefix tells those who watch a directory whether a file is known to replace another.
const anyPrefix, replacingPrefix = tempPrefix + "A", tempPrefix + "R"

// IsTemp reports whether a name is a temporary one, and whether that comes from BeginReplacement.
func IsTemp(name string) (temp, replaces bool) {
	return strings.HasPrefix(name, tempPrefix), strings.HasPrefix(name, replacingPrefix)
}

// TempName returns a temporary name for a file. It ends like an editor's backup, which reloaders ignore.
func TempName() string { return tempName(anyPrefix) }

func tempName(prefix string) string { return prefix + rand.Text()[:tempRandom] + "~" }

// tempNameLike returns a temporary name with the extension of the real one. A bucket mount, which has no
// O_TMPFILE, derives an object's content type from that.
func tempNameLike(prefix, name string) string {
	extension := path.Ext(name)
	if len(extension) > maxExtension {
		extension = ""
	}
	return prefix + rand.Text()[:tempRandom] + extension
}

// A File is a file being written. If the filesystem supports O_TMPFILE, it has no name until it is
// complete, so a killed process leaves nothing behind. Otherwise it has a temporary name.
type File struct {
	*os.File
	dir        int
	name, temp string
	linked     bool // temp exists
}

// Begin starts a file of mode 0600 that will become name in the directory dir. dir must stay open.
// The caller must call Discard, even after Commit.
func Begin(dir int, name string) (*File, error) { return begin(dir, name, anyPrefix) }

// BeginReplacement is Begin for a name that exists.
func BeginReplacement(dir int, name string) (*File, error) { return begin(dir, name, replacingPrefix) }

func begin(dir int, name, prefix string) (*File, error) {
	f, err := BeginAs(dir, name, tempNameLike(prefix, name), 0o600)
	if err == nil && !f.linked {
		f.temp = tempName(prefix)
	}
	return f, err
}

// BeginAs is Begin with a temporary name and a mode, to which the umask applies.
func BeginAs(dir int, name, temp string, mode uint32) (*File, error) {
	f := &File{dir: dir, name: name, temp: temp}
	// An unprivileged user can link an unnamed file only through /proc.
	if unix.Access("/proc/self/fd", unix.F_OK) == nil && f.open(".", unix.O_TMPFILE, mode) == nil {
		return f, nil
	}
	if err := f.open(temp, unix.O_CREAT|unix.O_EXCL, mode); err != nil {
		return nil, err
	}
	f.linked = true
	return f, nil
}

func (f *File) open(name string, flags int, mode uint32) error {
	return retry(func() error {
		fd, err := unix.Openat(f.dir, name, flags|unix.O_WRONLY|unix.O_CLOEXEC, mode)
		if err == nil {
			f.File = os.NewFile(uintptr(fd), f.name)
		}
		return err
	})
}

func retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func (f *File) path() string { return "/proc/self/fd/" + strconv.Itoa(int(f.Fd())) }

// Commit gives the file its mode, its time unless that is zero, and its name.
// Whatever had that name is replaced, and a symlink there is not followed.
func (f *File) Commit(mode uint32, modTime time.Time) error {
	err := retry(func() error { return unix.Fchmod(int(f.Fd()), mode) })
	if err == nil && !modTime.IsZero() {
		times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Sec: modTime.Unix(), Nsec: int64(modTime.Nanosecond())}}
		err = retry(func() error { return unix.UtimesNano(f.path(), times) })
	}
	if err == nil {
		err = f.link()
	}
	if err == nil {
		err = f.rename()
	}
	return err
}

// CommitDurably gives the file its name, and returns once both are on the disk.
func (f *File) CommitDurably() error {
	err := f.Sync()
	if err == nil && !f.linked {
		if err = f.link(); err == nil {
			err = f.Sync() // linking changed the file's link count
		}
	}
	if err == nil {
		err = f.rename()
	}
	if err != nil {
		return err
	}
	var dir int
	err = retry(func() (err error) {
		dir, err = unix.Openat(f.dir, ".", unix.O_RDONLY|unix.O_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return err
	}
	return errors.Join(retry(func() error { return unix.Fsync(dir) }), unix.Close(dir))
}

func (f *File) link() (err error) {
	if !f.linked {
		err = retry(func() error { return unix.Linkat(unix.AT_FDCWD, f.path(), f.dir, f.temp, unix.AT_SYMLINK_FOLLOW) })
		f.linked = err == nil
	}
	return err
}

func (f *File) rename() error {
	err := f.Close() // a bucket mount uploads here
	if err == nil {
		err = retry(func() error { return unix.Renameat(f.dir, f.temp, f.dir, f.name) })
	}
	f.linked = f.linked && err != nil
	return err
}

// Discard deletes the file unless it was committed. It unlinks before closing, so that a bucket
// mount does not upload the file.
func (f *File) Discard() {
	if f.linked {
		f.linked = retry(func() error { return unix.Unlinkat(f.dir, f.temp, 0) }) != nil
	}
	_ = f.Close() // if the file was committed, Commit checked this error
}

// WriteFile replaces the file at path by one of mode 0600 that holds data. When it returns, the
// new file would survive a power cut.
func WriteFile(path string, data []byte) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	file, err := Begin(int(dir.Fd()), filepath.Base(path))
	if err != nil {
		return err
	}
	defer file.Discard()
	if _, err := file.Write(data); err != nil {
		return err
	}
	return file.CommitDurably()
}
