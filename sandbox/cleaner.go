package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/stash"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// cacheLife is how long a template or a step of a build is kept at most. One that is still wanted is
// made again. A tombstone keeps notices that nobody has seen for as long.
const cacheLife = 14 * 24 * time.Hour

// cleaner removes from the store what crashes have left, and the caches that nobody uses. The
// collector then frees their data. Every step is safe beside any other work, another cleaner's too.
type cleaner struct {
	*parts
	times gcTimes
}

// lastCleaning is the stored note of when a daemon last began to clean the namespace.
type lastCleaning struct {
	Format int       `json:"format"`
	Began  time.Time `json:"began"`
}

const lastCleaningKey = "gc/cleaned"

// runIfDue runs unless a daemon has begun to within the last period.
func (c cleaner) runIfDue(ctx context.Context) error {
	objects, key := c.store.Objects(), c.store.Key(lastCleaningKey)
	data, info, err := objects.Get(ctx, key, objstore.Range{})
	if err != nil && !errors.Is(err, objstore.ErrNotFound) {
		return err
	}
	var last lastCleaning
	if json.Unmarshal(data, &last) == nil && time.Since(last.Began).Abs() < c.times.every {
		return nil
	}
	if data, err = json.Marshal(lastCleaning{Format: 1, Began: time.Now().UTC()}); err == nil {
		_, err = objects.Put(ctx, key, data, objstore.Condition{ETag: info.ETag, Absent: info.ETag == ""})
	}
	if errors.Is(err, objstore.ErrConflict) {
		return nil
	} else if err != nil {
		return err
	}
	return c.run(ctx)
}

// run goes on after a failure, so that one thing which cannot be removed keeps no other.
func (c cleaner) run(ctx context.Context) error {
	// An owner's record is stored before anything that it owns. So with the listings in this order,
	// whatever has no owner in a later one has lost it.
	heads, headsErr := c.store.Heads(ctx, nil)
	reminders, remindersErr := c.records.Reminders(ctx)
	index, indexErr := c.records.Index(ctx)
	checkpoints, checkpointsErr := c.checkpoints.stored.Records(ctx)
	sandboxes, sandboxesErr := c.records.Records(ctx)
	if err := errors.Join(checkpointsErr, sandboxesErr); err != nil {
		return err
	}
	err := errors.Join(headsErr, remindersErr, indexErr, c.saved.DropUnusedTemplates(ctx, heads, c.times.unusedLife), c.checkpoints.dropOldTemplates(ctx), c.events.Expire(ctx),
		c.secrets.Reseal(ctx))
	if _, failed := stash.Expire(ctx, c.store); failed != nil {
		err = errors.Join(err, failed)
	}
	for _, r := range sandboxes {
		err = errors.Join(err, c.cleanSandbox(ctx, r))
	}

	owners, ownersErr := record.OwnersAmong(slices.Concat(sandboxes, checkpoints))
	neededSteps := c.neededSteps(sandboxes, checkpoints)
	for _, r := range checkpoints {
		if c.isCutShortOrOld(r) || ownersErr == nil && hasLostItsUse(r, owners, neededSteps) {
			err = errors.Join(err, unlessGone(c.checkpoints.remove(ctx, r.Name, r.SameVersion)))
		}
	}
	if ownersErr != nil {
		return errors.Join(err, fmt.Errorf("what has no owner stays: %w", ownersErr))
	}
	for _, reminder := range reminders {
		if !owners.HasSandbox(reminder.Sandbox) {
			err = errors.Join(err, c.records.DropReminder(ctx, reminder))
		}
	}
	for id, name := range index {
		if !owners.HasID(id) {
			err = errors.Join(err, c.records.DropFromIndex(ctx, id, name))
		}
	}
	if headsErr != nil {
		return err
	}
	for _, h := range heads {
		if c.isOld(h.Created) {
			err = errors.Join(err, c.workspaces.DropIfOwnerless(ctx, h, owners), c.workspaces.DropOwnerlessSnapshots(ctx, h, owners, c.records))
		}
	}
	return errors.Join(err, c.images.DropUnnamed(ctx, heads))
}

// isOld reports whether the grace period has passed since a time.
func (c cleaner) isOld(since time.Time) bool { return time.Since(since) >= c.times.grace }

