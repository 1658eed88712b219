package agent

import (
	"os"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/inotify"
	"wsfs/internal/base/thread"
	"wsfs/internal/guest/proto"
)

// watches returns what processes watch on a mount.
func (t *mountTable) watches(p proto.Place, processes []string) inotify.Watches {
	m := t.on(p.Stream)
	if m == nil {
		return inotify.Watches{}
	}
	return inotify.FindWatches(processes, m.dev)
}

// raiseEvents is the helper of a mount's server. It does nothing if a job has unmounted the mount.
func (t *mountTable) raiseEvents(p proto.Place) error {
	m := t.on(p.Stream)
	if m == nil {
		return nil
	}
	m.raising.Lock()
	defer m.raising.Unlock()
	root, err := unix.Open(m.path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(root)
	var stat unix.Stat_t
	if unix.Fstat(root, &stat) != nil || stat.Dev != m.dev {
		return nil
	}
	return thread.Spare(func() error {
		// If this had no effect, the server would give out no step.
		if err := unix.Setfsgid(inotify.HelperGroup); err != nil {
			return os.NewSyscallError("setfsgid", err)
		}
		return inotify.Raise(root)
	})
}
