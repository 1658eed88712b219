package fakevm

import (
	"cmp"
	"errors"
	"path"
	"strings"
	"syscall"

	"wsfs/internal/guest/proto"
)

// filesystem is the root disk or a FUSE mount. Names are clean, absolute within it, and
// errors are syscall.Errno values.
type filesystem interface {
	stat(name string) (proto.FileInfo, error)
	list(name string) ([]string, error)
	mkdir(name string, mode uint32) error
	remove(name string) error

	// open takes O_WRONLY, O_CREAT and O_TRUNC.
	open(name string, flags int, mode uint32) (openFile, error)
	readAll(f openFile) ([]byte, error)
	append(f openFile, data []byte) error
	sync(f openFile) error
	close(f openFile, killed bool) error
}

// openFile is a descriptor.
type openFile struct {
	Stream       int    // of its mount, or 0 on the root disk
	Name         string // on the root disk
	Node, Handle uint64 // in a mount
}

const (
	replacing = syscall.O_WRONLY | syscall.O_CREAT | syscall.O_TRUNC
	appending = syscall.O_WRONLY | syscall.O_CREAT
)

func isDir(mode uint32) bool { return mode&syscall.S_IFMT == syscall.S_IFDIR }

// beneath returns name as seen from dir, if it is dir or lies in it.
func beneath(name, dir string) (string, bool) {
	rest, ok := strings.CutPrefix(name+"/", strings.TrimSuffix(dir, "/")+"/")
	return path.Join("/", rest), ok
}

// place is a name within a filesystem.
type place struct {
	filesystem
	name     string
	readOnly bool
}

// resolve finds the innermost mount that has an absolute path.
func (m *Machine) resolve(name string) place {
	name = path.Clean(name)
	found := place{filesystem: rootDisk{m}, name: name}
	if m.Bridge != nil {
		if rest, ok := beneath(name, m.Bridge.Path); ok {
			found = place{rootDisk{m}, path.Join(bridgeDir, rest), m.Bridge.ReadOnly}
		}
	}
	for _, mount := range m.Mounts { // the outer ones come first
		if rest, ok := beneath(name, mount.Path); ok && !mount.Parked {
			found = place{mount, rest, mount.ReadOnly}
		}
	}
	return found
}

func (m *Machine) filesystemOf(f openFile) filesystem {
	if f.Stream == 0 {
		return rootDisk{m}
	}
	return m.mountOn(f.Stream)
}

func (m *Machine) stat(name string) (proto.FileInfo, error) {
	at := m.resolve(name)
	return at.stat(at.name)
}

func (m *Machine) list(name string) ([]string, error) {
	at := m.resolve(name)
	return at.list(at.name)
}

func (m *Machine) mkdir(name string, mode uint32) error {
	if _, err := m.stat(name); !errors.Is(err, syscall.ENOENT) {
		return cmp.Or(err, error(syscall.EEXIST))
	}
	at := m.resolve(name)
	if at.readOnly {
		return syscall.EROFS
	}
	return at.mkdir(at.name, mode)
}

func (m *Machine) mkdirAll(name string, mode uint32) error {
	err := m.mkdir(name, mode)
	if errors.Is(err, syscall.ENOENT) {
		if err = m.mkdirAll(path.Dir(name), 0o755); err == nil {
			err = m.mkdir(name, mode)
		}
	}
	if errors.Is(err, syscall.EEXIST) {
		if info, _ := m.stat(name); isDir(info.Mode) {
			return nil
		}
	}
	return err
}

func (m *Machine) remove(name string, recursive bool) error {
	at := m.resolve(name)
	switch {
	case at.name == "/":
		return syscall.EBUSY
	case at.readOnly:
		return syscall.EROFS
	}
	if recursive {
		children, _ := m.list(name) // a file has none
		for _, child := range children {
			if err := m.remove(path.Join(name, child), true); err != nil {
				return err
			}
		}
	}
	return at.remove(at.name)
}

func (m *Machine) open(name string, flags int, mode uint32) (openFile, error) {
	at := m.resolve(name)
	if at.readOnly && flags != syscall.O_RDONLY {
		return openFile{}, syscall.EROFS
	}
	return at.open(at.name, flags, mode)
}

// withFile opens a file for use, and closes it.
func (m *Machine) withFile(name string, flags int, mode uint32, use func(filesystem, openFile) error) error {
	f, err := m.open(name, flags, mode)
	if err != nil {
		return err
	}
	fs := m.filesystemOf(f)
	return cmp.Or(use(fs, f), fs.close(f, false))
}

func (m *Machine) readFile(name string) (data []byte, err error) {
	err = m.withFile(name, syscall.O_RDONLY, 0, func(fs filesystem, f openFile) (err error) {
		data, err = fs.readAll(f)
		return err
	})
	return data, err
}

func (m *Machine) writeFile(name string, flags int, mode uint32, data []byte) error {
	defer m.noteWrite(name)
	return m.withFile(name, flags, mode, func(fs filesystem, f openFile) error { return fs.append(f, data) })
}
