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

// A signal cancels a command's context, but some waits do not end with that: opening
// a FIFO, a write to a full pipe, a call on a mount whose server is stopped, or giving
// a lease back to a store that hangs. So the program has a limit, after which it exits
// from wherever it is. That is as safe as kill -9, which every command must survive.

// DefaultStopLimit is less than the 10 s after which a container is killed.
const DefaultStopLimit = 8 * time.Second

// finishing counts the calls of FinishFirst that are in force.
var finishing atomic.Int64

// FinishFirst suspends Program.StopLimit until done is called, for work that has its
// own way to end on a signal and must not be cut short. The limit then starts anew.
func FinishFirst() (done func()) {
	finishing.Add(1)
	return sync.OnceFunc(func() { finishing.Add(-1) })
}

// enforceStopLimit follows a signal. It exits, unless the command returns in time.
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
	// The output may be what is stuck.
	time.AfterFunc(time.Second, func() { os.Exit(exitFailure) })
	cmd, _, _ := root.Find(os.Args[1:]) // it may have sent its result elsewhere
	report(cmd, &Failure{
		Code:    string(errcode.Interrupted),
		Message: fmt.Sprintf("interrupted, and still waiting after %s: a change that was under way may yet take effect", Program.StopLimit),
	}, WantsJSON(root))
	os.Exit(exitFailure)
}
