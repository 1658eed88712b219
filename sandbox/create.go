package sandbox

import (
	"context"
	"errors"
	"fmt"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// Create makes a sandbox and starts it. If that fails, nothing of it remains.
func (m *Manager) Create(ctx context.Context, spec model.Spec) (model.Sandbox, error) {
	m.policy.FillDefaults(&spec)
	first, err := record.New(spec, m.policy.Caps)
	if err == nil {
		err = m.lifecycle.admit(first)
	}
	if err != nil {
		return model.Sandbox{}, err
	}
	err = m.registry.withLock(ctx, spec.Name, func(ctx context.Context) error { return m.lifecycle.create(ctx, first) })
	if err != nil && (!spec.IfAbsent || !errors.Is(err, errNameTaken)) {
		return model.Sandbox{}, err
	}
	return m.Get(m.tasks.ctx, spec.Name)
}

func (l *lifecycle) create(ctx context.Context, first record.Record) error {
	tombstone, err := l.tombstone(ctx, first.Name)
	if err != nil {
		return err
	}
	// The pull comes before the claim, so that a slow registry leaves no sandbox "starting".
	if first.Root, err = l.images.Resolve(ctx, first.Image); err != nil {
		return err
	}
	c, err := l.claimNew(ctx, tombstone, first)
	if err != nil {
		return err
	}
	if err := newVM(l.parts, c).boot(ctx, bootOptions{}); err != nil {
		return errors.Join(err, l.erase(ctx, c, ""))
	}
	return nil
}

var errNameTaken = errcode.New(errcode.Exists, "exists; choose another name")

func errExists(name string) error {
	return fmt.Errorf("sandbox %s %w, or run `snapd rm %[1]s`", name, errNameTaken)
}

// tombstone returns the record of a name that no sandbox has.
func (l *lifecycle) tombstone(ctx context.Context, name string) (record.Record, error) {
	r, err := l.records.Current(ctx, name)
	if err == nil && r.State != record.Removed {
		err = errExists(name)
	}
	return r, err
}

// claimNew stores the first record of a sandbox, if the policy allows one more.
func (l *lifecycle) claimNew(ctx context.Context, tombstone, first record.Record) (*record.Claim, error) {
	capped := l.policy.Caps.Sandboxes > 0
	if capped {
		if err := l.counting.Acquire(ctx, 1); err != nil {
			return nil, err
		}
		defer l.counting.Release(1)
	}
	c, err := l.claim(ctx, tombstone, func(r *record.Record) { *r = first })
	if errors.Is(err, record.ErrStale) {
		return nil, errExists(first.Name)
	} else if err != nil || !capped {
		return c, err
	}
	// The count follows the write. Of two daemons that create at once, at least one
	// therefore sees the other's sandbox.
	all, err := l.records.List(ctx)
	if err == nil {
		err = l.policy.MayHaveSandboxes(len(all))
	}
	if err != nil {
		return nil, errors.Join(err, l.erase(ctx, c, ""))
	}
	return c, nil
}
