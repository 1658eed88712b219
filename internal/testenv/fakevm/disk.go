package fakevm

import (
	"cmp"
	"encoding/json"
	"path"
	"slices"
	"syscall"
	"time"

	"wsfs/internal/guest/proto"
)

// disk is the content of a root disk. Its document is in vmm.DiskFile.
type disk struct {
	Size  int64
	Files map[string]*diskFile // by absolute path
	Mark  bridgeMark

	Starts    int    // how many monitors have run on it
	AddedUser string `json:",omitempty"`
}

type diskFile struct {
	Mode     uint32
	ModTime  int64
	Data     []byte
	Reserved int64 // space that it takes besides Data
}

func newDisk(size int64, files map[string]string) *disk {
	d := &disk{Size: size, Files: map[string]*diskFile{}}
	for _, name := range []string{"/", "/tmp", "/root"} {
		d.Files[name] = &diskFile{Mode: syscall.S_IFDIR | 0o755}
	}
	for name, text := range files {
		d.Files[name] = &diskFile{Mode: syscall.S_IFREG | 0o644, Data: []byte(text)}
		for dir := path.Dir(name); d.Files[dir] == nil; dir = path.Dir(dir) {
			d.Files[dir] = &diskFile{Mode: syscall.S_IFDIR | 0o755}
		}
	}
	return d
}

func (d *disk) free() int64 {
	free := d.Size
	for _, f := range d.Files {
		free -= int64(len(f.Data)) + f.Reserved
	}
	return free
}

func (d *disk) find(name string) (*diskFile, error) {
	if f := d.Files[name]; f != nil {
		return f, nil
	}
	if parent := d.Files[path.Dir(name)]; parent != nil && !isDir(parent.Mode) {
		return nil, syscall.ENOTDIR
	}
	return nil, syscall.ENOENT
}

// create replaces whatever has the name.
func (d *disk) create(name string, mode uint32) error {
	parent, err := d.find(path.Dir(name))
	if err != nil {
		return err
	}
	if !isDir(parent.Mode) {
		return syscall.ENOTDIR
	}
	d.Files[name] = &diskFile{Mode: mode, ModTime: time.Now().Unix()}
	return nil
}

// rootDisk is the filesystem on a machine's disk.
type rootDisk struct{ m *Machine }

func (r rootDisk) stat(name string) (proto.FileInfo, error) {
	f, err := r.m.Disk.find(name)
	if err != nil {
		return proto.FileInfo{}, err
	}
	return proto.FileInfo{Mode: f.Mode, Size: int64(len(f.Data)), ModTime: proto.UnixTime{f.ModTime}}, nil
}

func (r rootDisk) list(name string) (names []string, _ error) {
	f, err := r.m.Disk.find(name)
	if err != nil {
		return nil, err
	}
	if !isDir(f.Mode) {
		return nil, syscall.ENOTDIR
	}
	for child := range r.m.Disk.Files {
		if child != name && path.Dir(child) == name {
			names = append(names, path.Base(child))
		}
	}
	slices.Sort(names)
	return names, nil
}

func (r rootDisk) mkdir(name string, mode uint32) error {
	return r.m.Disk.create(name, syscall.S_IFDIR|mode)
}

func (r rootDisk) remove(name string) error {
	if children, _ := r.list(name); len(children) > 0 {
		return syscall.ENOTEMPTY
	}
	_, err := r.m.Disk.find(name)
	delete(r.m.Disk.Files, name)
	return err
}

func (r rootDisk) open(name string, flags int, mode uint32) (openFile, error) {
	f, err := r.m.Disk.find(name)
	switch {
	case err == nil && isDir(f.Mode):
		err = syscall.EISDIR
	case err == nil && flags&syscall.O_TRUNC != 0:
		err = r.m.Disk.create(name, f.Mode)
	case err != nil && flags&syscall.O_CREAT != 0:
		err = r.m.Disk.create(name, syscall.S_IFREG|mode)
	}
	return openFile{Name: name}, err
}

func (r rootDisk) readAll(open openFile) ([]byte, error) {
	f, err := r.m.Disk.find(open.Name)
	if err != nil {
		return nil, err
	}
	return slices.Clone(f.Data), nil
}

func (r rootDisk) append(open openFile, data []byte) error {
	f, err := r.m.Disk.find(open.Name)
	if err != nil {
		return err
	}
	if int64(len(data)) > r.m.Disk.free() {
		return syscall.ENOSPC
	}
	f.Data = append(f.Data, data...)
	return nil
}

func (r rootDisk) sync(openFile) error      { return r.m.syncDisk() }
func (rootDisk) close(openFile, bool) error { return nil }

// ReadDisk returns a file of a root disk as it was last synced, or nothing if there is no such file.
// read fills a buffer from the disk.
func ReadDisk(name string, read func(offset int64, dst []byte) error) ([]byte, error) {
	var d disk
	text, err := readDocument(0, read)
	if err := cmp.Or(err, json.Unmarshal(text, &d)); err != nil || d.Files[name] == nil {
		return nil, err
	}
	return d.Files[name].Data, nil
}
