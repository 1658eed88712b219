package sandbox

import (
	"context"

	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// Preview is what Create would make of a spec.
type Preview struct {
	Sandbox model.Sandbox
	Config  model.ImageConfig
	// ImageID changes whenever the files of the image do.
	ImageID string
	// SecretVariables are those that its secrets set.
	SecretVariables []string
}

// Preview checks a spec without From as Create does, and pulls its image if the store lacks it. It
// makes no sandbox.
func (m *Manager) Preview(ctx context.Context, spec model.Spec) (Preview, error) {
	record.ChooseName(&spec)
	m.policy.Now().FillDefaults(&spec)
	r, err := record.New(spec, m.policy.Now().Caps)
	if err == nil {
		err = m.lifecycle.admitChosen(ctx, &r, record.Record{}, nil)
	}
	var variables []string
	if err == nil {
		variables, err = m.secrets.Variables(ctx, r)
	}
	if err == nil {
		r.Root, err = m.images.Resolve(ctx, r.Image)
	}
	id := r.Root.Digest
	if err == nil && id == "" {
		id, err = m.host.Fingerprint(true) // the built-in image has no digest
	}
	config := model.ImageConfig{Env: r.Root.Env, User: r.Root.User, WorkDir: r.Root.WorkDir}
	return Preview{Sandbox: r.Describe(), Config: config, ImageID: id, SecretVariables: variables}, err
}
