package link

import (
	"cmp"
	"context"
	"io"
	"time"

	"wsfs/internal/guest/proto"
)

// maxOmissionText bounds one line of proto.Omissions.
const maxOmissionText = 512

// MountBridge mounts the bridged workspace at a path in the guest.
func (c *Client) MountBridge(ctx context.Context, m proto.Mount) error {
	return c.do(ctx, proto.OpBridgeMount, m, nil)
}

// MarkBridge records durably that the directory, as of the last check, matches the tree base.
func (c *Client) MarkBridge(ctx context.Context, base string) error {
	return c.do(ctx, proto.OpBridgeMark, proto.Base{Name: base}, nil)
}

// CheckBridge reports the directory's base, and whether it has changed. For stall, see OpenPipe.
func (c *Client) CheckBridge(ctx context.Context, stall time.Duration) (state proto.BridgeState, err error) {
	err = c.runTask(ctx, proto.TaskBridgeCheck, nil, stall, &state, func(*Pipe) error { return nil })
	return state, err
}

// ArchiveBridge passes an archive of the directory to consume, which must read all of it.
func (c *Client) ArchiveBridge(ctx context.Context, stall time.Duration, consume func(io.Reader) error) (o proto.Omissions, err error) {
	err = c.runTask(ctx, proto.TaskBridgeArchive, nil, stall, &o, func(p *Pipe) error { return consume(p) })
	return checkOmissions(o), err
}

// UpdateBridge makes the directory match the archive that produce writes, and records base as its
// base. If the guest reports a failure, the directory is unchanged.
func (c *Client) UpdateBridge(ctx context.Context, stall time.Duration, base proto.Base, produce func(io.Writer) error) (o proto.Omissions, err error) {
	err = c.runTask(ctx, proto.TaskBridgeUpdate, base, stall, &o, func(p *Pipe) error {
		if err := produce(p); err != nil {
			return err
		}
		return p.CloseWrite()
	})
	return checkOmissions(o), err
}

func (c *Client) runTask(ctx context.Context, task proto.Task, args any, stall time.Duration, result any, use func(*Pipe) error) error {
	p, err := c.OpenPipe(ctx, task, args, stall)
	if err != nil {
		return err
	}
	if err = use(p); err == nil {
		err = p.Wait(result)
	}
	return cmp.Or(err, p.Close())
}

func checkOmissions(o proto.Omissions) proto.Omissions {
	o.First = o.First[:min(len(o.First), proto.MaxOmissions)]
	for i, text := range o.First {
		o.First[i] = Printable(text, maxOmissionText)
	}
	o.Count = max(o.Count, int64(len(o.First)))
	return o
}
