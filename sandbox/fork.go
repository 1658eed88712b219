package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/model"
)

// Fork copies a running or paused sandbox as spec.Name. The copy runs if its source does. It has
// the source's settings, where spec gives no others; variables and labels are merged. Its workspace
// is private, unless spec names a new one.
//
// With spec.Cold it has no memory, so it boots, or is stopped if its source is paused.
func (m *Manager) Fork(ctx context.Context, name string, spec model.Spec) (model.Sandbox, error) {
	if err := m.chooseName(ctx, &spec); err != nil {
		return model.Sandbox{}, err
	} else if err := volume.CheckName("sandbox", spec.Name); err != nil {
		return model.Sandbox{}, err
	} else if spec.From != "" {
		return model.Sandbox{}, errcode.Errorf(errcode.Invalid, "a fork starts from its source; `snapd create --from` starts from a checkpoint")
	} else if name == spec.Name {
		return model.Sandbox{}, errExists(name)
	}
	var sourceRuns bool
	err := m.registry.withLock(ctx, min(name, spec.Name), func(ctx context.Context) error {
		return m.registry.withLock(ctx, max(name, spec.Name), func(ctx context.Context) (err error) {
			sourceRuns, err = m.lifecycle.fork(ctx, name, spec)
			return err
		})
	})
	if err != nil && (!spec.IfAbsent || !errors.Is(err, errNameTaken)) {
		return model.Sandbox{}, err
	} else if !sourceRuns || spec.Stored {
		return m.getMade(spec.Name)
	}
	bringUp := m.Resume
	if spec.Cold {
		bringUp = m.Start
	}
	copied, err := bringUp(m.tasks.ctx, spec.Name)
	if err != nil {
		// The call has had an effect, so its error must not look like one that allows a repeat.
		err = fmt.Errorf("the copy is made, but %w", errcode.Opaque(err))
	}
	return copied, err
}

// fork makes a copy that is paused or stopped, and reports whether the source is running.
func (l *lifecycle) fork(ctx context.Context, name string, spec model.Spec) (sourceRuns bool, err error) {
	source, v, err := l.readForChange(ctx, name)
	if err != nil {
		return false, err
	} else if v == nil && (source.State != model.Paused || source.Lease != nil) {
		return false, l.records.Refuse(source)
	}
	source.InheritSettings(&spec)
	first, err := source.Derive(spec, !spec.Cold)
	if err == nil {
		err = l.admitChosen(ctx, &first, source, spec.Headers)
	}
	if err != nil {
		return false, err
	}
	tombstone, err := l.tombstone(ctx, spec.Name)
	if err != nil {
		return false, err
	}
	c, err := l.claimNew(ctx, tombstone, first)
	if err != nil {
		return false, err
	}
	err = l.withInstant(ctx, source, v, !spec.Cold, "forked", func(state instant) error {
		return l.copyInstant(ctx, state, c, workspaceFor(spec.Workspace, source, workspaces.CopyOptions{Boots: spec.Cold && v != nil && !spec.Stored}))
	})
	if err == nil && first.ExpiresIn(storedState(!spec.Cold)) {
		err = l.records.RemindOfExpiry(ctx, c.Record(), time.Now())
	}
	if err != nil {
		return false, errors.Join(err, l.erase(ctx, c, ""))
	}
	return v != nil, c.Release(ctx, enter(storedState(!spec.Cold)))
}

// storedState is the state of a sandbox or checkpoint that is whole in the store.
func storedState(hasMemory bool) model.State {
	if hasMemory {
		return model.Paused
	}
	return model.Stopped
}

// Forks is List for the forks of the sandbox that now has a name. If none has it, there are none.
func (m *Manager) Forks(ctx context.Context, name string, labels ...string) ([]model.Sandbox, error) {
	if err := volume.CheckName("sandbox", name); err != nil {
		return nil, err
	}
	source, err := m.lifecycle.recordOf(ctx, name)
	if err != nil || source.ID == "" {
		return nil, err
	}
	all, err := m.List(ctx, labels...)
	return slices.DeleteFunc(all, func(s model.Sandbox) bool { return s.ForkedFromID != source.ID }), err
}
