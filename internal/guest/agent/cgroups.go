package agent

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// jobsCgroup is the parent of every job's cgroup. The agent and the relays are outside it.
const jobsCgroup = "/sys/fs/cgroup"

// mountCgroups makes the jobs' cgroup the root of all that programs can see. So the cgroups that a
// container engine makes are frozen, limited and killed along with the jobs.
func mountCgroups() error {
	mount := mountSpec{"cgroup2", "cgroup", jobsCgroup, unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC, ""}
	if err := mountAll(mount); err != nil {
		return err
	}
	// Until the unmount, jobsCgroup is the kernel's root.
	const jobs = jobsCgroup + "/jobs"
	if err := os.Mkdir(jobs, 0o755); err != nil {
		return err
	}
	// A new namespace has its maker's cgroup as its root. Any thread may come to start a job.
	if err := writeSetting(jobs+"/cgroup.procs", "0"); err != nil {
		return err
	}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_UNSHARE, unix.CLONE_NEWCGROUP, 0, 0); errno != 0 {
		return os.NewSyscallError("make a cgroup namespace", errno)
	}
	if err := writeSetting(jobsCgroup+"/cgroup.procs", "0"); err != nil {
		return err
	}
	for _, controller := range []string{"+pids", "+cpu", "+memory"} {
		_ = writeSetting(jobsCgroup+"/cgroup.subtree_control", controller) // limits reports what this kernel lacks
	}
	return errors.Join(os.NewSyscallError("unmount the cgroups", unix.Unmount(jobsCgroup, 0)), mountAll(mount))
}
