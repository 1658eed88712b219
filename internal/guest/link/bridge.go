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

// MarkBridge records durably that the directory, as it was last sent, matches a tree.
func (c *Client) MarkBridge(ctx context.Context, base proto.Base) error {
	return c.do(ctx, proto.OpBridgeMark, base, nil)
}

// WaitForBridge returns once the directory may have changed since it was last sent.
func (c *Client) WaitForBridge(ctx context.Context) error {
	return c.do(ctx, proto.OpBridgeWait, struct{}{}, nil)
}

// CheckBridge reports the directory's base, and whether it has changed. For stall, see OpenPipe.
func (c *Client) CheckBridge(ctx context.Context, stall time.Duration) (state proto.BridgeState, err error) {
	err = c.runTask(ctx, proto.TaskBridgeCheck, nil, stall, &state, func(*Pipe) error { return nil })
	return state, err
}

// TeachBridge gives the agent the listing that produce writes.
func (c *Client) TeachBridge(ctx context.Context, stall time.Duration, learn proto.Learn, produce func(io.Writer) error) error {
	return c.runTask(ctx, proto.TaskBridgeLearn, learn, stall, new(any), func(p *Pipe) error { return p.feed(produce) })
}

// ReceiveBridge passes the directory's changes to consume, which must read all of them.
func (c *Client) ReceiveBridge(ctx context.Context, stall time.Duration, send proto.Send, consume func(io.Reader) error) (sent proto.Sent, err error) {
	err = c.runTask(ctx, proto.TaskBridgeSend, send, stall, &sent, func(p *Pipe) error { return consume(p) })
	sent.Omissions = checkOmissions(sent.Omissions)
	return sent, err
}

// CompareBridge passes to consume the paths at which the directory differs from the listing that
// produce writes.
func (c *Client) CompareBridge(ctx context.Context, stall time.Duration, produce func(io.Writer) error, consume func(io.Reader) error) error {
	return c.runTask(ctx, proto.TaskBridgeCompare, nil, stall, new(any), func(p *Pipe) error {
		if err := p.feed(produce); err != nil {
			return err
		}
		return consume(p)
	})
}

// ArchiveBridge is ReceiveBridge for an agent that does not mirror. consume gets an archive of the
// whole directory.
func (c *Client) ArchiveBridge(ctx context.Context, stall time.Duration, consume func(io.Reader) error) (o proto.Omissions, err error) {
	err = c.runTask(ctx, proto.TaskBridgeArchive, nil, stall, &o, func(p *Pipe) error { return consume(p) })
	return checkOmissions(o), err
}

// UpdateBridge makes the directory match the archive that produce writes, and records base as its
// base. If the guest reports a failure, the directory is unchanged.
func (c *Client) UpdateBridge(ctx context.Context, stall time.Duration, base proto.Base, produce func(io.Writer) error) (o proto.Omissions, err error) {
	err = c.runTask(ctx, proto.TaskBridgeUpdate, base, stall, &o, func(p *Pipe) error { return p.feed(produce) })
	return checkOmissions(o), err
}

// feed gives a task all its input.
func (p *Pipe) feed(produce func(io.Writer) error) error {
	if err := produce(p); err != nil {
		return err
	}
	return p.CloseWrite()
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
