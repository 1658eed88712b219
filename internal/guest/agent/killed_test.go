package agent

import (
	"encoding/binary"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

func TestFlushIsMarkedAfterAnyFatalSignal(t *testing.T) {
	for script, want := range map[string]bool{
		"kill -KILL $$": true, "kill -TERM $$": true, "ulimit -c 0; kill -SEGV $$": true,
		"exit 0": false, "exit 9": false, "exit 137": false,
	} {
		cmd := exec.Command("sh", "-c", script)
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		// In /proc, a zombie looks like a process that is closing its files as it exits.
		if err := unix.Waitid(unix.P_PID, cmd.Process.Pid, nil, unix.WEXITED|unix.WNOWAIT, nil); err != nil {
			t.Fatal(err)
		}
		request := make([]byte, 64)
		binary.NativeEndian.PutUint32(request[32:], uint32(cmd.Process.Pid))
		markKilledFlush(request)
		if got := binary.NativeEndian.Uint32(request[48:]) == proto.FlushKilled; got != want {
			t.Errorf("after %q, the FLUSH is marked: %v", script, got)
		}
		_ = cmd.Wait()
	}
}
