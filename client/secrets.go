package client

import (
	"context"
	"net/http"
	"time"
	"unicode/utf8"
)

// SecretSpec sets one of the namespace's own secrets. Only Value is required, and a setting that is
// left out stays as it was.
type SecretSpec struct {
	Value    string            `json:"value" doc:"Text of up to 32 KiB, which no reply has"`
	Variable string            `json:"variable,omitempty" doc:"The variable that jobs find it in; at first, its name"`
	Hosts    []string          `json:"hosts,omitzero" doc:"The only hosts that get the value, which then never enters a guest. An empty list gives jobs the value itself."`
	Labels   map[string]string `json:"labels,omitzero" doc:"They replace the present ones"`
	IfAbsent bool              `json:"if_absent,omitempty" doc:"Fail with already_exists if there is a secret of this name"`
	IfExists bool              `json:"if_exists,omitempty" doc:"Fail with not_found if there is none"`
}

// Secret describes a secret that the namespace's sandboxes may ask for. It never has the value.
type Secret struct {
	Name     string   `json:"name"`
	Variable string   `json:"variable"`
	Hosts    []string `json:"hosts,omitempty" doc:"The hosts that it is bound to"`
	Operator bool     `json:"operator,omitempty" doc:"The config file defines it, so it has no ID, version, times, labels or key"`

	ID      string            `json:"id,omitempty" doc:"Differs between two secrets that had the same name"`
	Version int64             `json:"version,omitempty" doc:"1 at first, and one more after each change"`
	Created time.Time         `json:"created,omitzero"`
	Updated time.Time         `json:"updated,omitzero"`
	Labels  map[string]string `json:"labels,omitempty"`
	KeyID   string            `json:"key_id,omitempty" doc:"Identifies the key that it is encrypted under"`

	Problem string   `json:"problem,omitempty" doc:"Why this daemon cannot give it to jobs"`
	Notices []string `json:"notices,omitempty" doc:"Only in the reply to a change"`
}

// RemovedSecret is the result of RemoveSecret.
type RemovedSecret struct {
	Removed string   `json:"removed" doc:"Its name"`
	Notices []string `json:"notices,omitempty" doc:"Which sandboxes still have it"`
}

// SetSecret makes or changes a secret. Once it has returned, new jobs on every daemon get the new value.
func (c *Client) SetSecret(ctx context.Context, name string, spec SecretSpec) (Secret, error) {
	if !utf8.ValidString(spec.Value) { // JSON would change it silently
		return Secret{}, &Error{Code: CodeInvalid, Message: "a secret's value must be UTF-8 text; encode other bytes, as with base64"}
	}
	return call[Secret](ctx, c, http.MethodPut, route("secrets", name), spec)
}

// Secret describes one secret.
func (c *Client) Secret(ctx context.Context, name string) (Secret, error) {
	return call[Secret](ctx, c, http.MethodGet, route("secrets", name), nil)
}

// Secrets lists the namespace's own secrets and those that the operator grants it, sorted by name.
func (c *Client) Secrets(ctx context.Context) ([]Secret, error) {
	return call[[]Secret](ctx, c, http.MethodGet, route("secrets"), nil)
}

// RemoveSecret deletes one of the namespace's own secrets. A sandbox that has it starts no job until
// it is set again, or dropped from the sandbox.
func (c *Client) RemoveSecret(ctx context.Context, name string) (RemovedSecret, error) {
	return call[RemovedSecret](ctx, c, http.MethodDelete, route("secrets", name), nil)
}
