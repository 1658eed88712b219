// Package client is the Go client of snapd's REST API. Its types are the API's
// requests and replies, from which the OpenAPI description is generated.
package client

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
)

// DefaultURL is where snapd listens unless told otherwise.
const DefaultURL = "http://127.0.0.1:5555"

// maxErrorBody bounds what is read of a failed call's reply.
const maxErrorBody = 64 << 10

// Client calls one daemon. It is safe for concurrent use. Calls have no time-out except their
// context's. A failure that the daemon reports is an *Error.
type Client struct {
	base string
	key  string
	http *http.Client
}

// Options configures a Client. The zero value is ready to use.
type Options struct {
	APIKey     string
	HTTPClient *http.Client // http.DefaultClient if nil
}

// New returns a client of the daemon at baseURL, without contacting it.
func New(baseURL string, opts Options) (*Client, error) {
	u, err := url.Parse(baseURL)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || u.User != nil || u.RawQuery != "" {
		// The URL is not quoted, since it may hold a password.
		return nil, fmt.Errorf("the daemon's URL must look like %s", DefaultURL)
	}
	c := &Client{base: strings.TrimRight(baseURL, "/"), key: opts.APIKey, http: opts.HTTPClient}
	if c.http == nil {
		c.http = http.DefaultClient
	}
	return c, nil
}

// Health describes a daemon.
type Health struct {
	Host        string `json:"host" doc:"The host's name, as shown in listings"`
	Draining    bool   `json:"draining" doc:"Whether it has been drained, and starts no sandbox"`
	Driver      string `json:"driver" doc:"The virtual machine monitor"`
	Version     string `json:"version" doc:"The monitor's version"`
	Accelerator string `json:"accelerator" enum:"kvm,tcg" doc:"tcg is emulation"`
	CPUModel    string `json:"cpu_model" doc:"The CPU that new VMs see: host, or a portable baseline"`
	Jailed      bool   `json:"jailed" doc:"Whether Firecracker runs under its jailer"`
	Reason      string `json:"reason" doc:"Why this driver and accelerator were chosen"`
	Kernel      string `json:"kernel" doc:"The release of the guest kernel"`

	ConfigProblem string `json:"config_problem,omitempty" doc:"Why its config file is not all in force; only for an operator"`
}

// Health says how the daemon runs VMs.
func (c *Client) Health(ctx context.Context) (Health, error) {
	return call[Health](ctx, c, http.MethodGet, route("health"), nil)
}

// route escapes path segments, which may contain any text, and joins them.
func route(segments ...string) string {
	path := "/v1"
	for _, s := range segments {
		if s == "" {
			s = " " // an invalid name; an empty segment would select another route
		}
		path += "/" + strings.ReplaceAll(url.PathEscape(s), ".", "%2E")
	}
	return path
}

// send makes a request. A body that is not an io.Reader is sent as JSON. It returns only a
// successful reply, which the caller must close.
func (c *Client) send(ctx context.Context, method, path string, body any) (*http.Response, error) {
	content, raw := body.(io.Reader)
	kind := "application/octet-stream"
	if raw {
		content = io.NopCloser(content) // the caller remains responsible for closing it
	} else if body != nil {
		encoded, err := json.Marshal(body)
		if err != nil {
			return nil, err
		}
		content, kind = bytes.NewReader(encoded), "application/json"
	}
	request, err := http.NewRequestWithContext(ctx, method, c.base+path, content)
	if err != nil {
		return nil, err
	}
	if content != nil {
		request.Header.Set("Content-Type", kind)
	}
	if c.key != "" {
		request.Header.Set("Authorization", "Bearer "+c.key)
	}
	reply, err := c.http.Do(request)
	if err != nil {
		return nil, noAnswer(ctx, err)
	}
	if reply.StatusCode/100 == 2 {
		return reply, nil
	}
	defer reply.Body.Close()
	failure := &Error{}
	if json.NewDecoder(io.LimitReader(reply.Body, maxErrorBody)).Decode(failure) != nil || failure.Code == "" {
		failure = &Error{Code: CodeFailed, Message: fmt.Sprintf("%s answered %s, and not as snapd does", c.base, reply.Status)}
	}
	failure.Status = reply.StatusCode
	return nil, failure
}

// noAnswer explains the failure of a request that got no reply.
func noAnswer(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return fmt.Errorf("no answer from snapd; is `snapd serve` running? %w", err)
}

// call makes a request whose reply is JSON, or empty.
func call[T any](ctx context.Context, c *Client, method, path string, body any) (result T, err error) {
	reply, err := c.send(ctx, method, path, body)
	if err != nil {
		return result, err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusNoContent {
		if err := json.NewDecoder(reply.Body).Decode(&result); err != nil {
			return result, fmt.Errorf("read snapd's reply: %w", err)
		}
	}
	return result, nil
}

// do makes a request that has no result.
func (c *Client) do(ctx context.Context, method, path string, body any) error {
	_, err := call[struct{}](ctx, c, method, path, body)
	return err
}
