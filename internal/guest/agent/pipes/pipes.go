// Package pipes is the agent's end of the pipes that package proto describes. It needs no
// guest kernel, so the fake guest of the tests uses it too.
package pipes

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// Task is the work that a pipe runs. Reads and writes on its stream fail once ctx has ended.
type Task func(ctx context.Context, args json.RawMessage, stream io.ReadWriter) (result any, err error)

// rememberedPipes is how many closed pipe IDs are remembered. Calls run concurrently, so a close
// can overtake its open, and the late open must then do nothing.
const rememberedPipes = 256

var (
	errOutsideWindow = errors.New("a chunk lies outside its pipe's window")

	// ErrAbandoned is the error of a pipe that the agent has closed.
	ErrAbandoned = proto.Errorf(proto.CodeAbandoned, "the sandbox was stopped or paused during the call")
)

// Kind selects the pipes to abandon.
type Kind bool

// The kinds.
const (
	FileCalls Kind = true
	Others    Kind = false
)

// Table holds the open pipes. The zero value is ready to use.
type Table struct {
	mu     sync.Mutex // guards pipes and closed
	pipes  map[uint64]*pipe
	closed []uint64
}

// pipe is the agent's end of a pipe, as package proto describes it. It is also its task's stream.
type pipe struct {
	ctx   context.Context
	abort context.CancelFunc
	ended chan struct{} // closed after done is set

	forFile bool

	mu      sync.Mutex // guards the fields below
	changed *sync.Cond
	thread  int // the ID of the task's thread

	in      map[uint64][]byte // chunks that have arrived and that the task has not read yet
	taken   uint64
	unread  []byte
	inEnded bool

	out     [][]byte // chunks from outFrom on, which the host may still ask for
	outFrom uint64

	done   bool
	result json.RawMessage
	err    error
}

// Open starts a task, unless that pipe is open or was recently closed.
func (t *Table) Open(id uint64, run Task, args json.RawMessage) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pipes[id] != nil || slices.Contains(t.closed, id) {
		return nil
	}
	forFile, files := isFileCall(args), 0
	for _, p := range t.pipes {
		if p.forFile {
			files++
		}
	}
	if len(t.pipes) >= proto.MaxPipes || forFile && files >= proto.MaxFilePipes {
		return proto.Errorf(proto.CodeNoPipe, "the sandbox has %d transfers under way, which is the limit; wait for one to end", len(t.pipes))
	}
	p := &pipe{forFile: forFile, ended: make(chan struct{}), in: map[uint64][]byte{}}
	p.changed = sync.NewCond(&p.mu)
	p.ctx, p.abort = context.WithCancel(context.Background())
	if t.pipes == nil {
		t.pipes = map[uint64]*pipe{}
	}
	t.pipes[id] = p
	go p.run(run, args)
	return nil
}

// Close aborts a task, and waits for it to end.
func (t *Table) Close(c proto.PipeCall) error {
	t.mu.Lock()
	p := t.pipes[c.Pipe]
	t.closed = append(t.closed[max(0, len(t.closed)-rememberedPipes+1):], c.Pipe)
	t.mu.Unlock()
	if p == nil {
		return nil
	}
	p.abort()
	p.wake()
	<-p.ended
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.pipes, c.Pipe)
	return nil
}

// Abandon aborts the pipes of one kind, whose callers have gone or are about to. The function that
// it returns waits for them to end. File calls can end only while the jobs are thawed.
func (t *Table) Abandon(kind Kind) (wait func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var closing sync.WaitGroup
	for id, p := range t.pipes {
		if Kind(p.forFile) == kind {
			p.abort()
			closing.Go(func() { _ = t.Close(proto.PipeCall{Pipe: id}) }) // it cannot fail
		}
	}
	return closing.Wait
}

