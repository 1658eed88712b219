package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/firecracker"
	"wsfs/sandbox/vmm"
)

const (
	// With less than lowSpace free on the state directory's disk, the caches give way
	// to the root disks of running VMs, which grow as their guests write.
	lowSpace = 256 << 20
	// With less than noSpace free, the disk counts as the cause of a failure.
	noSpace = 4 << 20
)

// freeSpace returns the bytes that this process may still write to the state directory.
func (m *Manager) freeSpace() int64 {
	var disk unix.Statfs_t
	if unix.Statfs(m.local.dir, &disk) != nil || disk.Blocks == 0 {
		return lowSpace // it is not known
	}
	return int64(disk.Bavail) * disk.Bsize
}

// freeCaches deletes what this host can fetch again.
func (m *Manager) freeCaches() {
	m.store.Packs().ShedCache()
	trimDisks(m.diskCache(), m.local.boot, 0)
}

// keepRoom returns the chore that frees the caches in time, and warns of a full disk
// where that can cost a guest its writes.
func (m *Manager) keepRoom() func(context.Context) {
	warned := false
	return func(context.Context) {
		if m.Running() > 0 && m.freeSpace() < lowSpace {
			m.freeCaches()
		}
		full := m.diskProblem()
		// QEMU makes a guest wait for room, and Firecracker cannot.
		if full != "" && !warned && m.host.driver.Platform().Driver == firecracker.Name {
			for _, v := range m.running() {
				v.claim.notify("%s, so writes to its root disk may have failed", full)
			}
		}
		warned = full != ""
	}
}

// needRoom refuses a step that cannot work while the disk is full. A guest that waits
// for room answers no call, and a failed pause or adoption would take it for dead.
func (m *Manager) needRoom() error {
	if m.diskProblem() != "" {
		m.freeCaches()
	}
	if full := m.diskProblem(); full != "" {
		return errcode.Errorf(errcode.Limit, "%s; free some of it first", full)
	}
	return nil
}

// awaitRoom waits until the disk has room, or the VM is killed. It reports false if the
// daemon stops first.
func (v *vm) awaitRoom() bool {
	for err := v.m.needRoom(); err != nil && v.alive(); err = v.m.needRoom() {
		v.log.Warn("a guest waits for room", "error", err)
		select {
		case <-v.m.working.Done():
			return false
		case <-v.life.Done():
		case <-time.After(v.m.opts.Lease / 4):
		}
	}
	return true
}

// diskProblem says that the state directory's disk is full, or returns nothing.
func (m *Manager) diskProblem() string {
	if m.freeSpace() >= noSpace {
		return ""
	}
	return fmt.Sprintf("the disk of the state directory %s on host %q is full", m.store.Config().StateDir, m.opts.HostName)
}

// withRoom runs write, which puts what into the state directory. If the disk is full,
// it frees the caches and runs it once more.
func (m *Manager) withRoom(what string, write func() error) error {
	full := func(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }
	err := write()
	if full(err) {
		m.freeCaches()
		err = write()
	}
	if full(err) {
		return errcode.Errorf(errcode.Limit, "the disk of the state directory %s on host %q has no room for %s; "+
			"free some, pause other sandboxes, or use another host", m.store.Config().StateDir, m.opts.HostName, what)
	}
	return err
}

// reserveMemory gives the memory file all its blocks before the VM starts. QEMU keeps
// the guest's RAM in that file, and dies if a page that the guest touches finds no room.
func (v *vm) reserveMemory(shape vmm.Shape) error {
	if v.m.host.driver.Platform().Driver == firecracker.Name {
		return nil // it writes to the file only at a save, which can fail safely
	}
	file, err := os.OpenFile(filepath.Join(v.dir, vmm.MemoryFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	return v.m.withRoom(fmt.Sprintf("its %d MiB of memory", shape.MemoryMiB), func() error {
		err := error(unix.EINTR)
		for errors.Is(err, unix.EINTR) {
			err = unix.Fallocate(int(file.Fd()), 0, 0, int64(shape.MemoryMiB)<<20)
		}
		if errors.Is(err, unix.EOPNOTSUPP) {
			return nil // a copy-on-write filesystem such as ZFS cannot promise room
		}
		return os.NewSyscallError("fallocate", err)
	})
}
