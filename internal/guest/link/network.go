package link

import (
	"context"
	"errors"
	"net"
	"time"

	"wsfs/internal/guest/netmux"
	"wsfs/internal/guest/proto"
)

// StartNetwork makes the agent listen for ServeNetwork.
func (c *Client) StartNetwork(ctx context.Context, s proto.NetStart) error {
	return c.do(ctx, proto.OpNetStart, s, nil)
}

// AwaitNetwork returns once the guest may need StartNetwork and ServeNetwork.
func (c *Client) AwaitNetwork(ctx context.Context) error {
	return c.do(ctx, proto.OpNetAwait, nil, nil)
}

// ServeNetwork runs link over the guest's network stream, and reconnects until ctx ends.
func ServeNetwork(ctx context.Context, dial DialFunc, link *netmux.Link) {
	defer link.Wait()
	// Ignore ErrNewerGuest: the control stream reports it.
	_ = keepConnected(ctx, padded(dial), func(s *session) {
		mux := link.Begin(s.tag, func(frame []byte) { s.write(frame) })
		defer mux.End()
		for {
			frame, err := s.next()
			if err != nil || mux.Receive(frame.ID, frame.Payload) != nil {
				return
			}
		}
	})
}

// padded starts each connection with enough zeros to complete any frame. A guest that was saved in
// the middle of a frame would otherwise read the hello as part of that frame, and the resume would
// be delayed until a second hello.
func padded(dial DialFunc) DialFunc {
	return func(ctx context.Context) (net.Conn, error) {
		conn, err := dial(ctx)
		if err != nil {
			return nil, err
		}
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		if err = conn.SetWriteDeadline(time.Now().Add(writeTimeout)); err == nil {
			_, err = conn.Write(make([]byte, netmux.MaxFrame))
		}
		if err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return conn, nil
	}
}