// Serve answers a call that reads, writes or waits.
func (t *Table) Serve(op proto.Op, c proto.PipeCall, data []byte) (state proto.PipeState, out []byte, err error) {
	t.mu.Lock()
	p := t.pipes[c.Pipe]
	t.mu.Unlock()
	if p == nil {
		return state, nil, ErrAbandoned
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch op {
	case proto.OpPipeRead:
		return p.give(c)
	case proto.OpPipeWrite:
		state, err = p.accept(c, data)
	default:
		state, err = p.await(c.MaxWait, func() bool { return false })
		state.Result = p.result
	}
	return state, nil, err
}

// run locks the task to a thread, so that the thread's CPU time shows whether it is making
// progress.
func (p *pipe) run(do Task, args json.RawMessage) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	p.mu.Lock()
	p.thread = unix.Gettid()
	p.mu.Unlock()
	var encoded []byte
	result, err := do(p.ctx, args, p)
	if err == nil {
		encoded, err = json.Marshal(result)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done, p.result, p.err = true, encoded, err
	p.changed.Broadcast()
	close(p.ended)
}

func (p *pipe) work() time.Duration {
	const perThreadRuntime = 6 // the low bits of a clock ID from pthread_getcpuclockid
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^p.thread<<3|perThreadRuntime), &used) // on failure it is zero, which reads as no progress
	return time.Duration(used.Nano())
}

func (p *pipe) wake() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.changed.Broadcast()
}

// await waits until ready is true, the task has ended or maxWait has passed. The caller holds mu.
func (p *pipe) await(maxWait time.Duration, ready func() bool) (proto.PipeState, error) {
	limit := time.Now().Add(maxWait)
	defer time.AfterFunc(maxWait, p.wake).Stop()
	for !ready() {
		if p.done {
			return proto.PipeState{Ready: true}, p.err
		} else if !time.Now().Before(limit) {
			return proto.PipeState{Work: p.work()}, nil
		}
		p.changed.Wait()
	}
	return proto.PipeState{Ready: true}, nil
}

func (p *pipe) give(c proto.PipeCall) (proto.PipeState, []byte, error) {
	for len(p.out) > 0 && p.outFrom+proto.PipeWindow <= c.Offset {
		p.out, p.outFrom = slices.Delete(p.out, 0, 1), p.outFrom+1
		p.changed.Broadcast()
	}
	written := func() bool { return c.Offset < p.outFrom+uint64(len(p.out)) }
	state, err := p.await(c.MaxWait, written)
	if c.Offset < p.outFrom {
		return state, nil, errOutsideWindow
	} else if !written() {
		return state, nil, err
	}
	return state, p.out[c.Offset-p.outFrom], nil
}

// accept takes a chunk of input. It drops the chunk if the task has already finished.
func (p *pipe) accept(c proto.PipeCall, data []byte) (proto.PipeState, error) {
	if len(data) > proto.PipeChunk || c.Offset >= p.taken+proto.PipeWindow && !p.done {
		return proto.PipeState{}, errOutsideWindow
	}
	if c.Offset >= p.taken && !p.done {
		p.in[c.Offset] = data
		p.changed.Broadcast()
	}
	return p.await(c.MaxWait, func() bool { return c.Offset < p.taken })
}

// Read implements the task's stream.
func (p *pipe) Read(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.unread) == 0 {
		chunk, arrived := p.in[p.taken]
		switch {
		case p.inEnded:
			return 0, io.EOF
		case p.ctx.Err() != nil:
			return 0, p.ctx.Err()
		case !arrived:
			p.changed.Wait()
			continue
		}
		delete(p.in, p.taken)
		p.taken, p.unread, p.inEnded = p.taken+1, chunk, len(chunk) == 0
		p.changed.Broadcast()
	}
	n := copy(b, p.unread)
	p.unread = p.unread[n:]
	return n, nil
}

// Write implements the task's stream.
func (p *pipe) Write(b []byte) (n int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for n < len(b) {
		if err := p.ctx.Err(); err != nil {
			return n, err
		} else if len(p.out) == proto.PipeWindow {
			p.changed.Wait()
			continue
		}
		chunk := b[n:min(len(b), n+proto.PipeChunk)]
		p.out, n = append(p.out, bytes.Clone(chunk)), n+len(chunk)
		p.changed.Broadcast()
	}
	return n, nil
}

func isFileCall(args json.RawMessage) bool {
	var call proto.FileCall
	return json.Unmarshal(args, &call) == nil && call.Op != ""
}
