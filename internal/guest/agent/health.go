package agent

import (
	"errors"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// cpuSample is how long CPU use is sampled. The kernel counts in hundredths of a second.
const cpuSample = 250 * time.Millisecond

func measure(disk *os.File) (u proto.Usage, err error) {
	busyBefore, before := cpuTicks()
	time.Sleep(cpuSample)
	if busy, all := cpuTicks(); all > before && busy > busyBefore {
		u.CPUPercent = float64(100*int64(runtime.NumCPU())*(busy-busyBefore)) / float64(all-before)
	}
	u.Memory = max(0, kernelNumber("/proc/meminfo", "MemTotal:")-kernelNumber("/proc/meminfo", "MemAvailable:")) << 10
	u.Cache = kernelNumber("/proc/meminfo", "Cached:") << 10
	u.Tasks = max(0, kernelNumber(jobsCgroup+"/pids.current", "")-fileWorkerThreads())
	var space unix.Statfs_t
	err = unix.Fstatfs(int(disk.Fd()), &space)
	u.Disk = int64(space.Blocks-space.Bfree) * space.Bsize
	return u, os.NewSyscallError("measure the disk", err)
}

func cpuTicks() (busy, all int64) {
	const idle, iowait, steal = 3, 4, 7 // the columns after steal are already counted in earlier ones
	for column, ticks := range kernelNumbers("/proc/stat", "cpu ") {
		if column <= steal {
			all += ticks
		}
		if column < steal && column != idle && column != iowait {
			busy += ticks
		}
	}
	return busy, all
}

// checkDisk reports what, if anything, prevents writes to the root filesystem.
func checkDisk() (proto.Health, error) {
	// Writes fail a little before the last block is taken.
	const leastSpace = 1 << 20
	var space unix.Statfs_t // the overlay reports the figures of the writable disk
	if err := unix.Statfs("/", &space); err != nil {
		return proto.Health{}, os.NewSyscallError("measure the root disk", err)
	}
	return proto.Health{
		ReadOnly: space.Flags&unix.ST_RDONLY != 0,
		NoSpace:  int64(space.Bavail)*space.Bsize < leastSpace,
		NoInodes: space.Ffree == 0,
	}, nil
}

// health is checkDisk, but also detects that ext4 has become read-only beneath the overlay, as it
// does after an I/O error.
func (a *agent) health() (proto.Health, error) {
	health, err := checkDisk()
	var disk unix.Statfs_t
	if unix.Fstatfs(int(a.disk.Fd()), &disk) == nil && disk.Flags&unix.ST_RDONLY != 0 {
		health.ReadOnly = true
	}
	return health, err
}

// checkMounts checks every mount that the host has not parked.
func (a *agent) checkMounts() (err error) {
	a.checking.Lock()
	defer a.checking.Unlock()
	for _, m := range a.mounts.all() {
		if failed := m.check(); failed != nil {
			m.moving.Lock()
			parked := m.parkedFrom != ""
			m.moving.Unlock()
			if !parked {
				err = errors.Join(err, m.check()) // check again, since it may just have been unparked
			}
		}
	}
	return err
}
