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

// Drain stops the daemon from starting sandboxes, and pauses those that it runs, in all namespaces.
// Other daemons then resume them. A sandbox that cannot be paused keeps running, and is named in
// the error. Drain needs an operator's key, is idempotent, and continues on the daemon if ctx ends.
func (c *Client) Drain(ctx context.Context) (Drained, error) {
	return call[Drained](ctx, c, http.MethodPost, route("drain"), nil)
}

// Undrain makes a drained daemon accept sandboxes again. It needs an operator's key.
func (c *Client) Undrain(ctx context.Context) error {
	return c.do(ctx, http.MethodDelete, route("drain"), nil)
}
