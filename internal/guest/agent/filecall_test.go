package agent

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
)

func TestWhatAFileCallOutlasts(t *testing.T) {
	const stall = time.Second
	for name, c := range map[string]struct {
		silent, frozen bool
		want           error
	}{
		"a slow mount":         {},
		"a VM that is stopped": {silent: true, frozen: true},
		"a VM that hangs":      {silent: true, want: link.ErrStalled},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			over := make(chan struct{})
			if c.want == nil {
				time.AfterFunc(5*stall/2, func() { close(over) })
			} else {
				defer close(over)
			}
			slow := func(context.Context, json.RawMessage, io.ReadWriter) (any, error) {
				<-over
				return nil, nil
			}
			var a agent
			call := func(arrival uint64, op proto.Op, body json.RawMessage, data []byte) (any, []byte, error) {
				if op == proto.OpPipeOpen {
					return nil, nil, with(body, func(o proto.PipeOpen) error { return a.pipes.Open(o.Pipe, slow, o.Args) })
				} else if c.silent {
					<-over
				}
				return a.call(arrival, op, body, data)
			}
			client := link.NewClient(func(context.Context) (net.Conn, error) {
				host, guest := net.Pipe()
				go func() { _ = serveControl(&briefLine{guest, 1 << 30}, call) }()
				return host, nil
			})
			defer client.Close()
			err := client.CallFile(t.Context(), link.FileCall{Stall: stall, StartLock: new(sync.Mutex), Frozen: func() bool { return c.frozen }})
			if !errors.Is(err, c.want) {
				t.Fatalf("got %v, want %v", err, c.want)
			}
		})
	}
}
