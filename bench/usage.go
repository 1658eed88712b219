package main

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// procField returns the value of the first "name: value" line in a file in /proc.
func procField(path, name string) string {
	for line := range strings.Lines(string(must(os.ReadFile(path)))) {
		if label, value, _ := strings.Cut(line, ":"); strings.TrimSpace(label) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

func procBytes(path, name string) float64 {
	var kib float64
	must(fmt.Sscan(procField(path, name), &kib))
	return kib * 1024
}

// pids are the processes whose use is added up.
func (d *daemon) pids() []int {
	if d.server == 0 || d.server == d.pid {
		return []int{d.pid}
	}
	return []int{d.pid, d.server}
}

func (d *daemon) statusBytes(name string) (total float64) {
	for _, pid := range d.pids() {
		total += procBytes(fmt.Sprintf("/proc/%d/status", pid), name)
	}
	return total
}

// resident returns the resident memory, in bytes.
func (d *daemon) resident() float64 { return d.statusBytes("VmRSS") }

// peakResident is the kernel's own high-water mark, in bytes.
func (d *daemon) peakResident() float64 { return d.statusBytes("VmHWM") }

func (d *daemon) cpuTime() time.Duration { return cpuTime(d.pids()) }

// cpuTime reads the clocks that clock_getcpuclockid(3) returns. The ticks in /proc are too coarse
// for an idle process.
func cpuTime(pids []int) (total time.Duration) {
	const schedulerClock = 2
	for _, pid := range pids {
		var t unix.Timespec
		check(unix.ClockGettime(int32(^pid<<3|schedulerClock), &t))
		total += time.Duration(t.Nano())
	}
	return total
}

// diskUse returns the bytes allocated beneath dir, including files that the daemon has unlinked but
// still has open.
func (d *daemon) diskUse(dir string) (total int64) {
	seen := map[uint64]bool{}
	count := func(path string) {
		var st unix.Stat_t
		if unix.Stat(path, &st) == nil && !seen[st.Ino] {
			seen[st.Ino] = true
			total += st.Blocks * 512
		}
	}
	// Files come and go during the walk, so errors are expected.
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		count(path)
		return nil
	})
	for _, pid := range d.pids() {
		descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
		for _, fd := range descriptors {
			if target, _ := os.Readlink(fd); strings.HasPrefix(target, dir+"/") {
				count(fd)
			}
		}
	}
	return total
}

// peakDiskUse samples diskUse while f runs.
func (d *daemon) peakDiskUse(dir string, f func()) (peak int64) {
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for {
			peak = max(peak, d.diskUse(dir))
			select {
			case <-stop:
				return
			case <-time.After(20 * time.Millisecond):
			}
		}
	}()
	defer func() {
		close(stop)
		<-stopped
	}()
	f()
	return
}
