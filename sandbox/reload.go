package sandbox

import (
	"context"
	"errors"

	"wsfs/sandbox/policy"
)

// Policy returns the namespace's rules that are in force.
func (m *Manager) Policy() *policy.Namespace { return m.policy.Now() }

// SetPolicy puts other rules for the same namespace in force. It does not wait for a sandbox's lock.
//
// A running sandbox loses the connections that they forbid. One that has a bucket which they forbid
// is paused, as is one that has run for longer than they allow.
// Any other runs on, but cannot come up again until they allow it.
func (m *Manager) SetPolicy(rules *policy.Namespace) {
	m.policy.Set(rules)
	for _, v := range m.registry.all() {
		v.obeyPolicy()
	}
	m.tasks.others.Go(func() { portServer{m.parts}.checkRecords(m.tasks.untilStop) }) // a port may no longer be public
}

func (v *vm) obeyPolicy() {
	v.applyEgress()
	if v.lifecycle.allowsMounts(v.claim.Record()) != nil {
		v.tasks.others.Go(v.pauseWhileForbidden)
	}
}

// pauseWhileForbidden tries until the VM has ended, or the policy allows its buckets again.
func (v *vm) pauseWhileForbidden() {
	for {
		err := v.withLock(func(ctx context.Context) error {
			r := v.claim.Record()
			forbidden := v.lifecycle.allowsMounts(r)
			if forbidden == nil {
				return nil
			}
			v.claim.Notify("it is paused because the policy has changed: %v", forbidden)
			return v.lifecycle.audited("policy-pause", r, v.pause(ctx))
		})
		if err == nil || errors.Is(err, errShutdown) {
			return
		}
		v.log.Warn("cannot pause a sandbox whose bucket the policy no longer allows; trying again", "error", err)
		if !v.tasks.sleep(v.opts.Lease) {
			return
		}
	}
}
