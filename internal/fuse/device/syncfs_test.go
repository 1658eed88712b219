package device

import (
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"
)

func TestSystemCallOfAWaitingProgram(t *testing.T) {
	cat := exec.CommandContext(t.Context(), "cat")
	in, err := cat.StdinPipe()
	if err == nil {
		err = cat.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	// It makes other calls as it starts.
	for tries := 0; systemCallOf(uint32(cat.Process.Pid)) != unix.SYS_READ; tries++ {
		if tries == 1_000_000 {
			t.Fatal("it is never seen to read")
		}
	}
	_, _ = in.Close(), cat.Wait()
	if got := systemCallOf(uint32(cat.Process.Pid)); got != -1 {
		t.Errorf("a program that has ended is in call %d", got)
	}
}
