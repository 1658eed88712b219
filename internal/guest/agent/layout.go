package agent

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// maxBootLog is several times what a kernel logs until the agent starts.
const maxBootLog = 256 << 10

// shortenCPULists keeps each CPU's own list of free pages to the least that the kernel allows,
// about 1 MiB. The host cannot tell that those pages are free, and by default they reach 50 MiB.
func shortenCPULists() {
	_ = writeSetting("/proc/sys/vm/percpu_pagelist_high_fraction", "1000000") // kernels without it have short lists
}

// findLayout must run during the boot, while the kernel's log still has its first lines.
func findLayout() proto.Layout {
	bootLog := make([]byte, maxBootLog)
	n, logErr := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, bootLog)
	cmdline, cmdlineErr := os.ReadFile("/proc/cmdline")
	if logErr != nil || cmdlineErr != nil {
		return proto.Layout{}
	}
	note, _ := os.ReadFile("/sys/kernel/vmcoreinfo") // a kernel without crash dumps has none
	return layoutOf(string(note), string(bootLog[:n]), string(cmdline))
}

// layoutOf gives an address only if the content of free pages is certain not to matter. A kernel
// that clears pages as it frees them hands them out without clearing them again, and one that
// poisons them checks the poison. The first may be built in, so only the log tells.
func layoutOf(note, bootLog, cmdline string) (layout proto.Layout) {
	poisons := strings.Contains(strings.ReplaceAll(cmdline, "-", "_"), "page_poison")
	if !strings.Contains(bootLog, "heap free:off") || poisons {
		return proto.Layout{}
	}
	if _, err := fmt.Sscanf(note, "0x%x ", &layout.Address); err != nil {
		return proto.Layout{}
	}
	return layout
}
