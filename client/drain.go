package client

import (
	"context"
	"net/http"
)

// Drained is the result of a drain.
type Drained struct {
	Host   string           `json:"host"`
	Paused []DrainedSandbox `json:"paused" doc:"The sandboxes that this call paused"`
}

// DrainedSandbox names a sandbox in any namespace.
type DrainedSandbox struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// Drain makes the daemon bring up no more sandboxes, and pauses those that it
// runs, in all namespaces; other daemons then resume them. One that cannot be paused
// runs on, and is named in the error. Drain needs an operator's key, may be
// repeated, and goes on if ctx ends.
func (c *Client) Drain(ctx context.Context) (Drained, error) {
	return call[Drained](ctx, c, http.MethodPost, route("drain"), nil)
}

// Undrain makes a drained daemon take sandboxes again. It needs an operator's key.
func (c *Client) Undrain(ctx context.Context) error {
	return c.do(ctx, http.MethodDelete, route("drain"), nil)
}
