package cli

import (
	"errors"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
)

const childVariable = "CLI_TEST_CHILD"

// The child takes the case that the scheduler picks only now and then: its main
// goroutine stays on the main thread.
func init() {
	if os.Getenv(childVariable) != "" {
		runtime.LockOSThread()
	}
}

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) == "" {
		os.Exit(m.Run())
	}
	os.Exit(Main(&cobra.Command{Use: "child", RunE: func(*cobra.Command, []string) error {
		if unix.Gettid() == unix.Getpid() {
			return errors.New("the command runs on the main thread")
		}
		return nil
	}}))
}

func TestCommandsLeaveTheMainThreadFreeForSignals(t *testing.T) {
	child := exec.CommandContext(t.Context(), os.Args[0])
	child.Env = append(os.Environ(), childVariable+"=1")
	if out, err := child.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}
