package sandbox

import (
	"context"
	"maps"
	"slices"
	"strings"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox/policy"
)

// admit returns why a drain or the policy does not let a sandbox run. It is asked each
// time that one comes up, since the policy may have changed or be another host's.
func (m *Manager) admit(r record) error {
	if m.Draining() {
		return errDraining
	}
	if err := m.policy.Fits(r.describe()); err != nil {
		return err
	}
	if _, err := m.policy.Image(r.Image); err != nil {
		return err
	}
	for _, mt := range r.Mounts {
		if err := m.policy.MayUse(policy.Bucket{URL: mt.Source, ReadOnly: mt.ReadOnly, Endpoint: mt.Endpoint, Profile: mt.Profile}); err != nil {
			return err
		}
	}
	if _, err := m.policy.EgressOf(r.Egress); err != nil {
		return err
	}
	if len(m.readOnlyPaths(r)) > 0 && (r.Mode == client.Bridge || r.ModeInUse == client.Bridge || !r.hasWorkspace()) {
		return errcode.Errorf(errcode.Forbidden, "read-only paths, which --read-only-path or the operator's read_only_paths asks for, "+
			"can be enforced only on a workspace that is served by FUSE; leave out --workspace-mode bridge, and mount buckets with --mount")
	}
	_, err := m.policy.SecretValues(r.Secrets)
	return err
}

// readOnlyPaths returns what a guest may not change in its workspace, each as
// policy.CleanPath gives it.
func (m *Manager) readOnlyPaths(r record) []string {
	if r.ReadOnly {
		return nil // all of it is
	}
	return slices.Concat(r.ReadOnlyPaths, m.policy.ReadOnlyPaths)
}

// checkCount follows the storing of a new record. Of two daemons that do so at
// once, at least one therefore sees the other's.
func (m *Manager) checkCount(ctx context.Context) error {
	if m.policy.Caps.Sandboxes == 0 {
		return nil
	}
	all, err := m.List(ctx)
	if err != nil {
		return err
	}
	return m.policy.Holds(len(all))
}

// environment returns the variables of a sandbox's jobs. It holds secrets, which
// are read anew for each job and kept nowhere on the host.
func (m *Manager) environment(r record) (map[string]string, error) {
	secrets, err := m.policy.SecretValues(r.Secrets)
	env := map[string]string{}
	for _, setting := range r.Root.Env {
		if name, value, ok := strings.Cut(setting, "="); ok && name != "" {
			env[name] = value
		}
	}
	maps.Copy(env, r.Env)
	maps.Copy(env, secrets)
	return env, err
}

// entry describes what actor did to a sandbox, or was refused.
func (m *Manager) entry(actor, action string, r record, err error) audit.Entry {
	e := audit.Entry{Namespace: m.policy.Name(), Actor: actor, Action: action, Sandbox: r.Name, Labels: r.Labels, Outcome: audit.OK}
	if err == nil {
		return e
	}
	code := errcode.Of(err)
	e.Outcome, e.Code, e.Reason = audit.OutcomeOf(code), string(code), err.Error()
	return e
}

// audited records the outcome of what the daemon did by itself, and returns it.
func (m *Manager) audited(action string, r record, err error) error {
	m.opts.Audit.Record(m.entry("daemon", action, r, err))
	return err
}

// audit records what the guest did or tried. An error is a denial if it has the
// code forbidden or limit_reached.
func (v *vm) audit(action, target string, err error) {
	e := v.m.entry("guest", action, v.claim.record(), err)
	e.Target = target
	limiter, _ := v.denials.LoadOrStore(action+" "+e.Outcome, &audit.Limiter{Log: v.m.opts.Audit})
	limiter.(*audit.Limiter).Record(e)
}
