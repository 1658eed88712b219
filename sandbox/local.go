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

	"wsfs/client"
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

func (l *localState) readRun(id string) (name, run string) {
	text, _ := os.ReadFile(filepath.Join(l.vmDir(id), runFile))
	if rest, ok := strings.CutPrefix(string(text), l.boot+" "); ok {
		name, run, _ = strings.Cut(rest, " ")
	}
	return name, run
}

// hasNewestDisks reports whether a sandbox was lost on this host, and has run
// nowhere since.
func (l *localState) hasNewestDisks(r record) bool {
	_, run := l.readRun(r.ID)
	return run != "" && run == r.Run
}

// sweep removes what a dead daemon left behind, apart from the disks that a
// lost sandbox can start on.
func (m *Manager) sweep(ctx context.Context) error {
	entries, err := os.ReadDir(m.local.dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		if name, _ := m.local.readRun(entry.Name()); name != "" {
			r, err := m.current(ctx, name)
			if err != nil {
				m.log.Warn("cannot tell whether a VM's files are needed", "sandbox", name, "error", err)
				continue
			}
			if r.ID == entry.Name() && r.State == client.Lost && m.local.hasNewestDisks(r) {
				m.salvage(ctx, r)
				continue
			}
		}
		m.dropFiles(entry.Name())
	}
	return nil
}

// salvage keeps what it can of a sandbox whose daemon died on this host.
func (m *Manager) salvage(ctx context.Context, r record) {
	log := m.log.With("sandbox", r.Name)
	if r.hasWorkspace() {
		if err := m.store.Replay(ctx, r.mounted()); err != nil {
			log.Warn("a lost sandbox's last writes are still only in its journal", "error", err)
		}
	}
	switch pausing, err := m.finishPause(ctx, r); {
	case !pausing:
		log.Warn("a sandbox is lost; `snapd start` boots it again", "reason", r.Reason)
		_ = m.keepUnpublished(r) // which logs them
		m.keepOnlyDisks(r.ID)
	case err != nil:
		log.Warn("cannot finish a pause that was cut short; the next daemon tries again", "error", err)
	default:
		log.Info("finished a pause that was cut short")
	}
}

func (m *Manager) dropFiles(id string) {
	if err := os.RemoveAll(m.local.vmDir(id)); err != nil {
		m.log.Warn("cannot remove a VM's files", "error", err)
	}
}

func (m *Manager) keepOnlyDisks(id string) {
	dir := m.local.vmDir(id)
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
