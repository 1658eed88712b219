package control

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/volume"
)

// LogPath returns the log of a background mount. That of a workspace has the name NAMESPACE.SPEC.
// Its writers keep a shared lock on it.
func LogPath(stateDir, name string) string { return filepath.Join(stateDir, "logs", name+".log") }

// ClearRemoved deletes what the holders of the removed workspaces among heads have left in the state
// directory: logs, and after a crash a socket and a presence. It leaves whatever is in use, makes no
// request, and ignores failures, since a later call tries again.
func ClearRemoved(ctx context.Context, s *volume.Store, heads ...*volume.Head) {
	cfg, removed := s.Config(), map[string]bool{}
	for _, h := range heads {
		removed[h.Name] = h.State == volume.Deleted
	}
	logs := filepath.Dir(LogPath(cfg.StateDir, ""))
	for file := range filesIn(logs) {
		spec, ours := strings.CutPrefix(strings.TrimSuffix(strings.TrimSuffix(file, ".old"), ".log"), cfg.Namespace+".")
		if name, _, _ := strings.Cut(spec, "@"); ours && removed[name] {
			removeLog(LogPath(cfg.StateDir, cfg.Namespace+"."+spec))
		}
	}
	presences := filesIn(filepath.Dir(presencePath(cfg.StateDir, "any")))
	for name, isRemoved := range removed {
		prefix := socketPrefix(s, name)
		if path := presencePath(cfg.StateDir, prefix); isRemoved && presences[filepath.Base(path)] {
			_ = dialEach(ctx, cfg.StateDir, prefix, func(c *Client) bool { c.Close(); return true }) // it removes dead sockets
			if p, _, err := readPresence(path); p == nil && err == nil {
				_ = os.Remove(path)
			}
		}
	}
}

func filesIn(dir string) map[string]bool {
	names := map[string]bool{}
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		names[e.Name()] = true
	}
	return names
}

// removeLog leaves a log that is being written, as by a mount of the same name in another store.
func removeLog(path string) {
	if f, err := os.Open(path); err == nil {
		defer f.Close()
		if unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
			return
		}
	}
	_, _ = os.Remove(path+".old"), os.Remove(path)
}
