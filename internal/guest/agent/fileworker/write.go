package fileworker

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/acl"
	"wsfs/internal/base/atomicfile"
	"wsfs/internal/guest/proto"
)

// errIrreplaceable means that a file cannot be replaced by a rename, and must be overwritten in
// place.
var errIrreplaceable = errors.New("the file cannot be replaced")

// writeFile writes src to a file. The file does not change until all of src has arrived.
func writeFile(src io.Reader, c proto.FileCall) (info proto.FileInfo, err error) {
	name := string(c.Path)
	if _, last := path.Split(name); last == "" || last == "." || last == ".." {
		return info, unix.EISDIR
	}
	old := &unix.Statx_t{}
	if err = unix.Statx(unix.AT_FDCWD, name, 0, unix.STATX_BASIC_STATS, old); errors.Is(err, unix.ENOENT) {
		old, err = nil, nil
	} else if err == nil {
		// A rename checks only the directory's permissions, so check the file's here.
		if err = proto.RegularOnly(uint32(old.Mode)); err == nil {
			err = unix.Access(name, unix.W_OK)
		}
	}
	if err != nil {
		return info, err
	}
	resolved, err := resolve(name, true)
	if err != nil {
		return info, err
	}
	if old == nil && c.Recursive {
		if err := os.MkdirAll(path.Dir(resolved), 0o777); err != nil {
			return info, err
		}
	}
	if err = replaceFile(src, resolved, old, c); errors.Is(err, errIrreplaceable) {
		err = overwrite(src, name, c)
	}
	if err != nil {
		return info, err
	}
	if info, err = describe(resolved, true); errors.Is(err, unix.ENOENT) {
		err = nil // a job has already removed or renamed it
	}
	info.Path = []byte(resolved)
	return info, err
}

func modTimeOf(c proto.FileCall) time.Time {
	if c.ModTime == nil {
		return time.Time{}
	}
	return time.Unix(c.ModTime[0], c.ModTime[1])
}

// replaceFile writes a temporary file and renames it to name. If it returns errIrreplaceable, it
// has read nothing from src.
func replaceFile(src io.Reader, name string, old *unix.Statx_t, c proto.FileCall) error {
	if old != nil && (old.Nlink != 1 || old.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0) {
		return errIrreplaceable
	}
	dir, err := unix.Open(path.Dir(name), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	begin := atomicfile.Begin
	if old != nil {
		begin = atomicfile.BeginReplacement
	}
	temp, err := begin(dir, path.Base(name))
	if err != nil {
		// This user cannot write to the directory, or it is a kernel directory such as /proc.
		if old != nil && (errors.Is(err, os.ErrPermission) || errors.Is(err, unix.ENOENT)) {
			return errIrreplaceable
		}
		return err
	}
	defer temp.Discard()
	mode := uint32(0o644)
	if old != nil {
		mode = uint32(old.Mode) & 0o777
		if temp.Chown(int(old.Uid), int(old.Gid)) != nil || copyXattrs(int(temp.Fd()), name) != nil {
			return errIrreplaceable
		}
	}
	if c.Mode != nil {
		mode = *c.Mode
	}
	if err := writeMetadata(int(temp.Fd()), c, old == nil); err != nil {
		return err
	}
	if _, err := io.Copy(temp, Chunked{src}); err != nil {
		return err
	}
	return temp.Commit(mode, modTimeOf(c))
}

func copyXattrs(fd int, from string) error {
	_ = unix.Fremovexattr(fd, acl.Access) // one from the directory; this fails where there are no ACLs
	buf := make([]byte, maxXattr)
	n, err := unix.Listxattr(from, buf)
	if errors.Is(err, unix.ENOTSUP) {
		return nil
	} else if err != nil {
		return err
	}
	for name := range strings.FieldsFuncSeq(string(buf[:n]), func(r rune) bool { return r == 0 }) {
		if n, err = unix.Getxattr(from, name, buf); err == nil {
			err = unix.Fsetxattr(fd, name, buf[:n], 0)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// overwrite copies src to a temporary file, and then writes that over name in place. Once it starts
// to change name, it cannot be aborted.
func overwrite(src io.Reader, name string, c proto.FileCall) error {
	temp, err := newTempFile()
	if err != nil {
		return err
	}
	defer temp.Close()
	size, err := io.Copy(temp, Chunked{src})
	if err != nil {
		return err
	}
	fd, stat, err := openRegular(name, unix.O_WRONLY)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), name)
	defer file.Close()
	// Do the steps that may be refused before destroying the old content.
	if c.Mode != nil && *c.Mode != stat.Mode&0o7777 {
		if err := unix.Fchmod(fd, *c.Mode); err != nil {
			return err
		}
	}
	if err := unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE, 0, size); errors.Is(err, unix.ENOSPC) {
		return err
	}
	if err := writeMetadata(fd, c, false); err != nil {
		return err
	}
	written, err := io.CopyBuffer(struct{ io.Writer }{file}, io.NewSectionReader(temp, 0, size), make([]byte, proto.PipeChunk))
	if err == nil && stat.Size > size {
		err = file.Truncate(size)
	}
	if err == nil {
		err = file.Close()
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok && written > 0 {
		return fmt.Errorf("%w; the file may now hold a mixture of its old and new content", errno)
	}
	if err == nil && c.ModTime != nil {
		_ = os.Chtimes(name, time.Time{}, modTimeOf(c)) // only the owner may set times; the reply shows the actual time
	}
	return err
}

func newTempFile() (*os.File, error) {
	var err error
	for _, dir := range []string{"/var/tmp", "/tmp", "/dev/shm"} {
		var temp *os.File
		if temp, err = os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600); err == nil {
			return temp, nil
		}
	}
	return nil, fmt.Errorf("create a temporary file for the data: %w", err)
}
