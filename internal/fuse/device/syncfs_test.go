package device

import (
	"context"
	"errors"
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

func TestOnlySyncfsCountsAsNamingTheMount(t *testing.T) {
	cat := exec.CommandContext(t.Context(), "cat")
	in, err := cat.StdinPipe()
	if err == nil {
		err = cat.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	s := newSyncer(func(_ context.Context, named bool) error {
		if named {
			return errors.New("it counts as sync -f")
		}
		return nil
	})
	defer s.close()
	if err := s.syncFor(uint32(cat.Process.Pid)); err != nil {
		t.Errorf("a caller in another system call: %v", err)
	}
	_, _ = in.Close(), cat.Wait()
	if err := s.syncFor(uint32(cat.Process.Pid)); err != nil {
		t.Errorf("a caller whose system call is unknown: %v", err)
	}
}
