package cli

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/base/errcode"

	"github.com/spf13/cobra"
)

// A signal cancels a command's context, but some waits ignore that: opening a FIFO, writing to a
// full pipe, a call on a mount whose server is stopped, or releasing a lease to a store that hangs.
// So the program has a time limit, after which it exits from wherever it is. That is as safe as
// kill -9, which every command must survive.

// DefaultStopLimit is less than the 10 s after which a container is killed.
const DefaultStopLimit = 8 * time.Second

// finishing counts the calls of FinishFirst that are not done.
var finishing atomic.Int64

// FinishFirst suspends Program.StopLimit until done is called, and then restarts it. It is for work
// that handles signals itself and must not be cut short.
func FinishFirst() (done func()) {
	finishing.Add(1)
	return sync.OnceFunc(func() { finishing.Add(-1) })
}

// enforceStopLimit runs after a signal. It exits the process, unless the command returns in time.
func enforceStopLimit(root *cobra.Command, returned <-chan struct{}) {
	for since := time.Now(); time.Since(since) < Program.StopLimit; {
		select {
		case <-returned:
			return
		case <-time.After(50 * time.Millisecond):
		}
		if finishing.Load() > 0 {
			since = time.Now()
		}
	}
	// Exit even if printing the report blocks.
	time.AfterFunc(time.Second, func() { os.Exit(exitFailure) })
	cmd, _, _ := root.Find(os.Args[1:]) // the command may have redirected its output
	report(cmd, &Failure{
		Code:    string(errcode.Interrupted),
		Message: fmt.Sprintf("interrupted, and still waiting after %s: a change that was under way may yet take effect", Program.StopLimit),
	}, WantsJSON(root))
	os.Exit(exitFailure)
}
