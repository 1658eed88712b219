package agent

import (
	"errors"
	"log"
	"math"
	"os"
	"strconv"
	"syscall"
)

// agentMemory is reserved for the agent, the relays and the kernel.
const agentMemory = 32 << 20

const (
	// A job's soft limit is the lower one, because some programs try to close every descriptor
	// below it. The hard limit is the kernel's default for fs.nr_open.
	openFiles, maxOpenFiles = 1 << 16, 1 << 20

	maxWatches, maxWatchers = 1 << 20, 1 << 13
)

// raiseFileLimits lifts the limits on open files and watches, for the agent and all that it starts.
// The kernel derives most of them from the size of memory, and so makes them tiny. What they would
// bound counts towards the jobs' memory anyway.
func raiseFileLimits() {
	err := errors.Join(
		os.NewSyscallError("setrlimit", syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: openFiles, Max: maxOpenFiles})),
		writeSetting("/proc/sys/fs/file-max", strconv.Itoa(math.MaxInt)),
		writeSetting("/proc/sys/fs/epoll/max_user_watches", strconv.Itoa(maxWatches)),
		writeSetting("/proc/sys/fs/inotify/max_user_watches", strconv.Itoa(maxWatches)),
		writeSetting("/proc/sys/fs/inotify/max_user_instances", strconv.Itoa(maxWatchers)),
	)
	if err != nil {
		log.Print("some limits on files and watches stay low: ", err)
	}
}

// limits shares out processes, memory and CPU time, so that the jobs cannot starve the agent and
// one job cannot starve the others. It only prevents accidents: root in the guest can lift every
// limit.
type limits struct {
	set    bool
	perJob string // the value of each job's pids.max; empty if the kernel has no such limit
}

// makeCgroup makes the cgroup of a job.
func (l *limits) makeCgroup(path string) error {
	if !l.set {
		l.set = true
		l.limitAll()
	}
	if err := os.Mkdir(path, 0o755); err != nil {
		return err
	}
	if l.perJob != "" {
		_ = writeSetting(path+"/pids.max", l.perJob) // fails if root has disabled the controller
	}
	return nil
}

// limitAll sets the limits that this kernel supports, and logs the others to the console.
func (l *limits) limitAll() {
	const control = "/cgroup.subtree_control"
	tasks := min(kernelNumber("/proc/sys/kernel/threads-max", ""), kernelNumber("/proc/sys/kernel/pid_max", ""))
	memory := kernelNumber("/proc/meminfo", "MemAvailable:") << 10
	pids := errors.Join(
		writeSetting(jobsCgroup+control, "+pids"),
		writeSetting(jobsCgroup+"/pids.max", strconv.FormatInt(tasks*3/4, 10)),
	)
	if pids == nil {
		// This many small processes still fit in memory. More would make all jobs thrash.
		l.perJob = strconv.FormatInt(tasks/4, 10)
	}
	err := errors.Join(pids,
		writeSetting(jobsCgroup+control, "+cpu"),
		writeSetting(jobsCgroup+control, "+memory"), // so that each job counts its own out-of-memory kills
		writeSetting(jobsCgroup+"/memory.max", strconv.FormatInt(max(memory-agentMemory, memory/2), 10)),
	)
	if err != nil {
		log.Print("the jobs run without some of their limits: ", err)
	}
}
