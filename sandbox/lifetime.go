package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
)

const (
	// lifetimeTick is how closely a time to live and an idle time are kept to.
	lifetimeTick = time.Second

	// lastWordsLimit is how long a guest can draw out its end past its time to live.
	lastWordsLimit = 15 * time.Minute

	// idleChecks is how often in an idle time a guest is asked for its jobs.
	idleChecks = 4
)

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

// keepTime pauses a VM that is idle, and removes one whose time has run out.
// What fails is tried again.
func (v *vm) keepTime() {
	r := v.claim.record()
	idle, ttl := seconds(r.IdlePauseSeconds), cmp.Or(seconds(r.TTLSeconds), v.m.policy.Caps.Lifetime)
	if idle == 0 && ttl == 0 {
		return
	}
	ends, checked, busy := time.Now().Add(ttl-r.Ran), time.Now(), false
	for ticks := time.Tick(lifetimeTick); ; {
		select {
		case <-v.life.Done():
			return
		case <-ticks:
		}
		var err error
		switch {
		case ttl > 0 && time.Now().After(ends):
			err = v.inTurn(func(ctx context.Context) error {
				v.log.Info("removing a sandbox whose time to live has run out")
				defer time.AfterFunc(lastWordsLimit, v.killOnPurpose).Stop()
				reason := fmt.Sprintf("its time to live (TTL) of %v ran out", ttl)
				return v.m.audited("ttl", r, v.remove(ctx, removal{reason: reason}))
			})
		case idle > 0 && time.Since(checked) >= idle/idleChecks:
			// A job may have run until just now if it did at the last check.
			wasBusy := busy
			if checked, busy = time.Now(), v.hasWork(); busy || wasBusy {
				v.touch()
			} else if v.idleFor(idle, false) {
				err = v.inTurn(func(ctx context.Context) error { return v.doze(ctx, idle) })
			}
		}
		if err != nil && !errors.Is(err, errShutdown) {
			v.log.Warn("cannot keep to a sandbox's lifetime settings", "error", err)
		}
	}
}

// inTurn runs a change that the daemon makes by itself, unless the VM has ended.
func (v *vm) inTurn(do func(context.Context) error) error {
	return v.m.change(v.m.ctx, v.name, func(ctx context.Context) error {
		if v.m.vm(v.name) != v {
			return nil
		}
		return do(ctx)
	})
}

// hasWork reports whether a job other than a service runs, or may do.
func (v *vm) hasWork() bool {
	ctx, cancel := v.deadline(v.life, 0)
	defer cancel()
	jobs, err := v.guest.Jobs(ctx)
	return err != nil || slices.ContainsFunc(jobs, func(j proto.Job) bool { return !j.Done && !j.Service })
}

func (v *vm) touch() {
	v.m.mu.Lock()
	defer v.m.mu.Unlock()
	v.used = time.Now()
}

// idleFor reports whether nobody has used the VM for so long. If so, doze makes
// later calls wait for the pause, and then wake the sandbox.
func (v *vm) idleFor(d time.Duration, doze bool) bool {
	v.m.mu.Lock()
	defer v.m.mu.Unlock()
	idle := v.calls == 0 && v.commands.Load() == 0 && time.Since(v.used) >= d
	v.dozing = idle && doze
	return idle
}

func (v *vm) doze(ctx context.Context, idle time.Duration) error {
	if !v.idleFor(idle, true) {
		return nil
	}
	v.log.Info("pausing a sandbox that is idle")
	err := v.m.audited("idle-pause", v.claim.record(), v.pause(ctx))
	v.m.mu.Lock()
	defer v.m.mu.Unlock()
	v.dozing, v.used = false, time.Now()
	return err
}

// use returns the vm of a sandbox for one call, until done. It waits for one
// that is on its way up, and wakes one that pauses when idle or is moving.
func (m *Manager) use(ctx context.Context, name string) (v *vm, done func(), err error) {
	for {
		m.mu.Lock()
		v, turn := m.vms[name], m.turns[name]
		if v != nil && !v.dozing && !v.claim.moving.Load() {
			defer m.mu.Unlock()
			traceOf(ctx, name).find(Finding{Acted: true})
			if v.calls >= maxCalls {
				return nil, nil, errcode.Errorf(errcode.Limit, "sandbox %s has %d calls waiting; let some finish", name, maxCalls)
			}
			v.calls++
			return v, func() {
				m.mu.Lock()
				defer m.mu.Unlock()
				v.calls, v.used = v.calls-1, time.Now()
			}, nil
		}
		m.mu.Unlock()
		if turn != nil {
			select {
			case <-turn:
				continue
			case <-ctx.Done():
				return nil, nil, context.Cause(ctx)
			}
		}
		r, err := m.existing(ctx, name)
		if err != nil {
			return nil, nil, err
		} else if r.Lease != nil && r.Lease.Home == m.home && m.changing(name) {
			continue // it came up during the read
		} else if r.State != client.Paused || r.IdlePauseSeconds == 0 && !r.Moving {
			return nil, nil, refusal(r)
		} else if err := m.resumeForCall(ctx, name); err != nil && !awaitHandOver(ctx, r, err) {
			return nil, nil, err
		}
	}
}
