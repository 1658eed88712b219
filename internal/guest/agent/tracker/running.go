package tracker

import (
	"math"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

const (
	// The jobs are frozen after a pass that took less than quickPass, or more than half as long as
	// the one before.
	quickPass = 200 * time.Millisecond

	leastFreezeLimit = 500 * time.Millisecond

	// For the first giveWayTime of a Send, each timeSlice of work is followed by a sleep, if the jobs
	// could use the CPU. So a burst of work keeps its speed, and its temporary files are never sent.
	giveWayTime = 10 * time.Second
	timeSlice   = 20 * time.Millisecond

	// writeTime is how long a write may go on after it has set its file's change time.
	writeTime = time.Second
)

// Jobs is what writes to the directory during a Send.
//
// Send passes over the changes while the jobs run, and freezes them only for a last pass over what
// they have changed meanwhile. If that pass takes too long, it thaws them and tries again with twice
// the limit. So a slow store does not hold the jobs up, and busy jobs are still mirrored.
type Jobs interface {
	// Freeze reports false if some job could not be frozen in time. thaw must be called either way.
	Freeze() (thaw func(), frozen bool, err error)
	// NeedCPU reports whether some job is waiting for a processor.
	NeedCPU() bool
}

// running is a Send beside jobs.
type running struct {
	*sender
	jobs Jobs

	began, sliceBegan time.Time
	sliceCPU          time.Duration // cpuTime at sliceBegan
	slept, frozenFor  time.Duration
}

// sendRunning returns proto.Sent.Cost.
func (s *sender) sendRunning(jobs Jobs) (cost time.Duration, err error) {
	cpuBefore := cpuTime()
	r := &running{sender: s, jobs: jobs, began: time.Now(), sliceBegan: time.Now(), sliceCPU: cpuBefore}
	err = r.send()
	return cpuTime() - cpuBefore + r.frozenFor - r.slept/proto.RestFactor, err
}

func (r *running) send() error {
	r.settled = coarseNow() - int64(writeTime)
	if err := r.sync(); err != nil {
		return err
	}
	for last := time.Duration(math.MaxInt64); ; {
		began, slept := time.Now(), r.slept
		r.pause = r.giveWay
		if err := r.pass(); err != nil {
			return err
		}
		r.pause = nil
		took := time.Since(began) - (r.slept - slept)
		shrinks := took > quickPass && took < last/2
		if last = took; shrinks {
			continue
		}
		if done, err := r.frozenPass(); err != nil {
			return err
		} else if done {
			return r.sync()
		}
	}
}

func (r *running) giveWay() {
	if time.Since(r.sliceBegan) < timeSlice || r.sliceBegan.Sub(r.began) > giveWayTime {
		return
	}
	if r.jobs.NeedCPU() {
		sleep := proto.RestFactor * min(cpuTime()-r.sliceCPU, 2*timeSlice)
		time.Sleep(sleep)
		r.slept += sleep
	}
	r.sliceBegan, r.sliceCPU = time.Now(), cpuTime()
}

// frozenPass reports whether the jobs were frozen for all of a pass.
func (r *running) frozenPass() (done bool, err error) {
	thaw, frozen, err := r.jobs.Freeze()
	thaw = sync.OnceFunc(thaw)
	defer thaw()
	if err != nil {
		return false, err
	} else if !frozen {
		thaw()
		select {
		case <-time.After(pollInterval):
		case <-r.ctx.Done():
		}
		return false, nil
	}
	began, limit := time.Now(), time.AfterFunc(r.freezeLimit, thaw)
	err = r.pass()
	r.frozenFor += min(time.Since(began), r.freezeLimit)
	if done = limit.Stop(); done {
		r.freezeLimit = max(leastFreezeLimit, 2*time.Since(began))
	} else {
		r.freezeLimit *= 2
	}
	return done, err
}

func cpuTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // it cannot fail
	return time.Duration(used.Nano())
}
