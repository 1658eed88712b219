package agent

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"strconv"
	"syscall"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// bucketArg tells a relay that its mount is a bucket's.
const bucketArg = "bucket"

// nameProcess does what proto.Mount.Bucket asks for. The kernel names only the thread.
func nameProcess(request fusemsg.Request) {
	const paddingAt = 12 // in struct fuse_flush_in
	switch op, body := request.Opcode(), request.Body(); {
	case op == fusemsg.Flush && len(body) >= paddingAt+4:
		binary.NativeEndian.PutUint32(body[paddingAt:], fusemsg.Process(request.Thread()))
	case (op == fusemsg.Open || op == fusemsg.Create) && len(body) >= 4 && binary.NativeEndian.Uint32(body)&syscall.O_ACCMODE != syscall.O_RDONLY:
		request.SetThread(fusemsg.Process(request.Thread()))
	}
}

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
