package client

import (
	"context"
	"net/http"
	"net/url"
	"time"
)

// SignInCode signs one browser in to the console, as the key that asked for it.
type SignInCode struct {
	Code    string    `json:"code" doc:"It works once, and only at this daemon"`
	Expires time.Time `json:"expires"`
}

// ConsoleLink is the console's address, with a SignInCode.
type ConsoleLink struct {
	URL     string    `json:"url"`
	Expires time.Time `json:"expires"`
}

// ConsoleLink returns a link that opens the daemon's console, signed in as this client's key. It
// works once, within a minute. The code is in the fragment, which browsers send to no server.
func (c *Client) ConsoleLink(ctx context.Context) (ConsoleLink, error) {
	code, err := call[SignInCode](ctx, c, http.MethodPost, route("session", "codes"), nil)
	if err != nil {
		return ConsoleLink{}, err
	}
	return ConsoleLink{URL: c.base + "/console/#code=" + url.QueryEscape(code.Code), Expires: code.Expires}, nil
}
