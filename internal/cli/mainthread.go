package cli

import (
	"context"
	"runtime"

	"github.com/spf13/cobra"
)

// The kernel hands a signal for the process to its main thread, and wakes no other.
// A thread that waits for a FUSE server runs no signal handler until the server
// answers. So a command that waited on the main thread for a stopped server would
// never see SIGTERM. To prevent that, the main goroutine keeps the main thread to
// itself, and commands run on other goroutines.
func init() { runtime.LockOSThread() }

// executeOffMainThread runs the command that the arguments name, and returns it.
func executeOffMainThread(ctx context.Context, root *cobra.Command) (cmd *cobra.Command, err error) {
	done := make(chan struct{})
	go func() {
		cmd, err = root.ExecuteContextC(ctx)
		close(done)
	}()
	<-done
	return cmd, err
}
