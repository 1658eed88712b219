package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/volume"
)

// localState is a daemon's part of the state directory: one directory for each
// VM, named by its sandbox's ID.
type localState struct {
	dir  string
	id   string   // random, and the same for every daemon that uses dir
	lock *os.File // holds id
	boot string   // differs each time the host starts
}

func openLocalState(store *volume.Store) (*localState, error) {
	cfg := store.Config()
	l := &localState{dir: filepath.Join(cfg.StateDir, "vms", store.ID(), cfg.Namespace)}
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	l.boot = strings.TrimSpace(string(boot))
	if err := os.MkdirAll(l.dir, 0o700); err != nil {
		return nil, err
	}
	if l.lock, err = os.OpenFile(filepath.Join(l.dir, "daemon"), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return nil, err
	}
	if err := l.identify(); err != nil {
		l.close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = fmt.Errorf("another snapd serves this store from %s; use that one, or give this one another --state-dir", cfg.StateDir)
		}
		return nil, err
	}
	return l, nil
}

func (l *localState) identify() error {
	if err := unix.Flock(int(l.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return os.NewSyscallError("flock", err)
	}
	id, err := io.ReadAll(l.lock)
	if l.id = string(id); err == nil && l.id == "" {
		l.id = newID()
		_, err = l.lock.WriteString(l.id)
		err = errors.Join(err, l.lock.Sync())
	}
	return err
}

func (l *localState) close() { _ = l.lock.Close() }

func (l *localState) vmDir(id string) string { return filepath.Join(l.dir, id) }

func (l *localState) markRun(r record, run string) error {
	return runMark{boot: l.boot, name: r.Name, run: run}.write(l.vmDir(r.ID))
}

func (l *localState) unmark(id string) error {
	return os.RemoveAll(filepath.Join(l.vmDir(id), runFile))
}

// hasNewestDisks reports whether a sandbox has run on this host since its disks were
// last stored, and nowhere else since then. A mark that cannot be read counts as yes,
// since a wrong no would delete them.
func (l *localState) hasNewestDisks(r record) bool {
	mark, err := readMark(l.vmDir(r.ID))
	return r.Run != "" && !errors.Is(err, os.ErrNotExist) && (err != nil || mark.run == r.Run)
}

// dropFiles removes the mark first, so that a crash leaves none beside missing disks.
func (m *Manager) dropFiles(id string) {
	if err := errors.Join(m.local.unmark(id), os.RemoveAll(m.local.vmDir(id))); err != nil {
		m.log.Warn("cannot remove a VM's files", "error", err)
	}
}

// keepOnlyDisks clears the directory of a VM that has ended, apart from the disks. It
// first rescues the half-written files.
func (m *Manager) keepOnlyDisks(ctx context.Context, c *claim) {
	dir := m.local.vmDir(c.record().ID)
	m.rescueSpools(ctx, c, dir)
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Name() != runFile && !slices.Contains(diskFiles, entry.Name()) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	if err != nil {
		m.log.Warn("cannot remove a VM's files", "error", err)
	}
}
