package sandbox

import (
	"cmp"
	"context"

	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// Preview is what Create would make of a spec.
type Preview struct {
	Sandbox model.Sandbox
	Config  model.ImageConfig
	WorkDir string // where jobs start
	// ImageID changes whenever the files of the image, or of the checkpoint, do.
	ImageID string
	// SecretVariables are those that its secrets set.
	SecretVariables []string
}

// Preview checks a spec, for a cold start, as Create does, and pulls its image if the store lacks it. It
// makes no sandbox.
func (m *Manager) Preview(ctx context.Context, spec model.Spec) (Preview, error) {
	record.ChooseName(&spec)
	r, from, err := m.previewRecord(ctx, spec)
	if err == nil {
		err = m.lifecycle.admitChosen(ctx, &r, from, nil)
	}
	var variables []string
	if err == nil {
		variables, err = m.secrets.Variables(ctx, r)
	}
	if err == nil && spec.From == "" {
		r.Root, err = m.images.Resolve(ctx, r.Image)
	}
	id := cmp.Or(from.ID, r.Root.Digest)
	if err == nil && id == "" {
		id, err = m.host.Fingerprint(true) // the built-in image has no digest
	}
	config := model.ImageConfig{Env: r.Root.Env, User: r.JobUser(), WorkDir: r.Root.WorkDir}
	return Preview{Sandbox: r.Describe(), Config: config, WorkDir: r.WorkDir(), ImageID: id, SecretVariables: variables}, err
}

// previewRecord returns the first record of a sandbox, and that of its checkpoint if it has one.
func (m *Manager) previewRecord(ctx context.Context, spec model.Spec) (first, from record.Record, err error) {
	if spec.From != "" {
		if from, err = m.checkpoints.whole(ctx, spec.From); err != nil {
			return first, from, err
		}
		spec.Image = cmp.Or(spec.Image, from.Image)
	}
	if m.policy.Now().FillDefaults(&spec); spec.From != "" {
		first, err = from.Derive(spec, false)
	} else {
		first, err = record.New(spec, m.policy.Now().Caps)
	}
	return first, from, err
}
