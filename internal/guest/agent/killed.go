package agent

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"

	"wsfs/internal/guest/proto"
)

// markKilledFlush tells the host when a FLUSH comes from a process that SIGKILL is
// ending, as after a job's time-out. The kernel's request does not say, and a bucket
// mount would take half a file for a whole one. Only bucket mounts get FLUSH.
func markKilledFlush(request []byte) {
	const pidAt, unusedAt = 32, 48
	if len(request) >= unusedAt+4 && endsBySIGKILL(binary.NativeEndian.Uint32(request[pidAt:])) {
		binary.NativeEndian.PutUint32(request[unusedAt:], proto.FlushKilled)
	}
}

func endsBySIGKILL(thread uint32) bool {
	// A thread that exits gives up its memory before it closes its files. This check
	// must come first: reading stat waits for an exec, which may be waiting for us.
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	if err != nil || bytes.Contains(status, []byte("\nVmSize:")) {
		return false
	}
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", thread))
	return bytes.HasSuffix(stat, []byte(" 9\n")) // the last field is the wait status
}
