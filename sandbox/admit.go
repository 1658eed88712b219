package sandbox

import (
	"context"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

// admit returns why a drain or the policy does not let a sandbox run here. It is asked each
// time that one comes up, since the policy may have changed, or be another host's.
func (l *lifecycle) admit(r record.Record) error {
	if l.registry.draining.Load() {
		return ErrDraining
	}
	if err := l.allows(r); err != nil {
		return err
	}
	// Only the operator's secrets are checked: a lost key must not keep a sandbox from coming up.
	for _, secret := range l.secrets.Granted(r) {
		if secret.Err != nil {
			return secret.Err
		}
	}
	return nil
}

// admitChosen is admit for a record whose settings a caller has just chosen. from is the same
// sandbox before that, or what it is a copy of, or else zero. It seals headers into r. If they are nil, r keeps from's.
func (l *lifecycle) admitChosen(ctx context.Context, r *record.Record, from record.Record, headers []model.HeaderRule) (err error) {
	if err := l.secrets.Choose(ctx, r, from); err != nil {
		return err
	}
	if r.Headers = from.Headers; headers != nil {
		if r.Headers, err = l.secrets.SealHeaders(ctx, headers); err != nil {
			return err
		}
	}
	return l.admit(*r)
}

// allows returns why the policy does not let a sandbox run, apart from its secrets.
func (l *lifecycle) allows(r record.Record) error {
	if err := l.policy.Now().Fits(r.Describe()); err != nil {
		return err
	}
	if _, err := l.policy.Now().Image(r.Image); err != nil {
		return err
	}
	if err := l.allowsMounts(r); err != nil {
		return err
	}
	if _, err := l.policy.Now().EgressOf(r.Egress); err != nil {
		return err
	}
	if len(l.mountProvider.ReadOnlyPaths(r)) > 0 && (r.Mode == model.Bridge || r.ModeInUse == model.Bridge || !r.HasWorkspace()) {
		return errcode.Errorf(errcode.Forbidden, "read-only paths, which --read-only-path or the operator's read_only_paths asks for, "+
			"can be enforced only on a workspace that is served by FUSE; leave out --workspace-mode bridge, and mount buckets with --mount")
	}
	return nil
}

func (l *lifecycle) allowsMounts(r record.Record) error {
	for _, m := range r.Mounts {
		if err := l.policy.Now().MayUse(policy.Bucket{URL: m.Source, ReadOnly: m.ReadOnly, Endpoint: m.Endpoint, Profile: m.Profile, Anonymous: m.Anonymous}); err != nil {
			return err
		}
	}
	return nil
}
