package agent

import (
	"fmt"
	"os"
	"strconv"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// parkingDir is on a separate filesystem, which nothing is mounted over.
const parkingDir = "/dev/.parked/"

// park moves a mount out of the way. Unlike unmounting, this works while files are open, and keeps
// working directories valid. It does nothing if a job has unmounted the mount.
func (t *mountTable) park(p proto.Place) error {
	m := t.on(p.Stream)
	if m == nil {
		return nil
	}
	m.moving.Lock()
	defer m.moving.Unlock()
	if m.parkedFrom != "" {
		return nil
	}
	// Look the mount up by device, because a job may have renamed a directory above it.
	found, err := mountinfo.GetMounts(func(i *mountinfo.Info) (skip, stop bool) {
		ours := unix.Mkdev(uint32(i.Major), uint32(i.Minor)) == m.dev && i.Root == "/"
		return !ours, ours
	})
	if err != nil || len(found) == 0 {
		return err
	}
	if err := moveMount(found[0].Mountpoint, parkingDir+strconv.Itoa(p.Stream)); err != nil {
		return err
	}
	m.parkedFrom = found[0].Mountpoint
	return nil
}

func (t *mountTable) unpark(p proto.Place) error {
	m := t.on(p.Stream)
	if m == nil {
		return nil
	}
	m.moving.Lock()
	defer m.moving.Unlock()
	if m.parkedFrom == "" {
		return nil
	}
	if err := moveMount(parkingDir+strconv.Itoa(p.Stream), m.parkedFrom); err != nil {
		return err
	}
	m.parkedFrom = ""
	return nil
}

func moveMount(from, to string) error {
	if err := os.MkdirAll(to, 0o755); err != nil {
		return fmt.Errorf("a mount needs a directory there: %w", err)
	}
	if err := unix.Mount(from, to, "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move the mount at %s to %s: %w", from, to, err)
	}
	return nil
}

// parkedPaths returns the paths that parked mounts will return to.
func (t *mountTable) parkedPaths() (paths []string) {
	for _, m := range t.all() {
		m.moving.Lock()
		paths = append(paths, m.parkedFrom)
		m.moving.Unlock()
	}
	return paths
}
