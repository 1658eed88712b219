// Package statedir is a daemon's part of the state directory. That has one directory for
// each VM, named by its sandbox's ID, with the VM's disks and memory.
package statedir

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/vmm"
)

// DiskFiles are the files of a VM that outlast its memory.
var DiskFiles = []string{vmm.ImageFile, vmm.DiskFile}

// JobsFile has the list of a VM's jobs, in its directory and in its VM workspace. It may be missing.
const JobsFile = "jobs"

// Dir is the directory of one store and namespace. One daemon has it at a time.
type Dir struct {
	Path     string
	ID       string // random, and the same for every daemon that uses the directory
	Boot     string // differs each time that the host starts
	HostName string

	store *volume.Store
	lock  *os.File // contains ID
}

// Open creates the directory if it is new, and locks it.
func Open(store *volume.Store, hostName string) (*Dir, error) {
	cfg := store.Config()
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	d := &Dir{
		Path: filepath.Join(cfg.StateDir, "vms", store.ID(), cfg.Namespace),
		Boot: strings.TrimSpace(string(boot)), HostName: hostName, store: store,
	}
	if err := os.MkdirAll(d.Path, 0o700); err != nil {
		return nil, err
	}
	if d.lock, err = os.OpenFile(filepath.Join(d.Path, "daemon"), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return nil, err
	}
	if err := d.lockAndReadID(); err != nil {
		d.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = fmt.Errorf("another snapd serves this store from %s; use that one, or give this one another --state-dir", cfg.StateDir)
		}
		return nil, err
	}
	return d, nil
}

func (d *Dir) lockAndReadID() error {
	if err := unix.Flock(int(d.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return os.NewSyscallError("flock", err)
	}
	id, err := io.ReadAll(d.lock)
	if err != nil || len(id) > 0 {
		d.ID = string(id)
		return err
	}
	d.ID = record.NewID()
	_, err = d.lock.WriteString(d.ID)
	return errors.Join(err, d.lock.Sync())
}

// Close unlocks the directory.
func (d *Dir) Close() { _ = d.lock.Close() }

// VM returns the path of a VM's directory.
func (d *Dir) VM(id string) string { return filepath.Join(d.Path, id) }

// Has reports whether a VM has a directory, or may have one.
func (d *Dir) Has(id string) bool {
	_, err := os.Stat(d.VM(id))
	return !errors.Is(err, os.ErrNotExist)
}

// Reset gives a VM an empty directory.
func (d *Dir) Reset(id string) error {
	if err := d.remove(id); err != nil {
		return err
	}
	return os.Mkdir(d.VM(id), 0o700)
}

// Remove deletes a VM's directory. It only logs a failure, since the next daemon tries again.
func (d *Dir) Remove(id string) {
	if err := d.remove(id); err != nil {
		d.store.Log().Warn("cannot remove a VM's files", "error", err)
	}
}

// remove deletes the run mark first, so that a crash leaves none beside missing disks.
func (d *Dir) remove(id string) error { return errors.Join(d.RemoveMark(id), os.RemoveAll(d.VM(id))) }

// RemoveAllButDisks clears the directory of a VM that has ended, apart from the disks,
// their mark and the list of jobs.
func (d *Dir) RemoveAllButDisks(id string) {
	entries, err := os.ReadDir(d.VM(id))
	for _, entry := range entries {
		if !slices.Contains(append([]string{markFile, servedFile, JobsFile}, DiskFiles...), entry.Name()) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(d.VM(id), entry.Name())))
		}
	}
	if err != nil {
		d.store.Log().Warn("cannot remove a VM's files", "error", err)
	}
}
