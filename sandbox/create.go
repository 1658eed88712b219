package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/model"
)

// Create makes a sandbox and starts it. If that fails, nothing of it remains.
func (m *Manager) Create(ctx context.Context, spec model.Spec) (model.Sandbox, error) {
	if err := m.chooseName(ctx, &spec); err != nil {
		return model.Sandbox{}, err
	}
	create := m.lifecycle.createNew
	if spec.From != "" {
		create = m.lifecycle.createFrom
	}
	err := create(ctx, spec)
	if err != nil && (!spec.IfAbsent || !errors.Is(err, errNameTaken)) {
		return model.Sandbox{}, err
	}
	return m.getMade(spec.Name)
}

// getMade is Get for a call that has had its effect, and so goes on if its caller hangs up.
func (m *Manager) getMade(name string) (model.Sandbox, error) {
	made, err := m.Get(m.tasks.ctx, name)
	return made, blameShutdown(m.tasks.ctx, err)
}

func (m *Manager) chooseName(ctx context.Context, spec *model.Spec) (err error) {
	if record.ChooseName(spec); spec.NameByID && spec.RepeatKey != "" {
		spec.IfAbsent = true
		spec.Name, err = m.records.NameForKey(ctx, spec.RepeatKey)
	}
	return err
}

func (l *lifecycle) createNew(ctx context.Context, spec model.Spec) error {
	l.policy.Now().FillDefaults(&spec)
	first, err := record.New(spec, l.policy.Now().Caps)
	if err == nil {
		err = l.admitChosen(ctx, &first, record.Record{}, spec.Headers)
	}
	if err != nil {
		return err
	}
	return l.registry.withLock(ctx, spec.Name, func(ctx context.Context) error { return l.create(ctx, first) })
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

// createFrom makes a sandbox of a checkpoint.
func (l *lifecycle) createFrom(ctx context.Context, spec model.Spec) error {
	checkpoint, err := l.checkpoints.whole(ctx, spec.From)
	if err != nil {
		return err
	}
	warm := checkpoint.HasMemory() && !spec.Cold
	spec.Image = cmp.Or(spec.Image, checkpoint.Image)
	l.policy.Now().FillDefaults(&spec)
	first, err := checkpoint.Derive(spec, warm)
	if err == nil {
		err = l.admitChosen(ctx, &first, checkpoint, spec.Headers)
	}
	if err == nil && warm {
		err = l.checkpoints.checkWarm(checkpoint)
	} else if err == nil {
		err = l.mountProvider.CheckBuckets(ctx, first, true) // a boot on stored disks would not insist
	}
	if err != nil {
		return err
	}
	return l.registry.withLock(ctx, spec.Name, func(ctx context.Context) error {
		tombstone, err := l.tombstone(ctx, spec.Name)
		if err != nil {
			return err
		}
		c, err := l.claimNew(ctx, tombstone, first)
		if err != nil {
			return err
		}
		state, err := l.storedInstant(ctx, checkpoint, warm)
		if err == nil {
			err = l.copyInstant(ctx, state, c, workspaceFor(spec.Workspace, checkpoint, workspaces.CopyOptions{MayExist: true, Boots: !warm}))
		}
		// If the disk is ahead of the workspace, a change to the workspace would discard the disk's newer writes.
		if err == nil && spec.StoreOwners && !warm && first.HasWorkspace() && first.Workspace == "" && !first.DiskAhead {
			err = l.workspaces.StoreOwners(ctx, c.Record(), checkpoint.Account)
		}
		if err != nil {
			return errors.Join(fmt.Errorf("sandbox %s was not made of checkpoint %s: %w", spec.Name, checkpoint.Name, err), l.erase(ctx, c, ""))
		}
		return l.startCopy(ctx, c, warm)
	})
}

// startCopy brings up a new sandbox that has its stored VM. If that fails, nothing of it remains.
func (l *lifecycle) startCopy(ctx context.Context, c *record.Claim, warm bool) error {
	if !warm {
		if err := l.boot(ctx, c, bootOptions{}); err != nil {
			return errors.Join(err, l.erase(ctx, c, ""))
		}
		return nil
	}
	v := newVM(l.parts, c)
	if err := v.restore(ctx); err != nil {
		err = fmt.Errorf("start sandbox %s: %w", v.name, v.guest.Explain(err))
		return errors.Join(err, v.end(ctx, err), l.erase(ctx, c, ""))
	}
	return v.thawAndServe(ctx)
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
	if first.ID == first.Name && tombstone.EverStored() {
		return nil, errcode.Errorf(errcode.Unavailable, "an earlier call with this idempotency key has just failed; try again")
	}
	capped := l.policy.Now().Caps.Sandboxes > 0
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
		err = l.policy.Now().MayHaveSandboxes(len(all))
	}
	if err != nil {
		return nil, errors.Join(err, l.erase(ctx, c, ""))
	}
	return c, nil
}
