package sandbox

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// checkpointPeriodically makes the checkpoints of Spec.CheckpointEvery, until the VM has ended. It
// counts running time, so a sandbox that pauses often gets them too.
func (v *vm) checkpointPeriodically() {
	r := v.claim.Record()
	every := r.CheckpointEvery.Duration()
	if every == 0 {
		return
	}
	for wait := max(every-(r.Ran-r.CheckpointedAt), lifetimeTick); ; wait = every {
		select {
		case <-v.guest.Context().Done():
			return
		case <-time.After(wait):
		}
		if err := v.withLock(v.takePeriodic); err != nil && !errors.Is(err, errShutdown) {
			v.claim.Notify("a periodic checkpoint has failed: %v", err)
		}
	}
}

func (v *vm) takePeriodic(ctx context.Context) error {
	// The name is recorded first, so that no crash leaves a checkpoint that nobody removes.
	id := cmp.Or(v.claim.Record().SpareID, record.NewID())
	name := record.PeriodicName(v.name, id)
	if err := v.claim.Update(ctx, func(r *record.Record) { r.Periodic, r.SpareID = append(slices.Clone(r.Periodic), name), "" }); err != nil {
		return err
	}
	r := v.claim.Record()
	made, err := v.checkpoints.take(ctx, r, v, model.CheckpointSpec{Name: name, Kind: model.KindPeriodic, Labels: r.Labels})
	if v.lifecycle.audited("checkpoint", r, err) != nil && !v.registry.has(v) {
		return err
	}
	unwanted := []string{name}
	if err == nil {
		unwanted = r.Periodic[:max(0, len(r.Periodic)-record.KeptCheckpoints)]
	}
	spareID, removeErr := v.checkpoints.removePeriodic(ctx, r, unwanted)
	if removeErr != nil {
		v.log.Warn("cannot remove a periodic checkpoint; the next one tries again", "error", removeErr)
		unwanted = nil
	}
	if made.State == record.Removed {
		spareID = id
	}
	return errors.Join(err, v.claim.Update(ctx, func(r *record.Record) {
		r.Periodic = slices.DeleteFunc(slices.Clone(r.Periodic), func(name string) bool { return slices.Contains(unwanted, name) })
		r.SpareID, r.CheckpointedAt = spareID, r.Ran
	}))
}

// removePeriodic removes those of the named checkpoints that are still periodic ones of a sandbox.
// It returns the ID of one that the next may take, if there is any.
func (k *checkpointKeeper) removePeriodic(ctx context.Context, of record.Record, names []string) (spareID string, err error) {
	for _, name := range names {
		var removed record.Record
		failed := k.remove(ctx, name, func(r record.Record) bool {
			if r.Checkpoint.Kind == model.KindPeriodic && r.Checkpoint.SandboxID == of.ID {
				removed = r
			}
			return removed.ID != ""
		})
		if failed == nil && removed.IsWhole() {
			spareID = removed.ID
		}
		err = errors.Join(err, unlessGone(failed))
	}
	return spareID, err
}
