package sandbox

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/keylock"
	"wsfs/internal/base/metrics"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/model"
)

// Checkpoints is the checkpoints of a namespace. They outlive the sandboxes that they were taken of.
type Checkpoints struct{ keeper *checkpointKeeper }

// Checkpoints returns the namespace's checkpoints.
func (m *Manager) Checkpoints() Checkpoints { return Checkpoints{m.checkpoints} }

// Create keeps a sandbox's workspace, root disk and memory as they are at one instant. A running
// sandbox is stopped for a moment, and runs on. The checkpoint of a stopped one is always cold.
func (c Checkpoints) Create(ctx context.Context, sandbox string, spec model.CheckpointSpec) (made model.Checkpoint, err error) {
	k := c.keeper
	if spec.Kind = cmp.Or(spec.Kind, model.KindUser); spec.Kind != model.KindUser && spec.Kind != model.KindStep {
		return made, errcode.Errorf(errcode.Invalid, "only the daemon makes checkpoints of the kind %.40q", spec.Kind)
	} else if isTemplateName(spec.Name) {
		return made, errcode.Errorf(errcode.Invalid, "names like %s are those of templates; choose another", spec.Name)
	} else if record.IsPeriodicName(spec.Name) {
		return made, errcode.Errorf(errcode.Invalid, "names like %s are those of periodic checkpoints; choose another", spec.Name)
	}
	err = k.lifecycle.change(ctx, sandbox, func(ctx context.Context, r record.Record, v *vm) error {
		if v == nil && (r.Lease != nil || r.Run != "" || r.NeverRan() || r.State == model.Removing) {
			return k.records.Refuse(r)
		}
		if v != nil && spec.Kind == model.KindStep { // as in `RUN mkdir /run/sshd`
			if err := v.guest.Flush(ctx, proto.Flush{RunDirs: true}); err != nil {
				return v.guest.CallError(err)
			}
		}
		stored, err := k.take(ctx, r, v, spec)
		made = stored.DescribeCheckpoint()
		return err
	})
	return made, err
}

// Get describes a checkpoint or a template.
func (c Checkpoints) Get(ctx context.Context, name string) (model.Checkpoint, error) {
	if isTemplateName(name) {
		template, err := c.keeper.template(ctx, name)
		return template.Describe(), err
	}
	r, err := c.keeper.stored.Existing(ctx, name)
	return r.DescribeCheckpoint(), err
}

// List describes the checkpoints and templates that have all the labels, in the order of their
// names. A label is K=V, or just K. Callers must not change the maps and slices in the result.
func (c Checkpoints) List(ctx context.Context, labels ...string) ([]model.Checkpoint, error) {
	all, err := c.keeper.stored.ListCheckpoints(ctx, labels...)
	if err != nil || len(labels) > 0 { // a template has no labels
		return all, err
	}
	templates, err := c.keeper.saved.Templates(ctx)
	for _, t := range templates {
		all = append(all, t.Describe())
	}
	slices.SortFunc(all, func(a, b model.Checkpoint) int { return strings.Compare(a.Name, b.Name) })
	return all, err
}

// Remove deletes a checkpoint or a template. Sandboxes that came from it are not affected.
func (c Checkpoints) Remove(ctx context.Context, name string) error {
	if !isTemplateName(name) {
		return c.keeper.remove(ctx, name, func(record.Record) bool { return true })
	}
	template, err := c.keeper.template(ctx, name)
	if err != nil {
		return err
	}
	return c.keeper.saved.DropTemplates(ctx, func(t saved.Template) bool { return t.Key == template.Key })
}

var isTemplateName = regexp.MustCompile(`^` + saved.TemplatePrefix + `[0-9a-f]{32}$`).MatchString

// checkpointKeeper makes and removes checkpoints. A checkpoint's record is claimed as a sandbox's
// is, under a lock of its own that is taken after the sandbox's.
type checkpointKeeper struct {
	*parts
	stored *record.Store
	locks  keylock.Locks
}

// withLock gives do the current record of a checkpoint, or a tombstone. Its context is the daemon's.
func (k *checkpointKeeper) withLock(ctx context.Context, name string, do func(context.Context, record.Record) error) error {
	unlock, err := k.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	r, err := k.stored.Current(ctx, name)
	if err != nil {
		return err
	}
	return blameShutdown(k.tasks.ctx, do(k.tasks.ctx, r))
}

// take makes a checkpoint of a sandbox whose lock the caller has, and whose VM is v if it runs here.
func (k *checkpointKeeper) take(ctx context.Context, r record.Record, v *vm, spec model.CheckpointSpec) (made record.Record, err error) {
	spec.Cold = spec.Cold || v == nil && !r.HasMemory()
	made, err = k.make(ctx, r, spec, func(use func(instant) error) error {
		return k.lifecycle.withInstant(ctx, r, v, !spec.Cold, "checkpointed", use)
	})
	if err == nil && v != nil && !spec.Cold {
		if err := v.claim.Update(ctx, func(r *record.Record) { r.NoteCheckpoint(made.Ref()) }); err != nil {
			v.log.Warn("a recovery will not go on from the newest checkpoint", "checkpoint", made.Name, "error", err)
		}
	}
	return made, err
}

