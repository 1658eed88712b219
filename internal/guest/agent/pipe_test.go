package agent

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/guest/agent/pipes"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
)

// briefLine is a connection that breaks after it has carried some bytes in.
type briefLine struct {
	net.Conn
	left int
}

func (l *briefLine) Read(b []byte) (int, error) {
	n, err := l.Conn.Read(b[:min(len(b), l.left)])
	if l.left -= n; err != nil || l.left == 0 {
		_ = l.Close()
		return 0, io.ErrClosedPipe
	}
	return n, nil
}

// serveTask connects a host to an agent whose every pipe runs one task.
func serveTask(t *testing.T, lineLife int, run pipes.Task) (*link.Client, *atomic.Int32) {
	var a agent
	call := func(arrival uint64, op proto.Op, body json.RawMessage, data []byte) (any, []byte, error) {
		if op == proto.OpPipeOpen {
			return nil, nil, with(body, func(o proto.PipeOpen) error { return a.pipes.Open(o.Pipe, run, o.Args) })
		}
		return a.call(arrival, op, body, data)
	}
	dials := new(atomic.Int32)
	c := link.NewClient(func(context.Context) (net.Conn, error) {
		dials.Add(1)
		host, guest := net.Pipe()
		go func() { _ = serveControl(&briefLine{guest, lineLife}, call) }()
		return host, nil
	})
	t.Cleanup(c.Close)
	return c, dials
}

func openPipe(t *testing.T, c *link.Client, stall time.Duration) *link.Pipe {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	p, err := c.OpenPipe(ctx, "test", nil, stall)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func echo(_ context.Context, _ json.RawMessage, stream io.ReadWriter) (any, error) {
	return io.CopyBuffer(stream, stream, make([]byte, 100_000))
}

func TestAPipeCarriesEveryByteOnceOverABreakingLine(t *testing.T) {
	c, dials := serveTask(t, 3<<20, echo)
	p := openPipe(t, c, time.Minute)
	sent := make([]byte, 8<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	written := make(chan error, 1)
	go func() {
		_, err := p.Write(sent)
		written <- errors.Join(err, p.CloseWrite())
	}()
	got, err := io.ReadAll(p)
	var copied int
	if err := errors.Join(err, <-written, p.Wait(&copied), p.Close()); err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(got, sent) || copied != len(sent) || dials.Load() < 3 {
		t.Errorf("of %d bytes, the task saw %d and the host %d, in %d sessions", len(sent), copied, len(got), dials.Load())
	}
}

func TestAFailedTaskNeverEndsItsStreamCleanly(t *testing.T) {
	c, _ := serveTask(t, 1<<30, func(_ context.Context, _ json.RawMessage, stream io.ReadWriter) (any, error) {
		_, err := stream.Write([]byte("part"))
		return nil, errors.Join(err, errors.New("it broke"))
	})
	if _, err := io.ReadAll(openPipe(t, c, time.Minute)); err == nil || err.Error() != "it broke" {
		t.Errorf("reading: got %v", err)
	}
	if _, err := openPipe(t, c, time.Minute).Write(make([]byte, 2<<20)); err == nil || err.Error() != "it broke" {
		t.Errorf("writing: got %v", err)
	}
}

func TestPipesAreBoundedAndClosingAborts(t *testing.T) {
	var ended atomic.Int32
	c, _ := serveTask(t, 1<<30, func(_ context.Context, _ json.RawMessage, stream io.ReadWriter) (any, error) {
		defer ended.Add(1)
		return io.Copy(stream, rand.NewChaCha8([32]byte{}))
	})
	var open []*link.Pipe
	for range proto.MaxPipes {
		open = append(open, openPipe(t, c, time.Minute))
	}
	if _, err := c.OpenPipe(t.Context(), "test", nil, time.Minute); err == nil || !strings.Contains(err.Error(), "the limit") {
		t.Errorf("one pipe too many: got %v", err)
	}
	for i, p := range open {
		if err := p.Close(); err != nil || int(ended.Load()) != i+1 {
			t.Fatalf("after %d closes, %d tasks have ended: %v", i+1, ended.Load(), err)
		}
	}
	if err := openPipe(t, c, time.Minute).Close(); err != nil {
		t.Error(err)
	}
}

func TestOnlyATaskThatDoesNothingHasStalled(t *testing.T) {
	const stall = time.Second
	c, _ := serveTask(t, 1<<30, func(ctx context.Context, _ json.RawMessage, _ io.ReadWriter) (any, error) {
		for range 30 {
			time.Sleep(stall / 20) // each waking is work
		}
		<-ctx.Done()
		return nil, nil
	})
	began := time.Now()
	p := openPipe(t, c, stall)
	defer p.Close()
	if err := p.Wait(nil); !errors.Is(err, link.ErrStalled) || time.Since(began) < 2*stall {
		t.Errorf("got %v after %v", err, time.Since(began))
	}
}
