package link

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"wsfs/internal/guest/proto"
)

// ErrStalled reports a pipe whose task neither transferred data nor used CPU time.
var ErrStalled = errors.New("the VM made no progress in time")

// pollsPerStall is how many times a task is polled before it counts as stalled.
const pollsPerStall = 4

// Pipe is the host's end of a task in the agent. One goroutine may read while
// another writes, and any may close. After an error a Pipe stays failed.
type Pipe struct {
	c     *Client
	id    uint64
	stall time.Duration
	grace *fileGrace // nil except for a file call
	ctx   context.Context
	fail  context.CancelCauseFunc

	mu    sync.Mutex // keeps a new call from starting once Close is waiting for calls
	calls sync.WaitGroup

	reads, writes window
	unread        []byte
	ended         bool // the last chunk has been read
}

// window is the calls in flight in one direction, oldest first.
type window struct {
	next    uint64
	pending []chan []byte
}

// OpenPipe starts a task. The pipe fails when ctx ends, or when the guest makes no progress for the
// duration stall. The caller must Close it.
func (c *Client) OpenPipe(ctx context.Context, task proto.Task, args any, stall time.Duration) (*Pipe, error) {
	return c.openPipe(ctx, task, args, stall, nil)
}

func (c *Client) openPipe(ctx context.Context, task proto.Task, args any, stall time.Duration, grace *fileGrace) (*Pipe, error) {
	body, err := json.Marshal(args)
	if err != nil {
		return nil, err
	}
	p := &Pipe{c: c, id: rand.Uint64(), stall: stall, grace: grace}
	p.ctx, p.fail = context.WithCancelCause(ctx)
	opening, cancel := context.WithTimeoutCause(p.ctx, stall, ErrStalled)
	defer cancel()
	if err := c.do(opening, proto.OpPipeOpen, proto.PipeOpen{Pipe: p.id, Task: task, Args: body}, nil); err != nil {
		p.fail(err)
		_ = p.Close() // the task may have started; the first error is the useful one
		return nil, err
	}
	return p, nil
}

// poll repeats a call until the pipe is ready for it.
func (p *Pipe) poll(op proto.Op, offset uint64, data []byte) (proto.PipeState, []byte, error) {
	args := proto.PipeCall{Pipe: p.id, Offset: offset, MaxWait: p.stall / pollsPerStall}
	began := time.Now()
	for work, limit := time.Duration(0), time.Now().Add(p.stall); ; {
		var state proto.PipeState
		asked := time.Now()
		ctx, cancel := context.WithDeadlineCause(p.ctx, limit, ErrStalled)
		out, err := p.c.call(ctx, op, args, data, &state)
		cancel()
		if err == nil {
			err = checkChunk(state, out)
		} else {
			// Time that the guest spent frozen does not count as a stall.
			limit = p.grace.lastFrozen().Add(p.stall)
			if errors.Is(err, ErrStalled) && time.Now().Before(limit) && p.ctx.Err() == nil {
				continue
			}
		}
		if err != nil {
			p.fail(err)
			return state, nil, context.Cause(p.ctx)
		} else if state.Ready {
			return state, out, nil
		}
		if state.Work > work && p.grace == nil || p.grace.covers(began) {
			work, limit = state.Work, time.Now().Add(p.stall)
		}
		select { // a guest that replies at once must not make the host spin
		case <-time.After(time.Until(asked.Add(args.MaxWait / 2))):
		case <-p.ctx.Done():
		}
	}
}

func checkChunk(state proto.PipeState, data []byte) error {
	if len(data) > proto.PipeChunk || len(data) > 0 && !state.Ready {
		return errBadReply
	}
	return nil
}

// begin starts the next call of a window.
func (p *Pipe) begin(w *window, op proto.Op, data []byte) {
	offset, reply := w.next, make(chan []byte, 1)
	w.next, w.pending = w.next+1, append(w.pending, reply)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return
	}
	p.calls.Go(func() {
		if _, out, err := p.poll(op, offset, data); err == nil {
			reply <- out
		}
	})
}

// finish waits for the oldest call of a window.
func (p *Pipe) finish(w *window) ([]byte, error) {
	select {
	case data := <-w.pending[0]:
		w.pending = w.pending[1:]
		return data, nil
	case <-p.ctx.Done():
		return nil, context.Cause(p.ctx)
	}
}

// Read returns the task's output, and io.EOF only after the task has succeeded.
func (p *Pipe) Read(b []byte) (n int, err error) {
	if len(p.unread) == 0 && !p.ended {
		for len(p.reads.pending) < proto.PipeWindow {
			p.begin(&p.reads, proto.OpPipeRead, nil)
		}
		if p.unread, err = p.finish(&p.reads); err != nil {
			return 0, err
		}
		p.ended = len(p.unread) == 0
	}
	if p.ended {
		return 0, io.EOF
	}
	n = copy(b, p.unread)
	p.unread = p.unread[n:]
	return n, nil
}

// Write adds to the task's input. It returns before the task has read the data, so an error may
// appear only on a later call.
func (p *Pipe) Write(b []byte) (n int, err error) {
	for n < len(b) {
		chunk := b[n:min(len(b), n+proto.PipeChunk)]
		if err := p.send(bytes.Clone(chunk)); err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

// CloseWrite ends the task's input.
func (p *Pipe) CloseWrite() error { return p.send(nil) }

func (p *Pipe) send(chunk []byte) error {
	if len(p.writes.pending) == proto.PipeWindow {
		if _, err := p.finish(&p.writes); err != nil {
			return err
		}
	}
	p.begin(&p.writes, proto.OpPipeWrite, chunk)
	return context.Cause(p.ctx)
}

// Wait waits for the task to end, and decodes its result.
func (p *Pipe) Wait(result any) error {
	state, _, err := p.poll(proto.OpPipeWait, 0, nil)
	if err == nil && json.Unmarshal(state.Result, result) != nil {
		return errBadReply
	}
	return err
}

// Close aborts the task if it is still running, and waits for it to end, even if the pipe's context
// has ended. It waits at most a second for a guest that has stalled.
func (p *Pipe) Close() error {
	p.mu.Lock()
	p.fail(io.ErrClosedPipe)
	p.mu.Unlock()
	p.calls.Wait()
	maxWait := p.stall
	if errors.Is(context.Cause(p.ctx), ErrStalled) {
		maxWait = min(maxWait, time.Second)
	}
	ctx, cancel := context.WithTimeoutCause(context.WithoutCancel(p.ctx), maxWait, ErrStalled)
	defer cancel()
	return p.c.do(ctx, proto.OpPipeClose, proto.PipeCall{Pipe: p.id}, nil)
}
