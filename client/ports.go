package client

import (
	"context"
	"net/http"
	"strconv"
	"time"
)

// A request to an exposed port carries its token in one of these.
const (
	PortTokenParameter = "snapd_token"
	PortTokenHeader    = "Snapd-Token"
)

// PortSpec says how a guest's port is exposed. The zero value is private, with a
// token for an hour.
type PortSpec struct {
	Public     bool    `json:"public,omitempty" doc:"Do not require a token"`
	TTLSeconds float64 `json:"ttl_seconds,omitempty" doc:"How long the token is valid; an hour by default"`
}

// Port is a guest's port, and where it is served.
type Port struct {
	GuestPort int    `json:"guest_port"`
	Host      string `json:"host"`
	Port      int    `json:"port" doc:"The port on the host"`
	TLS       bool   `json:"tls"`
	Public    bool   `json:"public"`
	URL       string `json:"url" doc:"With the query, if there is one"`

	// Only Expose returns these, for a private port.
	Token   string    `json:"token,omitempty" doc:"For the header Snapd-Token"`
	Query   string    `json:"query,omitempty" doc:"The token as a URL's query, without the question mark"`
	Expires time.Time `json:"expires,omitzero" doc:"When the token expires"`
}

func portRoute(name string, port int) string {
	return route("sandboxes", name, "ports", strconv.Itoa(port))
}

// Expose serves a guest's port on a port of the daemon's host. Calling it again keeps the address
// and returns a new token; earlier tokens stay valid until they expire.
//
// A repeated call also switches between public and private. An open connection outlasts its
// token. If the sandbox runs on another daemon by then, the port moves there, with a new address
// and new tokens.
func (c *Client) Expose(ctx context.Context, name string, port int, spec PortSpec) (Port, error) {
	return call[Port](ctx, c, http.MethodPut, portRoute(name, port), spec)
}

// Unexpose closes a port and its connections, and revokes all its tokens. It is idempotent.
func (c *Client) Unexpose(ctx context.Context, name string, port int) error {
	return c.do(ctx, http.MethodDelete, portRoute(name, port), nil)
}

// Ports lists a sandbox's exposed ports, without tokens.
func (c *Client) Ports(ctx context.Context, name string) ([]Port, error) {
	return call[[]Port](ctx, c, http.MethodGet, route("sandboxes", name, "ports"), nil)
}
