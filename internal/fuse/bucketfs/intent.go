package bucketfs

import (
	"context"
	"crypto/rand"
	"syscall"

	"wsfs/internal/storage/pack"
)

// The kinds of intent.
const (
	doMkdir  = "mkdir"
	doUnlink = "unlink"
	doRmdir  = "rmdir"
	doRename = "rename"
)

// intent is a request that changes names in the bucket. It is in the trail for as
// long as it has its claim, so a successor takes that claim before anything can
// meet the half-made change, and finishes it. Its fields are guarded by Conn.mu.
type intent struct {
	Request uint64 `json:"request"`
	Kind    string `json:"kind"`
	Names   []name `json:"names"`           // of a rename, the source and the target
	Mode    uint32 `json:"mode,omitempty"`  // of a new directory
	Flags   uint32 `json:"flags,omitempty"` // of a rename
	Token   string `json:"token"`           // of each object that it writes
	// Plan is set before a directory's rename copies anything.
	Plan *plan `json:"plan,omitempty"`
	// Copies has the ETags of all a rename's new objects, before it removes anything.
	Copies []string `json:"copies,omitempty"`

	inherited bool // an earlier process may have done any part of it
}

// name is a place as the trail has it.
type name struct {
	Dir  uint64 `json:"dir"`
	Name string `json:"name"`
}

// outcome is that of an inherited intent. Once done is closed, err is fixed.
type outcome struct {
	done chan struct{}
	err  error
}

// change serves a request by an intent, unless an earlier process began to.
func (c *Conn) change(ctx context.Context, in *intent, places ...place) error {
	if pack.IsNoWait(ctx) {
		return pack.ErrWouldWait
	} else if earlier := c.outcomes[in.Request]; earlier != nil {
		if err := await(ctx, earlier.done); err != nil {
			return err
		}
		return earlier.err
	} else if c.marked(in.Request) {
		return c.locked(func() error {
			if n := places[len(places)-1].child(); n != nil && n.Unremoved == in.Request {
				return syscall.EIO // Status has the cause
			}
			return nil
		})
	}
	release, err := c.claim(ctx, exclusive, places...)
	if err != nil {
		return err
	}
	defer release()
	in.Token = rand.Text()
	if err := c.locked(func() error {
		for _, p := range places {
			if err := c.checkChange(p); err != nil {
				return err
			}
			in.Names = append(in.Names, name{p.node.ID, p.name})
		}
		c.intend(in)
		return nil
	}); err != nil {
		return err
	}
	return c.carryOut(ctx, in, places)
}

// carryOut expects its caller to have an exclusive claim on the intent's places.
func (c *Conn) carryOut(ctx context.Context, in *intent, places []place) error {
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.ctx.Err() == nil { // what Close cut short is for a successor to finish
			c.end(in)
		}
	}()
	p := places[0]
	c.mu.Lock()
	key, err := c.key(p)
	n := p.child()
	c.mu.Unlock()
	switch {
	case err != nil:
		return syscall.ENOENT
	case in.Kind == doMkdir:
		return c.mkdir(ctx, in, p, key, n)
	case n == nil:
		return syscall.ESTALE // the kernel then looks again
	case in.Kind == doUnlink:
		return c.unlink(ctx, in, p, key, n)
	case in.Kind == doRmdir:
		return c.rmdir(ctx, in, p, key, n)
	}
	return c.rename(in, p, places[1])
}

// intend puts an intent in the trail, as it now is.
func (c *Conn) intend(in *intent) {
	if c.intents[in.Request] = in; c.trail.changing() {
		c.trail.next.Intents = append(c.trail.next.Intents, in)
	}
}

// fulfil ends an intent, in the step that shows its effect.
func (c *Conn) fulfil(in *intent) {
	c.mark(in.Request)
	c.end(in)
}

func (c *Conn) end(in *intent) {
	if c.intents[in.Request] != in {
		return
	}
	if delete(c.intents, in.Request); c.trail.changing() {
		c.trail.next.Ended = append(c.trail.next.Ended, in.Request)
	}
}

// awaitInherited returns once the intents of an earlier process have ended.
func (c *Conn) awaitInherited(ctx context.Context) error {
	for _, o := range c.outcomes {
		if err := await(ctx, o.done); err != nil {
			return err
		}
	}
	return nil
}
