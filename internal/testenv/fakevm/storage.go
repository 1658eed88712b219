package fakevm

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"wsfs/sandbox/vmm"
)

// A disk and a memory have a fixed size. Each holds a document: a length, and that much JSON.
const (
	lengthSize = 4

	// diskFileSize bounds the document of a root disk, whatever size that claims to have.
	diskFileSize = 64 << 20
	// maxWrite is that of vmm.Disk. A longer document is torn if its VM ends while it is written.
	maxWrite = 1 << 20
)

// harm is an error that a real guest would not report. It would crash, or damage its disk.
type harm struct{ error }

// storage is where a VM has its disks and its saved memory.
type storage struct {
	host  *Host
	dir   string
	names vmm.Served // zero for whole files
}

func (s storage) isServed() bool { return s.names != vmm.Served{} }

func (s storage) nameOf(file string) string {
	switch file {
	case vmm.ImageFile:
		return s.names.Image
	case vmm.ModulesFile:
		return s.names.Modules
	case vmm.DiskFile:
		return s.names.Disk
	}
	return s.names.Memory
}

// with runs do on a disk or the saved memory. If that is served, it may wait, and do may be repeated.
func (s storage) with(ctx context.Context, file string, do func(context.Context, vmm.File) error) error {
	if s.isServed() {
		return s.host.offers.call(ctx, s.nameOf(file), do)
	}
	flags := os.O_RDONLY
	if file == vmm.DiskFile {
		flags = os.O_RDWR
	}
	f, err := os.OpenFile(filepath.Join(s.dir, file), flags, 0)
	if err != nil {
		return err
	}
	return errors.Join(do(ctx, localFile{f}), f.Close())
}

func (s storage) read(ctx context.Context, file string, offset int64, dst []byte) error {
	return s.with(ctx, file, func(ctx context.Context, f vmm.File) error {
		if offset+int64(len(dst)) > f.Size() {
			return harm{fmt.Errorf("the file %s has only %d bytes", file, f.Size())}
		}
		return f.Read(ctx, offset, dst)
	})
}

// load decodes the document at an offset of a file, unless into is nil, and returns its checksum.
func (s storage) load(ctx context.Context, file string, offset int64, into any) (uint32, error) {
	text, err := readDocument(offset, func(offset int64, dst []byte) error { return s.read(ctx, file, offset, dst) })
	if err != nil {
		return 0, err
	}
	if into != nil {
		if err := json.Unmarshal(text, into); err != nil {
			return 0, harm{fmt.Errorf("the file %s is damaged: %w", file, err)}
		}
	}
	return s.noteRead(file, text)
}

func readDocument(offset int64, read func(offset int64, dst []byte) error) ([]byte, error) {
	length := make([]byte, lengthSize)
	if err := read(offset, length); err != nil {
		return nil, err
	}
	text := make([]byte, min(binary.BigEndian.Uint32(length), diskFileSize))
	return text, read(offset+lengthSize, text)
}

// imageSum returns the checksum of the start of the image's disk, which may be a real one.
func (s storage) imageSum(ctx context.Context) (uint32, error) {
	var start []byte
	err := s.with(ctx, vmm.ImageFile, func(ctx context.Context, f vmm.File) error {
		start = make([]byte, min(f.Size(), vmm.PageSize))
		return f.Read(ctx, 0, start)
	})
	if err != nil {
		return 0, err
	}
	return s.noteRead(vmm.ImageFile, start)
}

// modulesSum returns the checksum of the whole modules disk, or 0 if the VM has none.
func (s storage) modulesSum(ctx context.Context) (sum uint32, err error) {
	var served *vmm.Served
	if s.isServed() {
		served = &s.names
	}
	if !served.HasModules(s.dir) {
		return 0, nil
	}
	err = s.with(ctx, vmm.ModulesFile, func(ctx context.Context, f vmm.File) error {
		content := make([]byte, f.Size())
		err := f.Read(ctx, 0, content)
		sum = crc32.ChecksumIEEE(content)
		return err
	})
	return sum, err
}

func (s storage) noteRead(file string, content []byte) (sum uint32, err error) {
	if sum = crc32.ChecksumIEEE(content); s.isServed() {
		err = s.host.offers.noteRead(s.nameOf(file), sum)
	}
	return sum, err
}

// writeDisk replaces the root disk's document, and flushes it.
func (s storage) writeDisk(ctx context.Context, document []byte) error {
	if len(document) > diskFileSize {
		return syscall.ENOSPC
	}
	s.host.offers.forget(s.names.Disk)
	err := s.with(ctx, vmm.DiskFile, func(ctx context.Context, f vmm.File) error {
		disk, ok := f.(vmm.Disk)
		if !ok {
			return harm{errors.New("the root disk is read-only")}
		}
		for at := 0; at < len(document); at += maxWrite {
			if err := disk.Write(ctx, int64(at), document[at:min(at+maxWrite, len(document))]); err != nil {
				return err
			}
		}
		return disk.Flush(ctx)
	})
	if err == nil {
		_, err = s.noteRead(vmm.DiskFile, document[lengthSize:])
	}
	return err
}

func encode(value any) []byte {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err) // every type here can be encoded
	}
	return text
}

// documentOf is the reverse of storage.load.
func documentOf(value any) (document []byte, sum uint32) {
	text := encode(value)
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(text))), text...), crc32.ChecksumIEEE(text)
}

// localFile is a whole file in a VM's directory, as a vmm.Disk.
type localFile struct{ file *os.File }

func (f localFile) Size() int64 {
	size, _ := f.file.Seek(0, io.SeekEnd) // or else it is too short
	return size
}

func (f localFile) Read(_ context.Context, offset int64, dst []byte) error {
	_, err := f.file.ReadAt(dst, offset)
	return err
}

func (f localFile) Write(_ context.Context, offset int64, data []byte) error {
	_, err := f.file.WriteAt(data, offset)
	return err
}

func (localFile) Discard(context.Context, int64, int64) error { return errors.ErrUnsupported }
func (localFile) Flush(context.Context) error                 { return nil }

// writeSparse replaces a file by one that has the parts at their offsets, and holes for the rest.
func writeSparse(path string, size int64, parts map[int64][]byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	for offset, data := range parts {
		_, writeErr := f.WriteAt(data, offset)
		err = errors.Join(err, writeErr)
	}
	return errors.Join(err, f.Truncate(size), f.Close())
}

// copySparse copies a file, and keeps its holes.
func copySparse(from, to string) error {
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	defer f.Close()
	parts := map[int64][]byte{}
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, syscall.ENXIO) {
			return writeSparse(to, localFile{f}.Size(), parts)
		} else if err != nil {
			return err
		}
		if end, err = f.Seek(start, unix.SEEK_HOLE); err != nil {
			return err
		}
		parts[start] = make([]byte, end-start)
		if _, err := f.ReadAt(parts[start], start); err != nil {
			return err
		}
	}
}
