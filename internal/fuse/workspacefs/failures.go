package workspacefs

import (
	"context"
	"errors"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/storage/pack"
)

// status returns the answer to a request on an inode, and logs an unexpected failure.
func (c *Conn) status(ino uint64, err error) fuse.Status {
	status, report := dispatch.Status(dispatch.Workspace, err)
	if report {
		c.logFailure(ino, err)
	}
	return status
}

// logBudget counts the lines that were logged in the current second.
type logBudget struct {
	second int64
	lines  int
}

func (c *Conn) logFailure(ino uint64, err error) {
	const linesPerSecond = 20
	c.mu.Lock()
	if now := time.Now().Unix(); now != c.logBudget.second {
		c.logBudget = logBudget{second: now}
	}
	c.logBudget.lines++
	allowed := c.logBudget.lines <= linesPerSecond
	c.mu.Unlock()
	if !allowed {
		return
	}
	report := func(paths []string) {
		c.fs.Store().Log().Error("a file operation failed", "file", append(paths, "")[0], "inode", ino, "error", err)
	}
	if paths, err := c.fs.Paths(pack.NoWait, ino); !errors.Is(err, pack.ErrWouldWait) {
		report(paths)
		return
	}
	// The name has to come from the store, which the request must not wait for.
	c.dispatcher.Go(func() {
		ctx, cancel := context.WithTimeout(c.dispatcher.Context(), 10*time.Second)
		defer cancel()
		paths, _ := c.fs.Paths(ctx, ino)
		report(paths)
	})
}