// make stores a checkpoint of the instant that withInstant provides. If it fails, nothing remains.
// It then returns the tombstone, if it has written one.
func (k *checkpointKeeper) make(ctx context.Context, source record.Record, spec model.CheckpointSpec, withInstant func(func(instant) error) error) (made record.Record, err error) {
	first, err := source.NewCheckpoint(spec)
	if err != nil {
		return made, err
	}
	began := time.Now()
	defer func() { metrics.Transition("checkpoint", time.Since(began), err) }()
	err = k.withLock(ctx, spec.Name, func(ctx context.Context, before record.Record) error {
		c, err := k.claimName(ctx, before, first)
		if err != nil {
			return err
		}
		err = withInstant(func(state instant) error { return k.lifecycle.copyInstant(ctx, state, c, workspaces.CopyOptions{}) })
		savedID := c.Record().Saved
		if err == nil && spec.Cold {
			savedID, err = k.saved.DiscardMemory(ctx, c)
		}
		if err != nil {
			err = errors.Join(err, k.erase(ctx, c))
		} else {
			err = c.Release(ctx, func(r *record.Record) {
				r.Enter(storedState(!spec.Cold))
				r.Saved = savedID
			})
		}
		made = c.Record()
		return err
	})
	return made, err
}

// claimName stores the first record of a checkpoint. It clears away one that was cut short.
func (k *checkpointKeeper) claimName(ctx context.Context, before, first record.Record) (*record.Claim, error) {
	exists := errcode.Errorf(errcode.Exists, "checkpoint %s exists; choose another name, or run `snapd checkpoint rm %[1]s`", first.Name)
	if before.IsWhole() || before.Lease != nil {
		return nil, exists
	}
	if before.State != record.Removed {
		err := k.removeRecord(ctx, before)
		if err == nil {
			before, err = k.stored.Current(ctx, first.Name)
		}
		if err != nil {
			return nil, err
		} else if before.State != record.Removed {
			return nil, exists
		}
	}
	c, err := k.stored.Claim(ctx, before, func(r *record.Record) { *r = first })
	if errors.Is(err, record.ErrStale) {
		return nil, exists
	}
	return c, err
}

// remove deletes a checkpoint if it is selected.
func (k *checkpointKeeper) remove(ctx context.Context, name string, selected func(record.Record) bool) error {
	return k.withLock(ctx, name, func(ctx context.Context, r record.Record) error {
		if r.State == record.Removed {
			return k.stored.NotFound(r)
		} else if !selected(r) {
			return nil
		}
		return k.removeRecord(ctx, r)
	})
}

func (k *checkpointKeeper) removeRecord(ctx context.Context, r record.Record) error {
	busy := errcode.Errorf(errcode.Busy, "another daemon is making or removing checkpoint %s; try again", r.Name)
	if r.Lease != nil {
		return busy
	}
	c, err := k.stored.Claim(ctx, r, enter(model.Removing))
	if errors.Is(err, record.ErrStale) {
		return busy
	} else if err != nil {
		return err
	}
	return k.erase(ctx, c)
}

// erase deletes a claimed checkpoint, and ends the claim.
func (k *checkpointKeeper) erase(ctx context.Context, c *record.Claim) error {
	if err := k.lifecycle.deleteWorkspaces(ctx, c); err != nil {
		return errors.Join(err, c.Release(ctx, nil))
	}
	return c.Release(ctx, func(r *record.Record) {
		r.Notices = nil // no call would report them
		r.Bury("")
	})
}

// whole returns a checkpoint that sandboxes can start from. It needs no lock: if the checkpoint is
// removed meanwhile, copying it fails.
func (k *checkpointKeeper) whole(ctx context.Context, name string) (record.Record, error) {
	if isTemplateName(name) {
		return record.Record{}, errcode.Errorf(errcode.Invalid, "%s is a template, which new sandboxes of its image use by themselves", name)
	}
	r, err := k.stored.Existing(ctx, name)
	if err == nil && !r.IsWhole() {
		err = errcode.Errorf(errcode.WrongState, "checkpoint %s cannot be used: %s", name, r.DescribeCheckpoint().Problem)
	}
	return r, err
}

// confirm fails if r is a periodic checkpoint that is gone, since a later one takes the names of its workspaces.
func (k *checkpointKeeper) confirm(ctx context.Context, r record.Record) error {
	if r.Checkpoint.Kind != model.KindPeriodic {
		return nil
	}
	now, err := k.stored.Read(ctx, r.Name)
	if err == nil && !now.SameVersion(r) {
		return errcode.Errorf(errcode.NotFound, "checkpoint %s was removed while it was copied", r.Name)
	}
	return err
}

// checkWarm returns why this host cannot run the memory of a checkpoint.
func (k *checkpointKeeper) checkWarm(checkpoint record.Record) error {
	if err := k.host.CanRestore(checkpoint.Platform); err != nil {
		return errcode.Errorf(errcode.Incompatible, "the memory of checkpoint %s cannot run here: %v; --cold leaves it out, and boots on the disk", checkpoint.Name, err)
	}
	return nil
}

func (k *checkpointKeeper) template(ctx context.Context, name string) (saved.Template, error) {
	all, err := k.saved.Templates(ctx)
	if i := slices.IndexFunc(all, func(t saved.Template) bool { return saved.TemplatePrefix+t.Key == name }); i >= 0 {
		return all[i], nil
	}
	return saved.Template{}, cmp.Or(err, k.stored.NotFound(record.Record{Name: name}))
}

func (k *checkpointKeeper) dropOldTemplates(ctx context.Context) error {
	return k.saved.DropTemplates(ctx, func(t saved.Template) bool { return time.Since(t.Created) > cacheLife })
}

// unlessGone drops the error for a checkpoint that does not exist.
func unlessGone(err error) error {
	if errcode.Of(err) == errcode.NotFound {
		return nil
	}
	return err
}
