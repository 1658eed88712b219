package link

import (
	"context"

	"wsfs/internal/guest/proto"
)

// OpenWatch starts a watch.
func (c *Client) OpenWatch(ctx context.Context, w proto.Watch) error {
	return c.do(ctx, proto.OpWatchOpen, w, nil)
}

// ReadWatch takes some of a watch's changes, as lines of JSON.
func (c *Client) ReadWatch(ctx context.Context, r proto.WatchRead) (state proto.WatchState, lines []byte, err error) {
	lines, err = c.call(ctx, proto.OpWatchRead, r, nil, &state)
	return state, lines, err
}

// CloseWatch ends a watch.
func (c *Client) CloseWatch(ctx context.Context, id string) error {
	return c.do(ctx, proto.OpWatchClose, proto.WatchRead{ID: id}, nil)
}
