package record

import (
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

// TTLEnd returns the value of Ran at which the time to live runs out, if there is one.
func (r *Record) TTLEnd() time.Duration { return r.TTLFrom + r.TTL.Duration() }

// TTLLeft returns what remains of the time to live after so much running time.
func (r *Record) TTLLeft(ran time.Duration) time.Duration {
	if r.TTL == 0 {
		return 0
	}
	return max(0, r.TTLEnd()-ran)
}

// RenewTTL begins the time to live again for a sandbox that it has paused or stopped.
func (r *Record) RenewTTL() {
	if r.OnTTL != "" && r.TTL > 0 && r.Ran >= r.TTLEnd() {
		r.TTL, r.TTLFrom = max(r.TTL, r.RenewedTTL), r.Ran
	}
}

// WakesForCalls reports whether a call that needs the guest resumes the sandbox while it is paused.
func (r *Record) WakesForCalls() bool {
	return r.Moving || r.AutoResume == model.ResumeAlways || r.AutoResume == "" && r.IdlePause != 0
}

// WakesForPorts is WakesForCalls for a connection to one of the guest's ports.
func (r *Record) WakesForPorts() bool { return r.Moving || r.AutoResume != model.ResumeNever }

// ExpiresIn reports whether ExpirePaused applies in a state.
func (r *Record) ExpiresIn(state model.State) bool {
	return r.ExpirePaused > 0 && (state == model.Paused || state == model.Stopped && r.StopsForPause() && !r.DiskAhead)
}

// StopsForPause reports whether a stop takes the place of a pause, as for a sandbox that its time to live stops.
func (r *Record) StopsForPause() bool { return r.OnTTL == model.TTLStop || r.ExpireStopped }

// setChoices stores the choices that are given, with the defaults as empty.
func (r *Record) setChoices(onTTL model.TTLAction, resume model.AutoResume) error {
	switch onTTL {
	case "":
	case model.TTLRemove, model.TTLPause, model.TTLStop:
		r.OnTTL = unless(model.TTLRemove, onTTL)
	default:
		return errcode.Errorf(errcode.Invalid, "--on-ttl is remove, pause or stop")
	}
	switch resume {
	case "":
	case model.ResumeDefault, model.ResumeAlways, model.ResumeNever:
		r.AutoResume = unless(model.ResumeDefault, resume)
	default:
		return errcode.Errorf(errcode.Invalid, "--auto-resume is default, always or never")
	}
	return nil
}
