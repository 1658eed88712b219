package sandbox

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// Update changes the settings of a sandbox: all that u gives, or none of them. It wakes no sandbox,
// and may be repeated.
func (m *Manager) Update(ctx context.Context, name string, u model.Update) (model.Sandbox, error) {
	l := m.lifecycle
	return l.transition(ctx, name, func(ctx context.Context, r record.Record, v *vm) error {
		if u.ID != "" && u.ID != r.ID {
			return errcode.Errorf(errcode.NotFound, "the sandbox that is now called %s has another ID", name)
		}
		if v != nil {
			r.Ran = v.claim.RunningTime()
		} else if err := l.checkUpdatable(r); err != nil {
			return err
		}
		next, err := r.Updated(u)
		if err == nil {
			err = l.admitUpdate(r, next, u)
		}
		if err == nil && !slices.Equal(next.Secrets, r.Secrets) {
			err = l.chooseSecrets(ctx, r, &next)
		}
		if err == nil && u.Headers != nil {
			next.Headers, err = l.secrets.SealHeaders(ctx, u.Headers)
		}
		if err != nil || len(u.Settings()) == 0 {
			return err
		}
		if v != nil {
			err = v.update(ctx, next)
		} else {
			err = l.updateStored(ctx, r, next)
		}
		if err == nil {
			l.events.report(r, model.SandboxEvent{Type: model.EventUpdate, Target: strings.Join(u.Settings(), ",")})
		}
		return err
	})
}

// checkUpdatable is for a sandbox that has no VM here.
func (l *lifecycle) checkUpdatable(r record.Record) error {
	if r.Lease != nil || r.State == model.Removing {
		return l.records.Refuse(r)
	}
	return checkComplete(r)
}

// admitUpdate returns why the policy does not allow what an update asks for. It does not judge the
// rest, so a sandbox that the policy has come to refuse can be mended step by step.
func (l *lifecycle) admitUpdate(before, next record.Record, u model.Update) error {
	rules := l.policy.Now()
	if err := rules.Fits(model.Sandbox{MemoryMiB: u.MemoryMiB, CPUs: u.CPUs, DiskBytes: u.DiskBytes}); err != nil {
		return err
	}
	if next.TTL != before.TTL || next.TTLFrom != before.TTLFrom {
		if err := rules.MayRun(next.Ran, next.TTL.Duration()); err != nil {
			return err
		}
	}
	_, err := rules.EgressOf(slices.DeleteFunc(slices.Clone(next.Egress), func(entry string) bool { return slices.Contains(before.Egress, entry) }))
	return err
}

// chooseSecrets checks that jobs can get the secrets that an update adds.
func (l *lifecycle) chooseSecrets(ctx context.Context, before record.Record, next *record.Record) error {
	if err := l.secrets.Choose(ctx, next, before); err != nil {
		return err
	}
	for _, secret := range l.secrets.Granted(*next) {
		if secret.Err != nil && !slices.Contains(before.Secrets, secret.Name) {
			return secret.Err
		}
	}
	return nil
}

func (l *lifecycle) updateStored(ctx context.Context, r, next record.Record) error {
	expires := next.ExpiresIn(r.State)
	if expires {
		if err := l.records.RemindOfExpiry(ctx, next, r.Changed); err != nil {
			return err
		}
	}
	if err := l.editStored(ctx, r, func(r *record.Record) { r.TakeSettings(next) }); err != nil || !expires {
		return err
	}
	// If the first reminder was due already, a daemon that read the old record may have dropped it.
	if err := l.records.RemindOfExpiry(ctx, next, r.Changed); err != nil {
		l.log.Warn("cannot renew the reminder of a sandbox that expires", "sandbox", r.Name, "error", err)
	}
	return nil
}

// update gives a running sandbox the settings of next. All that may fail comes before the write of
// the record, and the guest gains nothing until after it.
func (v *vm) update(ctx context.Context, next record.Record) error {
	before := v.claim.Record()
	if err := v.network.Prepare(ctx, v.policy.Now().EgressWithin(next.Egress)); err != nil {
		return fmt.Errorf("sandbox %s is not updated: %w", v.name, err)
	}
	if err := v.claim.Update(ctx, func(r *record.Record) { r.TakeSettings(next) }); err != nil {
		return err
	}
	if next.IdlePause != before.IdlePause {
		v.activity.touch()
	}
	v.applyEgress()
	return nil
}

// applyEgress lets the guest reach what both its record and the policy now allow.
func (v *vm) applyEgress() {
	v.applyingEgress.Lock()
	defer v.applyingEgress.Unlock()
	v.network.SetEgress(v.policy.Now().EgressWithin(v.claim.Record().Egress))
}
