package client

import (
	"context"
	"net"

	"wsfs/internal/base/tunnel"
)

// SSHDefaultUser, as the user of an SSH connection, stands for the sandbox's own user.
const SSHDefaultUser = "_default"

// Conn is a connection into a sandbox. A read fails if it was cut short, as by a pause. A write that
// passes its deadline breaks it.
type Conn interface {
	net.Conn
	// CloseWrite ends the data, and leaves the other direction open.
	CloseWrite() error
}

// Connect opens a TCP connection to a port of a guest, which need not be exposed. It wakes a paused
// sandbox, and keeps it from an idle pause until Close. ctx bounds only the connecting.
func (c *Client) Connect(ctx context.Context, sandbox string, port int) (Conn, error) {
	return c.dialTunnel(ctx, portRoute(sandbox, port)+"/connect")
}

// ConnectSSH returns a connection on which the daemon speaks SSH for a sandbox, which it wakes if it is
// paused. The API has identified both sides, so accept any host key, and offer no other authentication.
// ctx bounds only the connecting.
func (c *Client) ConnectSSH(ctx context.Context, sandbox string) (Conn, error) {
	return c.dialTunnel(ctx, route("sandboxes", sandbox, "ssh"))
}

func (c *Client) dialTunnel(ctx context.Context, path string) (Conn, error) {
	socket, err := c.dialSocket(ctx, path)
	if err != nil && CodeOf(err) == "" {
		return nil, noAnswer(ctx, err)
	} else if err != nil {
		return nil, err
	}
	return tunnel.New(socket), nil
}
