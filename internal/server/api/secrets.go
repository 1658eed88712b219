package api

import (
	"context"
	"net/http"

	"wsfs/client"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

// auditSecret keeps only a valid name, since another may be a value in the wrong place.
func auditSecret(ctx context.Context, name string) {
	if volume.CheckName("secret", name) == nil {
		entryOf(ctx).Target = name
	}
}

type secretInput struct {
	Secret string `path:"secret"`
}

func toSecret(s model.Secret) client.Secret { return client.Secret(s) }

// secretRoutes are never forwarded, since no daemon holds a secret.
func (s *server) secretRoutes() {
	secrets := s.Manager.Secrets()
	route(s, "set-secret", http.MethodPut, "/secrets/{secret}", "Make or change one of the namespace's own secrets",
		func(ctx context.Context, in *struct {
			Secret string `path:"secret"`
			Body   client.SecretSpec
		}) (client.Secret, error) {
			auditSecret(ctx, in.Secret)
			b := in.Body
			result, err := secrets.Set(ctx, model.SecretSpec{
				Name: in.Secret, Value: b.Value, Variable: b.Variable, Hosts: b.Hosts, Labels: b.Labels, IfAbsent: b.IfAbsent, IfExists: b.IfExists,
			})
			return toSecret(result), err
		})
	route(s, "list-secrets", http.MethodGet, "/secrets", "List the secrets that the namespace's sandboxes may ask for, without their values",
		func(ctx context.Context, _ *struct{}) ([]client.Secret, error) {
			result, err := secrets.List(ctx)
			return convert(result, toSecret), err
		})
	route(s, "get-secret", http.MethodGet, "/secrets/{secret}", "Describe a secret, without its value",
		func(ctx context.Context, in *secretInput) (client.Secret, error) {
			auditSecret(ctx, in.Secret)
			result, err := secrets.Get(ctx, in.Secret)
			return toSecret(result), err
		})
	route(s, "remove-secret", http.MethodDelete, "/secrets/{secret}", "Delete one of the namespace's own secrets, even if it is in use",
		func(ctx context.Context, in *secretInput) (client.RemovedSecret, error) {
			auditSecret(ctx, in.Secret)
			notices, err := secrets.Remove(ctx, in.Secret)
			return client.RemovedSecret{Removed: in.Secret, Notices: notices}, err
		})
}
