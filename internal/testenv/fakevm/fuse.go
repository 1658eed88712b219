package fakevm

import (
	"cmp"
	"encoding/binary"
	"errors"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// This file makes a fuseMount a filesystem. The layouts are those of linux/fuse.h.

const (
	rootNode    = 1
	maxTransfer = 128 << 10
)

// transfer is struct fuse_read_in, and struct fuse_write_in.
type transfer struct {
	Handle, Offset uint64
	Size           uint32
	_              [5]uint32
}

// decode passes on the error of a call, or else decodes the start of its reply.
func decode[T any](reply []byte, err error) (value T, _ error) {
	if err == nil {
		_, err = binary.Decode(reply, binary.NativeEndian, &value)
	}
	return value, err
}

// optional drops the error with which a server says that it needs no such request.
func optional(_ []byte, err error) error {
	if errors.Is(err, syscall.ENOSYS) {
		return nil
	}
	return err
}

func (f *fuseMount) getAttr(node uint64) (fuse.Attr, error) {
	out, err := decode[fuse.AttrOut](f.call(fusemsg.GetAttr, node, [2]uint64{}))
	return out.Attr, err
}

func (f *fuseMount) lookup(name string) (entry fuse.EntryOut, err error) {
	entry.NodeId, entry.Mode = rootNode, syscall.S_IFDIR
	for part := range strings.FieldsFuncSeq(name, func(r rune) bool { return r == '/' }) {
		if !isDir(entry.Mode) {
			return entry, syscall.ENOTDIR
		}
		if entry, err = decode[fuse.EntryOut](f.call(fusemsg.Lookup, entry.NodeId, part)); err != nil {
			return entry, err
		}
		if entry.NodeId == 0 {
			return entry, syscall.ENOENT
		}
	}
	return entry, nil
}

// inParent sends a request to the directory of name, with the last part of name after the fields.
func (f *fuseMount) inParent(op fusemsg.Opcode, name string, fields ...any) ([]byte, error) {
	parent, err := f.lookup(path.Dir(name))
	if err != nil {
		return nil, err
	}
	return f.call(op, parent.NodeId, append(fields, path.Base(name))...)
}

func (f *fuseMount) stat(name string) (proto.FileInfo, error) {
	entry, err := f.lookup(name)
	if name == "/" {
		entry.Attr, err = f.getAttr(rootNode)
	}
	modified := proto.UnixTime{int64(entry.Mtime), int64(entry.Mtimensec)}
	return proto.FileInfo{Mode: entry.Mode, Size: int64(entry.Size), UID: entry.Uid, GID: entry.Gid, ModTime: modified}, err
}

func (f *fuseMount) list(name string) (names []string, err error) {
	dir, err := f.lookup(name)
	if err != nil {
		return nil, err
	}
	if !isDir(dir.Mode) {
		return nil, syscall.ENOTDIR
	}
	opened, err := decode[fuse.OpenOut](f.call(fusemsg.OpenDir, dir.NodeId, uint64(0)))
	if err == nil {
		defer func() { _, _ = f.call(fusemsg.ReleaseDir, dir.NodeId, [3]uint64{opened.Fh}) }()
	} else if !errors.Is(err, syscall.ENOSYS) {
		return nil, err
	}
	for next := (transfer{Handle: opened.Fh, Size: 4096}); ; {
		page, err := f.call(fusemsg.ReadDir, dir.NodeId, next)
		if err != nil || len(page) == 0 {
			slices.Sort(names)
			return slices.DeleteFunc(names, func(name string) bool { return name == "." || name == ".." }), err
		}
		for len(page) > 0 {
			const offsetAt, lengthAt, nameAt = 8, 16, 24 // in struct fuse_dirent
			end := nameAt + int(binary.NativeEndian.Uint32(page[lengthAt:]))
			names, next.Offset = append(names, string(page[nameAt:end])), binary.NativeEndian.Uint64(page[offsetAt:])
			page = page[(end+7)&^7:]
		}
	}
}

func (f *fuseMount) mkdir(name string, mode uint32) error {
	_, err := f.inParent(fusemsg.Mkdir, name, [2]uint32{mode})
	return err
}

func (f *fuseMount) remove(name string) error {
	entry, err := f.lookup(name)
	if err != nil {
		return err
	}
	op := fusemsg.Unlink
	if isDir(entry.Mode) {
		op = fusemsg.Rmdir
	}
	_, err = f.inParent(op, name)
	return err
}

func (f *fuseMount) open(name string, flags int, mode uint32) (openFile, error) {
	entry, err := f.lookup(name)
	switch {
	case errors.Is(err, syscall.ENOENT) && flags&syscall.O_CREAT != 0:
		file, err := f.create(name, flags, syscall.S_IFREG|mode)
		if errors.Is(err, syscall.EEXIST) { // another job was faster
			return f.open(name, flags, mode)
		}
		return file, err
	case err != nil:
		return openFile{}, err
	case isDir(entry.Mode):
		return openFile{}, syscall.EISDIR
	}
	opened, err := decode[fuse.OpenOut](f.call(fusemsg.Open, entry.NodeId, [2]uint32{uint32(flags &^ syscall.O_CREAT)}))
	if errors.Is(err, syscall.ENOSYS) && flags&syscall.O_TRUNC != 0 {
		_, err = f.call(fusemsg.SetAttr, entry.NodeId, [22]uint32{fuse.FATTR_SIZE})
	}
	return openFile{Stream: f.Stream, Node: entry.NodeId, Handle: opened.Fh}, optional(nil, err)
}

func (f *fuseMount) create(name string, flags int, mode uint32) (openFile, error) {
	out, err := decode[fuse.CreateOut](f.inParent(fusemsg.Create, name, [4]uint32{uint32(flags), mode}))
	if errors.Is(err, syscall.ENOSYS) {
		out.EntryOut, err = decode[fuse.EntryOut](f.inParent(fusemsg.Mknod, name, [4]uint32{mode}))
	}
	return openFile{Stream: f.Stream, Node: out.NodeId, Handle: out.Fh}, err
}

func (f *fuseMount) readAll(file openFile) (data []byte, _ error) {
	for {
		piece, err := f.call(fusemsg.Read, file.Node, transfer{Handle: file.Handle, Offset: uint64(len(data)), Size: maxTransfer})
		data = append(data, piece...)
		if err != nil || len(piece) < maxTransfer {
			return data, err
		}
	}
}

func (f *fuseMount) append(file openFile, data []byte) error {
	// A kernel holds the inode's lock from reading the size until the write is done.
	if err := f.machine.await(forever, func() bool { return !f.appending }); err != nil {
		return err
	}
	f.appending = true
	defer f.machine.changed.Broadcast()
	defer func() { f.appending = false }()
	attr, err := f.getAttr(file.Node)
	for offset := attr.Size; err == nil && len(data) > 0; {
		piece := data[:min(len(data), maxTransfer)]
		var out fuse.WriteOut
		out, err = decode[fuse.WriteOut](f.call(fusemsg.Write, file.Node, transfer{Handle: file.Handle, Offset: offset, Size: uint32(len(piece))}, piece))
		offset, data = offset+uint64(out.Size), data[out.Size:]
	}
	return err
}

func (f *fuseMount) sync(file openFile) error {
	return optional(f.call(fusemsg.Fsync, file.Node, [2]uint64{file.Handle}))
}

func (f *fuseMount) close(file openFile, killed bool) error {
	var flags uint32
	if killed {
		flags = proto.FlushKilled
	}
	err := optional(f.call(fusemsg.Flush, file.Node, file.Handle, [4]uint32{flags}))
	return cmp.Or(err, optional(f.call(fusemsg.Release, file.Node, [3]uint64{file.Handle})))
}
