package sandbox

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"wsfs/sandbox/model"
)

// Secrets is the secrets that the namespace's sandboxes may ask for. No call returns a value.
type Secrets struct{ parts *parts }

// Secrets returns the namespace's secrets.
func (m *Manager) Secrets() Secrets { return Secrets{m.parts} }

// Set makes or changes one of the namespace's own secrets. Once it has returned, new jobs on every
// daemon get the new value.
func (s Secrets) Set(ctx context.Context, spec model.SecretSpec) (model.Secret, error) {
	secret, err := s.parts.secrets.Set(ctx, spec)
	if keys := s.parts.secrets.Keys; err == nil && !keys.Configured() {
		secret.Notices = append(secret.Notices, fmt.Sprintf(
			"it is encrypted under the key in %s on host %s; keep a copy of that file, and give it to any other daemon with secret_keys",
			keys.Path(), s.parts.opts.HostName))
	}
	return secret, err
}

// Get describes a secret.
func (s Secrets) Get(ctx context.Context, name string) (model.Secret, error) {
	return s.parts.secrets.Get(ctx, name)
}

// List describes the namespace's own secrets and those that the policy grants it, in the order of their names.
func (s Secrets) List(ctx context.Context) ([]model.Secret, error) { return s.parts.secrets.List(ctx) }

// maxNamedUsers bounds the sandboxes that a notice names.
const maxNamedUsers = 10

// Remove deletes one of the namespace's own secrets, even if it is in use. A sandbox that has it
// then starts no job until it is set again or dropped, and a notice says so.
func (s Secrets) Remove(ctx context.Context, name string) (notices []string, _ error) {
	if err := s.parts.secrets.Remove(ctx, name); err != nil || s.parts.policy.Now().Secret(name) != nil {
		return nil, err
	}
	const effect = "start no job until it is set again, or `snapd update` drops it"
	records, err := s.parts.records.Records(ctx)
	if err != nil {
		return []string{fmt.Sprintf("sandboxes that have it %s; they are not known: %v", effect, err)}, nil
	}
	var users []string
	for _, r := range records {
		if slices.Contains(r.OwnSecrets, name) {
			users = append(users, r.Name)
		}
	}
	if more := len(users) - maxNamedUsers; more > 0 {
		users = append(users[:maxNamedUsers], fmt.Sprintf("and %d more", more))
	}
	if len(users) > 0 {
		notices = append(notices, fmt.Sprintf("these sandboxes have it, and %s: %s", effect, strings.Join(users, ", ")))
	}
	return notices, nil
}
