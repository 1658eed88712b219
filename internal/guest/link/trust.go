package link

import (
	"context"

	"wsfs/internal/guest/proto"
)

// Trust has the agent make the files with which programs trust an authority. It calls hostRoots
// only if the guest has none of its own.
func (c *Client) Trust(ctx context.Context, t proto.Trust, hostRoots func() []byte) (trusted proto.Trusted, err error) {
	if _, err = c.call(ctx, proto.OpTrust, t, nil, &trusted); err == nil && trusted.NeedsRoots {
		_, err = c.call(ctx, proto.OpTrust, t, hostRoots(), &trusted)
	}
	return trusted, err
}
