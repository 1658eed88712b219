package fileworker

import (
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

const (
	// maxNames bounds the entries of a directory that is read whole.
	maxNames = 1 << 20

	// maxXattr is the kernel's bound on the value of an extended attribute, and on the list of their names.
	maxXattr = 64 << 10
)

// Names maps user and group IDs to names.
type Names struct {
	Users  map[uint32]string `json:"users,omitempty"`
	Groups map[uint32]string `json:"groups,omitempty"`
}

// Entry describes the file at an absolute path.
func (n Names) Entry(name string) (e proto.Entry, err error) {
	if e.FileInfo, err = describe(name, false); err != nil {
		return e, err
	}
	e.Path, e.Owner, e.Group, e.Metadata = []byte(name), n.Users[e.UID], n.Groups[e.GID], readMetadata(name)
	if e.Mode&unix.S_IFMT == unix.S_IFLNK {
		if resolved, err := resolve(name, true); err == nil && len(resolved) <= proto.MaxPath {
			e.Target = []byte(resolved)
		}
		target, _ := describe(name, true) // it may lead nowhere
		e.TargetMode = target.Mode
	}
	return e, nil
}

// walk visits what is in dir, down to depth. It follows no symlink but dir, and skips what vanishes.
func (n Names) walk(dir string, depth int64, visit func(proto.Entry) error) error {
	names, err := ReadNames(dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		name = path.Join(dir, name)
		e, err := n.Entry(name)
		if err == nil {
			err = visit(e)
		}
		if err == nil && depth > 1 && e.Mode&unix.S_IFMT == unix.S_IFDIR {
			err = n.walk(name, depth-1, visit)
		}
		if err != nil && !isMissing(err) {
			return err
		}
	}
	return nil
}

func isMissing(err error) bool { return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) }

// ReadNames returns those in a directory, sorted.
func ReadNames(name string) ([]string, error) {
	dir, err := os.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(maxNames + 1)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	} else if len(names) > maxNames {
		return nil, proto.Errorf(proto.CodeBadPath, "%.300q has over %d entries", name, maxNames)
	}
	slices.Sort(names)
	return names, nil
}

// metadataNames returns those of a file's extended attributes that are metadata. list is as Listxattr.
func metadataNames(list func([]byte) (int, error)) (names []string) {
	buf := make([]byte, 256) // enough for most
	n, err := list(buf)
	if errors.Is(err, unix.ERANGE) {
		buf = make([]byte, maxXattr)
		n, err = list(buf)
	}
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(strings.Split(string(buf[:n]), "\x00"), func(name string) bool { return !strings.HasPrefix(name, proto.MetadataPrefix) })
}

// readMetadata leaves out what a job has set that is not text, or does not fit.
func readMetadata(name string) map[string]string {
	metadata, room := map[string]string{}, proto.MaxMetadata
	for _, key := range metadataNames(func(buf []byte) (int, error) { return unix.Listxattr(name, buf) }) {
		value := make([]byte, proto.MaxMetadata)
		if n, err := unix.Getxattr(name, key, value); err == nil && len(key)+n <= room && utf8.ValidString(key) && utf8.Valid(value[:n]) {
			metadata[strings.TrimPrefix(key, proto.MetadataPrefix)], room = string(value[:n]), room-len(key)-n
		}
	}
	return metadata
}

// writeMetadata gives a file the metadata of a call, if that is one which replaces them.
func writeMetadata(fd int, c proto.FileCall, isNew bool) error {
	if c.Op != proto.RootWrite {
		return nil
	}
	if !isNew {
		for _, key := range metadataNames(func(buf []byte) (int, error) { return unix.Flistxattr(fd, buf) }) {
			if err := unix.Fremovexattr(fd, key); err != nil {
				return err
			}
		}
	}
	for key, value := range c.Metadata {
		if err := unix.Fsetxattr(fd, proto.MetadataPrefix+key, []byte(value), 0); errors.Is(err, unix.ENOTSUP) {
			return proto.Errorf(proto.CodeBadPath, "its filesystem cannot keep metadata")
		} else if err != nil {
			return err
		}
	}
	return nil
}
