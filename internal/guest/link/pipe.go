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

// ErrStalled reports a pipe whose guest neither moved bytes nor worked on them.
var ErrStalled = errors.New("the VM made no progress in time")

// pollsPerStall is how often a task is asked about before it counts as stuck.
const pollsPerStall = 4

// Pipe is the host's end of a task in the agent. One goroutine may read while
// another writes, and any may close. After an error a Pipe stays failed.
type Pipe struct {
	c     *Client
	id    uint64
	stall time.Duration
	slack *slack // nil but for a file call
	ctx   context.Context
	fail  context.CancelCauseFunc

	mu    sync.Mutex // keeps a call from starting once Close waits for them
	calls sync.WaitGroup

	reads, writes window
	unread        []byte
	ended         bool // the last chunk has been read
}

// window is the calls under way in one direction, oldest first.
type window struct {
	next    uint64
	pending []chan []byte
}

// OpenPipe starts a task. The pipe lasts until ctx ends, or the guest has kept it
// waiting for stall without any progress. The caller must Close it.
func (c *Client) OpenPipe(ctx context.Context, task proto.Task, args any, stall time.Duration) (*Pipe, error) {
	return c.openPipe(ctx, task, args, stall, nil)
}

func (c *Client) openPipe(ctx context.Context, task proto.Task, args any, stall time.Duration, slack *slack) (*Pipe, error) {
	body, err := json.Marshal(args)
	if err != nil {
		return nil, err
	}
	p := &Pipe{c: c, id: rand.Uint64(), stall: stall, slack: slack}
	p.ctx, p.fail = context.WithCancelCause(ctx)
	opening, cancel := context.WithTimeoutCause(p.ctx, stall, ErrStalled)
	defer cancel()
	if err := c.do(opening, proto.OpPipeOpen, proto.PipeOpen{Pipe: p.id, Task: task, Args: body}, nil); err != nil {
		p.fail(err)
		_ = p.Close() // the task may have started; the first error says more
		return nil, err
	}
	return p, nil
}

// poll repeats a call until the pipe is ready for it.
func (p *Pipe) poll(op proto.Op, offset uint64, data []byte) (proto.PipeState, []byte, error) {
	args := proto.PipeCall{Pipe: p.id, Offset: offset, Patience: p.stall / pollsPerStall}
	began := time.Now()
	for work, limit := time.Duration(0), time.Now().Add(p.stall); ; {
		var state proto.PipeState
		asked := time.Now()
		ctx, cancel := context.WithDeadlineCause(p.ctx, limit, ErrStalled)
		out, err := p.c.call(ctx, op, args, data, &state)
		cancel()
		if err == nil {
			err = checkChunk(state, out)
		} else if limit = p.slack.lastFrozen().Add(p.stall); errors.Is(err, ErrStalled) && time.Now().Before(limit) && p.ctx.Err() == nil {
			continue
		}
		if err != nil {
			p.fail(err)
			return state, nil, context.Cause(p.ctx)
		} else if state.Ready {
			return state, out, nil
		}
		if state.Work > work && p.slack == nil || p.slack.covers(began) {
			work, limit = state.Work, time.Now().Add(p.stall)
		}
		select { // a guest that does not wait must not make the host spin
		case <-time.After(time.Until(asked.Add(args.Patience / 2))):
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

// Write adds to the task's input. It returns before the task has it all, so a
// failure may show only later.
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

// Wait decodes the result of the task, once that has ended.
func (p *Pipe) Wait(result any) error {
	state, _, err := p.poll(proto.OpPipeWait, 0, nil)
	if err == nil && json.Unmarshal(state.Result, result) != nil {
		return errBadReply
	}
	return err
}

// Close aborts the task if it still runs, and waits for its end even if the
// pipe's context has ended. A guest that has stalled gets only a moment.
func (p *Pipe) Close() error {
	p.mu.Lock()
	p.fail(io.ErrClosedPipe)
	p.mu.Unlock()
	p.calls.Wait()
	patience := p.stall
	if errors.Is(context.Cause(p.ctx), ErrStalled) {
		patience = min(patience, time.Second)
	}
	ctx, cancel := context.WithTimeoutCause(context.WithoutCancel(p.ctx), patience, ErrStalled)
	defer cancel()
	return p.c.do(ctx, proto.OpPipeClose, proto.PipeCall{Pipe: p.id}, nil)
}
