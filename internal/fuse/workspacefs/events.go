package workspacefs

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/inotify"
)

const (
	// maxChanges bounds the names, and apart from those the files, for which one change from outside
	// raises events. By default an inotify queue holds no more.
	maxChanges = 16 << 10

	// eventTime bounds how long that takes. A guest's jobs may be frozen meanwhile. guessTime is for a
	// mount that perhaps nobody watches.
	eventTime = 20 * time.Second
	guessTime = 2 * time.Second
)

var errEventTime = errors.New("there are too many for the time allowed")

// Helper makes system calls on the mount, so that its kernel raises inotify events. See package inotify.
type Helper interface {
	// Watches returns what programs watch on the mount.
	Watches(context.Context) (inotify.Watches, error)
	// Raise runs inotify.Raise on the mount. Unless that has inotify.HelperGroup, Raise first passes
	// its thread to started.
	Raise(ctx context.Context, started func(thread uint32)) error
	// Identify says who has the ID of such a thread now.
	Identify(thread uint32) inotify.Thread
}

// script is the steps that the helper has yet to take. The zero value has none.
type script struct {
	running sync.Mutex // held while a helper runs

	current atomic.Pointer[step] // the one that the helper has got, or nil
	ghosts  atomic.Uint64        // how many there have been

	mu    sync.Mutex // guards steps, and orders changes of current
	steps []step
}

func (s *script) set(steps []step) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.steps = steps
	s.current.Store(nil)
}

// next ends the current step, and returns the value of inotify.NextStep.
func (s *script) next() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.steps) == 0 {
		s.current.Store(nil)
		return ""
	}
	next := &s.steps[0]
	s.steps = s.steps[1:]
	s.current.Store(next)
	return next.Encode()
}

// fromHelper reports whether a request must have no effect. That does not depend on the script,
// because a helper may outlast its script and its server. After a forced unmount, its last request may
// outlast the helper.
func (c *Conn) fromHelper(h *fuse.InHeader) bool {
	return h.Gid == inotify.HelperGroup ||
		c.ledger.Get(spaceHelpers, uint64(h.Pid)) != 0 && (c.opts.Helper == nil || c.opts.Helper.Identify(h.Pid) != inotify.OtherThread)
}

func (c *Conn) noteHelper(thread uint32) {
	for _, earlier := range c.ledger.Keys(spaceHelpers) {
		if c.opts.Helper.Identify(uint32(earlier)) != inotify.HelperThread {
			c.ledger.Set(spaceHelpers, earlier, 0)
		}
	}
	c.ledger.Set(spaceHelpers, uint64(thread), 1)
}

// unsettle keeps the kernel from caching the replies that follow, until settle is called. The helper's
// lookups then come here, even for a name that a program has just looked up.
func (c *Conn) unsettle() (settle func()) {
	c.unsettled.Add(1)
	return sync.OnceFunc(func() { c.unsettled.Add(-1) })
}

// cacheTime returns how many seconds the kernel may cache a reply.
func (c *Conn) cacheTime() uint64 {
	if c.unsettled.Load() > 0 {
		return 0
	}
	return cacheSeconds
}

// raiseEvents raises events for the changes that find adds to a plan, unless nothing is watched. The
// kernel's caches must be up to date. A failure is only logged, since the files are as they should be.
func (c *Conn) raiseEvents(ctx context.Context, find func(*eventPlan) error) {
	if c.opts.Helper == nil {
		return
	}
	c.script.running.Lock()
	defer c.script.running.Unlock()
	limited, cancel := context.WithTimeoutCause(ctx, eventTime, errEventTime)
	defer cancel()
	watches, err := c.opts.Helper.Watches(limited)
	if err == nil && (watches.All || len(watches.Inodes) > 0) {
		if watches.Guess {
			limited, cancel = context.WithTimeoutCause(limited, guessTime, errEventTime)
			defer cancel()
		}
		slices.Sort(watches.Inodes)
		plan := &eventPlan{Conn: c, ctx: limited, watches: watches}
		err = find(plan)
		if steps := plan.steps(); len(steps) > 0 {
			c.script.set(steps)
			err = errors.Join(err, c.opts.Helper.Raise(limited, c.noteHelper))
			c.script.set(nil)
		}
		err = errors.Join(err, plan.err)
	}
	if err != nil && ctx.Err() == nil {
		c.fs.Store().Log().Warn("programs that watch files did not get an event for every change", "error", err)
	}
}
