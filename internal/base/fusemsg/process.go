package fusemsg

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
)

// Process returns the process of the thread that a request from this machine's kernel names,
// or 0 if that cannot be told.
func Process(thread uint32) uint32 {
	if syscall.Tgkill(int(thread), int(thread), 0) == nil {
		return thread // it is its process's first, which is the usual case and the quickest to tell
	}
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	_, rest, _ := strings.Cut(string(status), "\nTgid:\t")
	number, _, _ := strings.Cut(rest, "\n")
	process, _ := strconv.ParseUint(number, 10, 32)
	return uint32(process)
}
