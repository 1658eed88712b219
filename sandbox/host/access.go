package host

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/holder"
)

// probeMemoryAccess finds out whether a daemon can read the memory of a monitor that an earlier one
// has started, and whether monitors need a user namespace for that. program is any that takes --version.
func probeMemoryAccess(program string) (userNamespace bool, err error) {
	scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope") // there is none without Yama
	if userNamespace, err = needsUserNamespace(strings.TrimSpace(string(scope)), os.Geteuid() == 0, mayTraceAll()); err != nil {
		return false, err
	}
	if err := readOwnMemory(); err != nil {
		return false, fmt.Errorf("a save could not read a VM's memory (%w): allow this process that call", err)
	}
	if userNamespace {
		cmd := exec.Command(program, "--version")
		cmd.Env, cmd.SysProcAttr = []string{}, &syscall.SysProcAttr{}
		holder.InUserNamespace(cmd.SysProcAttr)
		if err := cmd.Run(); err != nil {
			return false, fmt.Errorf("cannot start a monitor in a user namespace (%w): allow this user such namespaces, or run with the capability SYS_PTRACE", err)
		}
	}
	return userNamespace, nil
}

// needsUserNamespace applies Yama's rules. The owner of a user namespace has every capability
// there. Users other than root get one at any scope, so that the scope can be raised under running VMs.
func needsUserNamespace(scope string, root, mayTraceAll bool) (bool, error) {
	if scope == "3" {
		return false, errors.New("a save could not read a VM's memory: set kernel.yama.ptrace_scope below 3, and reboot")
	}
	return !mayTraceAll && (!root || scope != "" && scope != "0"), nil
}

func mayTraceAll() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_PTRACE) != 0
}

// probed is a variable whose address does not change.
var probed byte

// readOwnMemory makes the calls of a save, which a kernel may lack and a container may forbid.
func readOwnMemory() error {
	pagemap, err := os.Open("/proc/self/pagemap")
	if err != nil {
		return err
	}
	defer pagemap.Close()
	return readProcess(os.Getpid(), make([]byte, 1), uintptr(unsafe.Pointer(&probed)))
}
