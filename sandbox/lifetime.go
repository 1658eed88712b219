package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"wsfs/sandbox/model"
)

const (
	// lifetimeTick is how closely a time to live and an idle time are kept to.
	lifetimeTick = time.Second

	// shutDownLimit is how long a guest can draw out its end past its time to live.
	shutDownLimit = 15 * time.Minute
)

// enforceLifetime pauses the VM when it is idle, and ends it when its time to live has run out.
// It follows changes of both, tries again what fails, and returns when the VM has ended.
func (v *vm) enforceLifetime() {
	idle := idleWatch{checked: time.Now()}
	var firstTry, nextTry time.Time // of an expiry
	for ticks := time.Tick(lifetimeTick); ; {
		select {
		case <-v.guest.Context().Done():
			return
		case <-ticks:
		}
		var err error
		action, overdue := v.overdue()
		if overdue <= 0 || firstTry.IsZero() {
			firstTry = time.Now()
		}
		switch idleTime := v.claim.Record().IdlePause.Duration(); {
		case overdue > 0 && !time.Now().Before(nextTry):
			err = v.withLock(func(ctx context.Context) error { return v.expire(ctx, firstTry) })
			if err != nil && action == model.TTLPause {
				nextTry = time.Now().Add(v.opts.Lease) // each try freezes the jobs
			}
		case idleTime > 0 && time.Since(idle.checked) >= idleTime/idleChecks:
			if idle.check(v) >= idleTime && v.activity.isIdle(idleTime) {
				err = v.withLock(v.pauseIfIdle)
			}
		}
		if err != nil && !errors.Is(err, errShutdown) {
			v.log.Warn("cannot keep to a sandbox's lifetime settings", "error", err)
		}
	}
}

// overdue returns what ends the sandbox's running time, and a positive time if that ran out so long ago.
// The policy's cap bounds all the running time, however often a time to live begins again. The cap may
// be newer than the sandbox, so it pauses one that its own time to live would not yet remove.
func (v *vm) overdue() (action model.TTLAction, by time.Duration) {
	r, limit := v.claim.Record(), v.policy.Now().Caps.Lifetime
	switch {
	case limit > 0 && (r.TTL == 0 || r.TTLEnd() > limit):
		return cmp.Or(r.OnTTL, model.TTLPause), v.claim.RunningTime() - limit
	case r.TTL > 0:
		return cmp.Or(r.OnTTL, model.TTLRemove), v.claim.RunningTime() - r.TTLEnd()
	}
	return "", 0
}

// expire does what overdue says. It may have failed since firstTry.
func (v *vm) expire(ctx context.Context, firstTry time.Time) error {
	action, overdue := v.overdue()
	if overdue <= 0 {
		return nil // an update has had the lock first
	}
	r := v.claim.Record()
	v.log.Info("a sandbox's time to live has run out", "action", action)
	var err error
	switch action {
	case model.TTLPause:
		limit := max(shutDownLimit-time.Since(firstTry), v.opts.GuestTimeout)
		defer time.AfterFunc(limit, v.kill).Stop()
		v.activity.enter(idlePausing)
		defer v.serveIfStillHere()
		err = v.pause(ctx)
	case model.TTLStop:
		defer time.AfterFunc(shutDownLimit, v.kill).Stop()
		err = v.stop(ctx)
	default:
		defer time.AfterFunc(shutDownLimit, v.kill).Stop()
		err = v.remove(ctx, removal{reason: fmt.Sprintf("its time to live (TTL) of %v ran out", r.TTL.Duration())})
	}
	return v.lifecycle.audited("ttl", r, err)
}
