package link

import (
	"context"

	"wsfs/internal/guest/proto"
)

// Note returns a job's state, and the note that it was started with.
func (c *Client) Note(ctx context.Context, id string) (job proto.Job, note []byte, err error) {
	note, err = c.call(ctx, proto.OpNote, proto.Wait{ID: id}, nil, &job)
	return checkJob(job, id), note, err
}

// Join makes a job wait for a reader, from the state that it returns until Leave.
func (c *Client) Join(ctx context.Context, r proto.Reader) (job proto.Job, err error) {
	_, err = c.call(ctx, proto.OpJoin, r, nil, &job)
	return checkJob(job, r.ID), err
}

// Leave lets a job continue without a reader that has joined it.
func (c *Client) Leave(ctx context.Context, r proto.Reader) error {
	return c.do(ctx, proto.OpLeave, r, nil)
}
