package sandbox

import (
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
	if err := l.policy.Now().Fits(r.Describe()); err != nil {
		return err
	}
	if _, err := l.policy.Now().Image(r.Image); err != nil {
		return err
	}
	for _, m := range r.Mounts {
		if err := l.policy.Now().MayUse(policy.Bucket{URL: m.Source, ReadOnly: m.ReadOnly, Endpoint: m.Endpoint, Profile: m.Profile, Anonymous: m.Anonymous}); err != nil {
			return err
		}
	}
	if _, err := l.policy.Now().EgressOf(r.Egress); err != nil {
		return err
	}
	if len(l.mountProvider.ReadOnlyPaths(r)) > 0 && (r.Mode == model.Bridge || r.ModeInUse == model.Bridge || !r.HasWorkspace()) {
		return errcode.Errorf(errcode.Forbidden, "read-only paths, which --read-only-path or the operator's read_only_paths asks for, "+
			"can be enforced only on a workspace that is served by FUSE; leave out --workspace-mode bridge, and mount buckets with --mount")
	}
	_, err := l.policy.Now().SecretValues(r.Secrets)
	return err
}
