package statedir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/vmm"
)

const (
	// With less than lowSpace free, the caches give way to the root disks of running VMs,
	// which grow as their guests write.
	lowSpace = 256 << 20
	// With less than noSpace free, the disk counts as the cause of a failure.
	noSpace = 4 << 20
)

// freeSpace returns the bytes that this process may still write to the directory.
func (d *Dir) freeSpace() int64 {
	var disk unix.Statfs_t
	if unix.Statfs(d.Path, &disk) != nil || disk.Blocks == 0 {
		return lowSpace // it is not known
	}
	return int64(disk.Bavail) * disk.Bsize
}

// freeCaches deletes what this host can fetch again.
func (d *Dir) freeCaches() {
	d.store.Packs().ShedCache()
	trimDisks(d.diskCache(), d.Boot, 0)
}

// MakeRoom frees the caches if writing so many bytes would leave the disk nearly full.
func (d *Dir) MakeRoom(bytes int64) {
	if d.freeSpace() < lowSpace+bytes {
		d.freeCaches()
	}
}

// Problem says that the disk is full, or returns "".
func (d *Dir) Problem() string {
	if d.freeSpace() >= noSpace {
		return ""
	}
	return d.describeDisk() + " is full"
}

func (d *Dir) describeDisk() string {
	return fmt.Sprintf("the disk of the state directory %s on host %q", d.store.Config().StateDir, d.HostName)
}

// RequireRoom refuses a step that cannot work while the disk is full. A guest that waits
// for room answers no call, so a pause or an adoption would take it for dead.
func (d *Dir) RequireRoom() error {
	if d.Problem() != "" {
		d.freeCaches()
	}
	if full := d.Problem(); full != "" {
		return errcode.Errorf(errcode.Limit, "%s; free some of it first", full)
	}
	return nil
}

// WithRoom runs write, which puts what into the directory. If the disk is full, it frees
// the caches and runs write once more.
func (d *Dir) WithRoom(what string, write func() error) error {
	full := func(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }
	err := write()
	if full(err) {
		d.freeCaches()
		err = write()
	}
	if full(err) {
		return errcode.Errorf(errcode.Limit, "%s has no room for %s; free some, pause other sandboxes, or use another host", d.describeDisk(), what)
	}
	return err
}

// ReserveMemory gives a VM's memory file all its blocks.
func (d *Dir) ReserveMemory(id string, memoryMiB int) error {
	file, err := os.OpenFile(filepath.Join(d.VM(id), vmm.MemoryFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	return d.WithRoom(fmt.Sprintf("its %d MiB of memory", memoryMiB), func() error {
		err := error(unix.EINTR)
		for errors.Is(err, unix.EINTR) {
			err = unix.Fallocate(int(file.Fd()), 0, 0, int64(memoryMiB)<<20)
		}
		if errors.Is(err, unix.EOPNOTSUPP) {
			return nil // a copy-on-write filesystem such as ZFS cannot promise room
		}
		return os.NewSyscallError("fallocate", err)
	})
}
