package sandbox

import (
	"slices"
	"sync"
	"time"

	"wsfs/internal/base/errcode"
)

// phase says what a VM on this host is doing, as far as that matters to a new call. The
// record says "running" in all of them.
type phase int

const (
	// serving takes calls. That includes the time of a pause or stop that a user asked for:
	// a call then fails with the VM, or goes on if that change is undone.
	serving phase = iota
	// idlePausing and moving are a pause that the daemon makes because the sandbox is idle or out
	// of time, or because of a drain. A call waits for the pause, and then resumes the sandbox.
	idlePausing
	moving
	// killed is a VM that was ended on purpose. Whoever has the sandbox's lock stores it as
	// stopped, rather than lost.
	killed
)

// nextPhases has the phases that may follow each phase.
var nextPhases = map[phase][]phase{
	serving:     {idlePausing, moving, killed},
	idlePausing: {serving, killed},
	moving:      {serving, killed},
}

// maxCalls bounds the calls that users have waiting in one guest.
const maxCalls = 256

// activity is a VM's phase, and its use by callers. One lock guards both, so no call
// begins between the check that a VM is idle and the start of its pause.
type activity struct {
	mu       sync.Mutex
	phase    phase
	calls    int
	lastUsed time.Time // when the last call ended
}

func (a *activity) current() phase {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.phase
}

// enter changes the phase, unless nextPhases forbids that.
func (a *activity) enter(next phase) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if slices.Contains(nextPhases[a.phase], next) {
		a.phase = next
	}
}

// touch makes the VM count as used just now.
func (a *activity) touch() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.lastUsed = time.Now()
}

// isIdle reports whether nobody has used the VM for d.
func (a *activity) isIdle(d time.Duration) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.isIdleLocked(d)
}

func (a *activity) isIdleLocked(d time.Duration) bool {
	return a.phase == serving && a.calls == 0 && time.Since(a.lastUsed) >= d
}

// beginIdlePause enters the phase idlePausing if the VM is still idle.
func (a *activity) beginIdlePause(d time.Duration) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.isIdleLocked(d) {
		return false
	}
	a.phase = idlePausing
	return true
}

// beginCall counts a call until endCall. It reports false if the call must wait for a pause.
func (a *activity) beginCall(sandbox string) (begun bool, _ error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.phase == idlePausing || a.phase == moving {
		return false, nil
	}
	if a.calls >= maxCalls {
		return false, errcode.Errorf(errcode.Limit, "sandbox %s has %d calls waiting; let some finish", sandbox, maxCalls)
	}
	a.calls++
	return true, nil
}

func (a *activity) endCall() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.calls, a.lastUsed = a.calls-1, time.Now()
}

// endLook is endCall for a call that does not put off an idle pause.
func (a *activity) endLook() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.calls--
}