// cleanSandbox does what a listed record calls for, unless the record has changed since.
func (c cleaner) cleanSandbox(ctx context.Context, listed record.Record) error {
	if listed.Lease != nil || !c.isOld(listed.Changed) {
		return nil
	}
	var do func(context.Context, record.Record) error
	switch reason := whyUnwanted(listed); {
	case listed.State == record.Removed && (listed.Reason == "" || time.Since(listed.Changed) > cacheLife):
		return c.records.DropNotices(ctx, listed) // with no reason, no later call reports them
	case reason != "":
		do = func(ctx context.Context, r record.Record) error { return c.remove(ctx, r, reason) }
	case listed.IsWhole() && listed.Run == "" && len(c.recovery.runsNotKept(ctx, listed)) < len(listed.LeftBehind):
		do = c.recovery.releaseKeptRuns
	default:
		return nil
	}
	err := c.scheduler.withLock(ctx, listed.Name, func(ctx context.Context) error {
		r, err := c.records.Current(ctx, listed.Name)
		if err != nil || !r.SameVersion(listed) || r.Lease != nil {
			return err
		} else if err := c.recovery.checkSwept(r); err != nil {
			return err
		}
		return do(ctx, r)
	})
	if errors.Is(err, record.ErrTakenOver) {
		return nil
	}
	return err
}

// whyUnwanted returns the reason to remove a sandbox that nobody holds and that can be of no use, or "".
func whyUnwanted(r record.Record) string {
	switch {
	case r.State == model.Removing:
		return "an earlier removal had been cut short"
	case r.State == model.Lost && r.Copying:
		return "it was a copy that was cut short"
	case record.IsAbandonedBuild(r.Describe()):
		return "its build was cut short"
	}
	return ""
}

func (c cleaner) remove(ctx context.Context, r record.Record, reason string) error {
	if r.HasNamedWorkspace() {
		if err := c.workspaces.CanDropPauseSnapshotsUnattended(ctx, r); err != nil {
			return fmt.Errorf("sandbox %s is not removed: %w", r.Name, err)
		}
	}
	return c.lifecycle.audited("clean-up", r, c.lifecycle.removeStored(ctx, r, removal{reason: reason}))
}

func (c cleaner) isCutShortOrOld(checkpoint record.Record) bool {
	if checkpoint.IsWhole() {
		return checkpoint.Checkpoint.Kind == model.KindStep && time.Since(checkpoint.Created) > cacheLife
	}
	// Its lease may only seem to have run out, if this host's clock is ahead.
	return checkpoint.Checkpoint.Kind != "" && checkpoint.Lease == nil && c.isOld(checkpoint.Changed)
}

// hasLostItsUse reports whether a checkpoint is a periodic one whose sandbox is gone, or a step that nothing needs.
func hasLostItsUse(checkpoint record.Record, owners record.Owners, neededSteps map[string]bool) bool {
	of := checkpoint.Checkpoint
	return checkpoint.IsWhole() && !owners.HasID(of.SandboxID) &&
		(of.Kind == model.KindPeriodic || of.Kind == model.KindStep && !neededSteps[of.SandboxID])
}

// neededSteps returns the IDs of the sandboxes whose steps the next build is likely to use. Those
// are the young steps, and all that they, a sandbox or another kind of checkpoint have come from.
func (c cleaner) neededSteps(sandboxes, checkpoints []record.Record) map[string]bool {
	steps := map[record.Ref]record.Record{}
	for _, r := range checkpoints {
		if r.Checkpoint.Kind == model.KindStep {
			steps[r.Ref()] = r
		}
	}
	needed := map[string]bool{}
	for _, r := range slices.Concat(sandboxes, checkpoints) {
		from := r.From
		if r.Checkpoint.Kind == model.KindStep {
			if time.Since(r.Created) > c.times.unusedLife {
				continue
			}
			from = r.Ref()
		}
		// All the steps that one sandbox has made have its From.
		for step, ok := steps[from]; ok && !needed[step.Checkpoint.SandboxID]; step, ok = steps[step.From] {
			needed[step.Checkpoint.SandboxID] = true
		}
	}
	return needed
}
