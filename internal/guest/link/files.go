package link

import (
	"bufio"
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/guest/proto"
)

// slowMount is how long a responsive guest may keep a file call waiting. It is long because
// uploading a large file to a bucket is one system call, which shows no progress.
const slowMount = 30 * time.Minute

// fileGrace gives a file call extra time without progress: up to slowMount, and for as long as the
// guest is frozen. A nil *fileGrace gives none.
type fileGrace struct{ frozenAt atomic.Pointer[time.Time] }

func (s *fileGrace) lastFrozen() time.Time {
	if s == nil || s.frozenAt.Load() == nil {
		return time.Time{}
	}
	return *s.frozenAt.Load()
}

func (s *fileGrace) covers(began time.Time) bool {
	return s != nil && min(time.Since(began), time.Since(s.lastFrozen())) < slowMount
}

func (s *fileGrace) watch(ctx context.Context, every time.Duration, frozen func() bool) {
	for tick := time.Tick(every); ; {
		select {
		case <-tick:
			if frozen() {
				s.frozenAt.Store(new(time.Now()))
			}
		case <-ctx.Done():
			return
		}
	}
}

// FileCall is a proto.FileCall with the host's streams and limits.
type FileCall struct {
	proto.FileCall
	Input  io.Reader // for an operation that reads a stream; an error aborts the call
	Output io.Writer // for one that writes a stream
	Result any       // for one that has a result

	// Stall is how long the guest may take to answer, or to have a free pipe for the call. Time
	// does not count while Frozen returns true.
	Stall  time.Duration
	Frozen func() bool
	// StartLock is locked while the call is being started.
	StartLock sync.Locker
}

// CallFile runs a file call to its end.
func (c *Client) CallFile(ctx context.Context, call FileCall) error {
	p, err := c.openFilePipe(ctx, call)
	if err != nil {
		return err
	}
	var watcher sync.WaitGroup
	watcher.Go(func() { p.grace.watch(p.ctx, call.Stall/(2*pollsPerStall), call.Frozen) })
	defer watcher.Wait()
	defer func() { _ = p.Close() }() // the result is known by then
	if call.Input != nil {
		err = p.sendAll(call.Input)
	} else if call.Output != nil {
		_, err = io.CopyBuffer(struct{ io.Writer }{call.Output}, p, make([]byte, proto.PipeChunk))
	}
	if err != nil || call.Result == nil && call.Output != nil {
		return err
	} else if call.Result == nil {
		call.Result = &struct{}{}
	}
	return p.Wait(call.Result)
}

// sendAll sends src in full chunks, because each call costs the guest more than its bytes do.
func (p *Pipe) sendAll(src io.Reader) error {
	chunks := bufio.NewWriterSize(p, proto.PipeChunk)
	if _, err := chunks.ReadFrom(src); err != nil {
		return err
	} else if err := chunks.Flush(); err != nil {
		return err
	}
	return p.CloseWrite()
}

func (c *Client) openFilePipe(ctx context.Context, call FileCall) (*Pipe, error) {
	for began, delay := time.Now(), 50*time.Millisecond; ; delay = min(2*delay, time.Second) {
		call.StartLock.Lock()
		p, err := c.openPipe(ctx, proto.TaskFile, call.FileCall, call.Stall, &fileGrace{})
		call.StartLock.Unlock()
		if refused, ok := errors.AsType[*proto.Error](err); !ok || refused.Code != proto.CodeNoPipe || time.Since(began) > call.Stall {
			return p, err
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}
