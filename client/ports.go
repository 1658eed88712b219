package client

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// A request to an exposed port carries its token in one of these.
const (
	PortTokenParameter = "snapd_token"
	PortTokenHeader    = "Snapd-Token"
)

// PortSpec says how a guest's port is exposed. The zero value is private, with a
// token for an hour. That of ExposeAll lasts until UnexposeAll.
type PortSpec struct {
	Public      bool    `json:"public,omitempty" doc:"Do not require a token"`
	TTLSeconds  float64 `json:"ttl_seconds,omitempty" doc:"How long the token is valid; by default an hour, or for all ports until they are closed"`
	TokenHeader string  `json:"token_header,omitempty" doc:"Another header that may carry the token; its name ends with -Token"`
	OwnPort     bool    `json:"own_port,omitempty" doc:"Serve it on a port of the daemon's host, even if the policy has ports.domain"`
}

// Port is a guest's port, and where it is served.
type Port struct {
	GuestPort   int    `json:"guest_port" doc:"0 for all ports, whose host and URL have the word PORT in place of a number"`
	Host        string `json:"host"`
	Port        int    `json:"port" doc:"The port on the host"`
	TLS         bool   `json:"tls"`
	Public      bool   `json:"public"`
	URL         string `json:"url" doc:"With the query, if there is one"`
	TokenHeader string `json:"token_header,omitempty" doc:"Another header that may carry the token"`

	// Only Expose and ExposeAll return these, for a private port.
	Token   string    `json:"token,omitempty" doc:"For the header Snapd-Token"`
	Query   string    `json:"query,omitempty" doc:"The token as a URL's query, without the question mark"`
	Expires time.Time `json:"expires,omitzero" doc:"When the token expires, if it does"`
}

// At returns one port of those that ExposeAll has exposed.
func (p Port) At(guestPort int) Port {
	if p.GuestPort == 0 {
		number := strconv.Itoa(guestPort)
		p.GuestPort, p.Host, p.URL = guestPort, strings.Replace(p.Host, "PORT", number, 1), strings.Replace(p.URL, "PORT", number, 1)
	}
	return p
}

// NewRequest returns a request with the port's token, for a path that starts with a slash and may have a query.
// Unlike URL, it also reaches a name under localhost, which Go's resolver does not know.
func (p Port) NewRequest(ctx context.Context, method, path string, body io.Reader) (*http.Request, error) {
	if !strings.HasPrefix(path, "/") {
		return nil, fmt.Errorf("the path %q does not start with a slash", path)
	}
	origin, _, _ := strings.Cut(p.URL, "?")
	r, err := http.NewRequestWithContext(ctx, method, strings.TrimSuffix(origin, "/")+path, body)
	if err != nil {
		return nil, err
	}
	if strings.HasSuffix(p.Host, ".localhost") {
		r.URL.Host = net.JoinHostPort("localhost", strconv.Itoa(p.Port)) // r.Host keeps the name
	}
	if p.Token != "" {
		r.Header.Set(PortTokenHeader, p.Token)
	}
	return r, nil
}

func portRoute(name string, port int) string {
	return route("sandboxes", name, "ports", strconv.Itoa(port))
}

// Expose serves a guest's port beneath the daemon's domain, or without one on a port of its host. Calling
// it again keeps the address and returns a new token; earlier tokens stay valid until they expire.
//
// A repeated call also switches between public and private. An open connection outlasts its
// token. A port of one host moves to the daemon on which the sandbox runs by then.
func (c *Client) Expose(ctx context.Context, name string, port int, spec PortSpec) (Port, error) {
	return call[Port](ctx, c, http.MethodPut, portRoute(name, port), spec)
}

// ExposeAll serves every port of a guest beneath the daemon's domain. Port.At gives the address of each.
func (c *Client) ExposeAll(ctx context.Context, name string, spec PortSpec) (Port, error) {
	return call[Port](ctx, c, http.MethodPut, route("sandboxes", name, "ports"), spec)
}

// UnexposeAll is Unexpose for every port, however it was exposed.
func (c *Client) UnexposeAll(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, route("sandboxes", name, "ports"), nil)
}

// Unexpose closes a port and its connections, and revokes all its tokens. It is idempotent.
func (c *Client) Unexpose(ctx context.Context, name string, port int) error {
	return c.do(ctx, http.MethodDelete, portRoute(name, port), nil)
}

// Ports lists a sandbox's exposed ports, without tokens.
func (c *Client) Ports(ctx context.Context, name string) ([]Port, error) {
	return call[[]Port](ctx, c, http.MethodGet, route("sandboxes", name, "ports"), nil)
}
