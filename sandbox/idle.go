package sandbox

import (
	"context"
	"errors"
	"slices"
	"time"

	"wsfs/internal/guest/proto"
)

const (
	// idleChecks is how often in an idle time a guest is asked what it does.
	idleChecks = 4

	// busyPercent is the share of one CPU, between two checks, above which processes count as active.
	busyPercent = 10
	// busySamplePercent replaces busyPercent for the released agent, whose short sample includes itself.
	busySamplePercent = 50
)

// idleWatch finds out when a guest was last active. That is while a job runs, and while what
// finished jobs have left in the background is busy or writes to a mount. Services never count.
//
// Neither FUSE nor a bridge can tell whose write a change is. So a change counts as the background's
// unless only services were seen to write.
type idleWatch struct {
	checked time.Time
	hadJobs bool
	last    *proto.Activity // as of checked; nil if it is not known

	busy  time.Time // when a job last ran, or the background last used the CPU
	wrote time.Time // when the background may last have written
}

// check asks the guest, and returns for how long it has done nothing.
func (w *idleWatch) check(v *vm) time.Duration {
	ctx, cancel := v.guest.Deadline(v.guest.Context(), 0)
	defer cancel()
	jobs, err := v.guest.Agent.Jobs(ctx)
	if err == nil {
		err = w.askBackground(ctx, v, jobs)
	}
	w.checked = time.Now()
	hasJobs := err != nil || slices.ContainsFunc(jobs, func(j proto.Job) bool { return !j.Done && !j.Service })
	if hasJobs || w.hadJobs { // a job of the last check may have run until just now
		w.busy = w.checked
	}
	w.hadJobs = hasJobs
	return w.quietFor(v.mounts.LastChange())
}

func (w *idleWatch) askBackground(ctx context.Context, v *vm, jobs []proto.Job) error {
	now, err := v.guest.Agent.Activity(ctx)
	if err == nil {
		w.note(now)
		return nil
	}
	w.last = nil
	if refused, ok := errors.AsType[*proto.Error](err); !ok || refused.Code != proto.CodeUnknownOp {
		return err
	}
	// The released agent has only totals, which are the background's if there has been no service.
	if slices.ContainsFunc(jobs, func(j proto.Job) bool { return j.Service }) {
		return nil
	}
	used, err := v.guest.Agent.Usage(ctx)
	if used.Tasks > 0 {
		w.wrote = time.Now()
		if used.CPUPercent > busySamplePercent {
			w.busy = w.wrote
		}
	}
	return err
}

// note compares the guest's counters with those of the last check.
func (w *idleWatch) note(now proto.Activity) {
	last := w.last
	w.last = &now
	if last == nil {
		if now.Processes > 0 {
			w.busy = time.Now() // it takes a second look to tell
		}
		return
	}
	if now.CPU-last.CPU > time.Since(w.checked)/100*busyPercent {
		w.busy = time.Now()
	}
	if now.Processes+last.Processes > 0 && (now.Writes != last.Writes || now.ServiceWrites == last.ServiceWrites) {
		w.wrote = time.Now()
	}
}

// quietFor is given the time of the last change to a mount, whoever made it.
func (w *idleWatch) quietFor(changed time.Time) time.Duration {
	return min(time.Since(w.busy), max(time.Since(w.wrote), time.Since(changed)))
}

func (v *vm) pauseIfIdle(ctx context.Context) error {
	idleTime := v.claim.Record().IdlePause.Duration() // an update may have had the lock first
	if idleTime == 0 || v.mounts.Workspace.HasCommands() || !v.activity.beginIdlePause(idleTime) {
		return nil
	}
	defer v.serveIfStillHere()
	defer v.activity.touch() // after a failure, the next try comes one idle time later
	v.log.Info("pausing a sandbox that is idle")
	return v.lifecycle.audited("idle-pause", v.claim.Record(), v.pause(ctx))
}
