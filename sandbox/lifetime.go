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
	var nextExpiry time.Time // after a failure
	for ticks := time.Tick(lifetimeTick); ; {
		select {
		case <-v.guest.Context().Done():
			return
		case <-ticks:
		}
		var err error
		_, overdue := v.overdue()
		switch idleTime := v.claim.Record().IdlePause.Duration(); {
		case overdue > 0 && !time.Now().Before(nextExpiry):
			if err = v.withLock(v.expire); err != nil && v.claim.Record().OnTTL == model.TTLPause {
				nextExpiry = time.Now().Add(v.opts.Lease) // each try freezes the jobs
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

// overdue returns the time to live that applies, and a positive time if it ran out so long ago.
// The policy's cap bounds all the running time, however often a time to live begins again.
func (v *vm) overdue() (ttl, by time.Duration) {
	r, limit := v.claim.Record(), v.policy.Now().Caps.Lifetime
	ttl, end := r.TTL.Duration(), r.TTLEnd()
	if ttl == 0 || limit > 0 && r.OnTTL != "" && end > limit {
		ttl, end = limit, limit
	}
	if ttl == 0 {
		return 0, 0
	}
	return ttl, v.claim.RunningTime() - end
}

// expire does what the sandbox's OnTTL says.
func (v *vm) expire(ctx context.Context) error {
	ttl, overdue := v.overdue()
	if overdue <= 0 {
		return nil // an update has had the lock first
	}
	r := v.claim.Record()
	v.log.Info("a sandbox's time to live has run out", "action", cmp.Or(r.OnTTL, model.TTLRemove))
	var err error
	switch r.OnTTL {
	case model.TTLPause:
		defer time.AfterFunc(max(shutDownLimit-overdue, v.opts.GuestTimeout), v.kill).Stop()
		v.activity.enter(idlePausing)
		defer v.serveIfStillHere()
		err = v.pause(ctx)
	case model.TTLStop:
		defer time.AfterFunc(shutDownLimit, v.kill).Stop()
		err = v.stop(ctx)
	default:
		defer time.AfterFunc(shutDownLimit, v.kill).Stop()
		err = v.remove(ctx, removal{reason: fmt.Sprintf("its time to live (TTL) of %v ran out", ttl)})
	}
	return v.lifecycle.audited("ttl", r, err)
}
