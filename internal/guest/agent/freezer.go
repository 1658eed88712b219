package agent

import (
	"sync"
	"time"
)

// settleWait bounds the wait for processes to freeze or a mount to drain.
const settleWait = time.Minute

// freezer freezes and thaws all jobs, and counts the time spent unfrozen.
type freezer struct {
	mu     sync.Mutex // guards the fields below
	thawed *sync.Cond
	frozen bool // for the host, or for the bridge

	forHost, forBridge bool

	latest uint64        // the arrival number of the last call that took effect
	since  time.Time     // when the jobs were last thawed
	ran    time.Duration // unfrozen time before that
}

func newFreezer() *freezer {
	f := &freezer{since: time.Now()}
	f.thawed = sync.NewCond(&f.mu)
	return f
}

func (f *freezer) freeze(arrival uint64) error {
	if err := f.set(arrival, true); err != nil {
		return err
	}
	return awaitFrozen(settleWait)
}

func awaitFrozen(limit time.Duration) error {
	return awaitLine(jobsCgroup+"/cgroup.events", "frozen 1", limit)
}

// set freezes or thaws the jobs, unless a later call has already run. A freeze that the host gave
// up on must not undo the thaw that followed it.
func (f *freezer) set(arrival uint64, frozen bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if arrival < f.latest {
		return nil
	}
	f.latest, f.forHost = arrival, frozen
	return f.apply()
}

// hold freezes the jobs for the bridge, whatever the host wants, or ends that.
func (f *freezer) hold(frozen bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.forBridge = frozen
	return f.apply()
}

func (f *freezer) apply() error {
	frozen := f.forHost || f.forBridge
	if frozen == f.frozen {
		return nil
	}
	if err := writeSetting(jobsCgroup+"/cgroup.freeze", map[bool]string{false: "0", true: "1"}[frozen]); err != nil {
		return err
	}
	f.frozen = frozen
	if frozen {
		f.ran += time.Since(f.since)
	} else {
		f.since = time.Now()
		f.thawed.Broadcast()
	}
	return nil
}

// whileThawed waits until the jobs are thawed, and keeps them so while do runs. A fork into a
// frozen cgroup would block the forking thread, and with it the Go runtime.
func (f *freezer) whileThawed(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for f.frozen {
		f.thawed.Wait()
	}
	do()
}

// runningTime waits until the jobs are thawed, and returns the unfrozen time since boot.
func (f *freezer) runningTime() (d time.Duration) {
	f.whileThawed(func() { d = f.ran + time.Since(f.since) })
	return d
}
