package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/internal/guest/proto"
)

const (
	// lifetimeTick is how closely a time to live and an idle time are kept to.
	lifetimeTick = time.Second

	// shutDownLimit is how long a guest can draw out its end past its time to live.
	shutDownLimit = 15 * time.Minute

	// idleChecks is how often in an idle time a guest is asked for its jobs.
	idleChecks = 4
)

// enforceLifetime pauses the VM when it is idle, and removes it when its time to live has
// run out. It tries again what fails, and returns when the VM has ended.
func (v *vm) enforceLifetime() {
	r := v.claim.Record()
	idleTime, ttl := r.IdlePause.Duration(), cmp.Or(r.TTL.Duration(), v.policy.Now().Caps.Lifetime)
	if idleTime == 0 && ttl == 0 {
		return
	}
	ends, lastCheck, hadJobs := time.Now().Add(ttl-r.Ran), time.Now(), false
	for ticks := time.Tick(lifetimeTick); ; {
		select {
		case <-v.guest.Context().Done():
			return
		case <-ticks:
		}
		var err error
		switch {
		case ttl > 0 && time.Now().After(ends):
			err = v.withLock(func(ctx context.Context) error { return v.expire(ctx, ttl) })
		case idleTime > 0 && time.Since(lastCheck) >= idleTime/idleChecks:
			lastCheck = time.Now()
			hasJobs := v.hasJobs()
			if hasJobs || hadJobs { // a job of the last check may have run until just now
				v.activity.touch()
			} else if v.activity.isIdle(idleTime) {
				err = v.withLock(func(ctx context.Context) error { return v.pauseIfIdle(ctx, idleTime) })
			}
			hadJobs = hasJobs
		}
		if err != nil && !errors.Is(err, errShutdown) {
			v.log.Warn("cannot keep to a sandbox's lifetime settings", "error", err)
		}
	}
}

func (v *vm) expire(ctx context.Context, ttl time.Duration) error {
	v.log.Info("removing a sandbox whose time to live has run out")
	defer time.AfterFunc(shutDownLimit, v.kill).Stop()
	r, reason := v.claim.Record(), fmt.Sprintf("its time to live (TTL) of %v ran out", ttl)
	return v.lifecycle.audited("ttl", r, v.remove(ctx, removal{reason: reason}))
}

// hasJobs reports whether a job other than a service runs, or whether that is unknown.
func (v *vm) hasJobs() bool {
	ctx, cancel := v.guest.Deadline(v.guest.Context(), 0)
	defer cancel()
	jobs, err := v.guest.Agent.Jobs(ctx)
	return err != nil || slices.ContainsFunc(jobs, func(j proto.Job) bool { return !j.Done && !j.Service })
}

func (v *vm) pauseIfIdle(ctx context.Context, idleTime time.Duration) error {
	if v.mounts.Workspace.HasCommands() || !v.activity.beginIdlePause(idleTime) {
		return nil
	}
	defer v.serveIfStillHere()
	defer v.activity.touch() // after a failure, the next try comes one idle time later
	v.log.Info("pausing a sandbox that is idle")
	return v.lifecycle.audited("idle-pause", v.claim.Record(), v.pause(ctx))
}
