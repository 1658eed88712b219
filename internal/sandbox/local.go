package sandbox

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/volume"
)

// runFile, in a VM's directory, holds the host's boot, the sandbox's name and
// record.Run. The disks are not synced, so they count only within that boot.
const runFile = "run"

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
	}
	return err
}

func (l *localState) close() { _ = l.lock.Close() }

func (l *localState) vmDir(id string) string { return filepath.Join(l.dir, id) }

func (l *localState) markRun(r record, run string) error {
	return os.WriteFile(filepath.Join(l.vmDir(r.ID), runFile), []byte(l.boot+" "+r.Name+" "+run), 0o600)
}

// readRun returns no run for a directory from an earlier boot.
func (l *localState) readRun(id string) (name, run string) {
	text, _ := os.ReadFile(filepath.Join(l.vmDir(id), runFile))
	boot, rest, _ := strings.Cut(string(text), " ")
	if name, run, _ = strings.Cut(rest, " "); boot != l.boot {
		run = ""
	}
	return name, run
}

// hasNewestDisks reports whether a sandbox was lost on this host, and has run
// nowhere since.
func (l *localState) hasNewestDisks(r record) bool {
	_, run := l.readRun(r.ID)
	return run != "" && run == r.Run
}

func (m *Manager) dropFiles(id string) {
	if err := os.RemoveAll(m.local.vmDir(id)); err != nil {
		m.log.Warn("cannot remove a VM's files", "error", err)
	}
}

// keepOnlyDisks first moves half-written files to safety.
func (m *Manager) keepOnlyDisks(r record) {
	_ = m.keepUnpublished(r) // which logs them
	dir := m.local.vmDir(r.ID)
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
