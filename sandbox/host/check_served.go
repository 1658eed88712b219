package host

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"wsfs/sandbox/vmm"
)

// servedTest runs a test VM on served files, which are those in its directory.
type servedTest struct {
	server vmm.FileServer
	dir    string
	undo   []func()
}

var testNames = vmm.Served{Image: vmm.ImageFile, Disk: vmm.DiskFile, Memory: "served-memory"}

func (h *Host) newServedTest(dir string) (*servedTest, error) {
	server, err := h.ServeFiles(dir, slog.New(slog.DiscardHandler))
	if err != nil {
		return nil, err
	}
	return &servedTest{server: server, dir: dir}, nil
}

func (t *servedTest) close() {
	for _, undo := range t.undo {
		undo()
	}
	t.server.Close()
}

// offer takes the file out of the directory, where a served VM has none.
func (t *servedTest) offer(name string) error {
	path := filepath.Join(t.dir, name)
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	size, err := file.Seek(0, io.SeekEnd)
	t.undo = append(t.undo, t.server.Offer(name, localDisk{file, size}), func() { _ = file.Close() })
	return errors.Join(err, os.Remove(path))
}

func (t *servedTest) boot(ctx context.Context) (vmm.Machine, error) {
	if err := errors.Join(t.offer(testNames.Image), t.offer(testNames.Disk)); err != nil {
		return nil, err
	}
	return t.server.Boot(ctx, t.dir, testShape, testNames)
}

// save also writes the memory file, from the pages that the VM has written.
func (t *servedTest) save(ctx context.Context, machine vmm.Machine) error {
	if err := machine.Save(ctx); err != nil {
		return err
	}
	memory, err := t.server.OpenRAM(machine, testShape)
	if err != nil {
		return err
	}
	defer memory.Close()
	written, err := memory.Written()
	if err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(t.dir, testNames.Memory))
	if err != nil {
		return err
	}
	defer file.Close()
	for _, run := range written {
		at := run.First * vmm.PageSize
		if _, err := io.Copy(io.NewOffsetWriter(file, at), io.NewSectionReader(memory, at, run.Count*vmm.PageSize)); err != nil {
			return err
		}
	}
	return file.Truncate(memoryBytes(testShape))
}

func (t *servedTest) restore(ctx context.Context, saved vmm.Platform) (vmm.Machine, error) {
	if err := t.offer(testNames.Memory); err != nil {
		return nil, err
	}
	return t.server.Restore(ctx, t.dir, testShape, saved, testNames)
}

// localDisk is a file of this host as a vmm.Disk.
type localDisk struct {
	file *os.File
	size int64
}

func (d localDisk) Size() int64 { return d.size }

func (d localDisk) Read(_ context.Context, offset int64, dst []byte) error {
	_, err := d.file.ReadAt(dst, offset)
	return err
}

func (d localDisk) Write(_ context.Context, offset int64, data []byte) error {
	_, err := d.file.WriteAt(data, offset)
	return err
}

func (d localDisk) Discard(_ context.Context, offset, length int64) error {
	return unix.Fallocate(int(d.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
}

// Flush does nothing, since a test VM is thrown away.
func (d localDisk) Flush(context.Context) error { return nil }
