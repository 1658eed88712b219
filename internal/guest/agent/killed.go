package agent

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"strconv"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// markKilledFlush marks a FLUSH request if it comes from a process that a signal is
// killing, as after a job's time-out. The kernel's request does not say so, and a
// bucket mount would upload the half-written file as if it were complete. Only bucket
// mounts receive FLUSH.
func markKilledFlush(request fusemsg.Request) {
	const unusedAt = 8 // in struct fuse_flush_in
	if body := request.Body(); len(body) >= unusedAt+4 && killedBySignal(request.Thread()) {
		binary.NativeEndian.PutUint32(body[unusedAt:], proto.FlushKilled)
	}
}

// killedBySignal reports whether a thread is exiting because of a fatal signal.
func killedBySignal(thread uint32) bool {
	// An exiting thread releases its memory before it closes its files, so one that has
	// a VmSize is not exiting. This check must come first: reading stat blocks during
	// an exec, and the exec may be waiting for this FLUSH.
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	if err != nil || bytes.Contains(status, []byte("\nVmSize:")) {
		return false
	}
	// The last field of stat is the wait status, whose low seven bits are the signal.
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", thread))
	lastField := bytes.TrimSpace(stat[bytes.LastIndexByte(stat, ' ')+1:])
	waitStatus, err := strconv.Atoi(string(lastField))
	return err == nil && waitStatus&0x7f != 0
}
