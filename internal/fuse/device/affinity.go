package device

import (
	"bytes"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
)

const (
	// burstLength is how many requests make a burst. During one, it is also how often
	// the loop checks on which core the caller runs.
	burstLength = 48
	// burstGap is the time without a request after which a burst is over.
	burstGap = time.Millisecond
	// maxBurstRequest keeps large writes from counting: their time goes to copying.
	maxBurstRequest = 64 << 10

	minBackoff = 2 * time.Millisecond
	maxBackoff = 256 * time.Millisecond
)

// affinity keeps the read loop's thread on the core of a program that sends a burst of
// requests, so that the two alternate there. Otherwise the scheduler gives each a core,
// and every reply has to wake a halted one. In a virtual machine that costs several times
// as much as serving the request.
//
// The program only stays on a core that looks idle, so the thread runs as SCHED_IDLE
// during the burst. Any other thread that wants the core would then starve it. So a
// watchdog restores the thread as soon as requests stop being served. After each
// starvation, the loop waits longer before it shares a core again.
//
// It only affects speed. Nothing but readLoop calls it.
type affinity struct {
	device  int
	thread  int // the read loop's
	allowed unix.CPUSet
	usable  bool

	served   atomic.Uint64 // requests that were answered in place
	serving  atomic.Bool   // a request has been read and not yet answered
	active   atomic.Bool   // the loop is on the caller's core
	lowering atomic.Bool   // the loop is about to change its own policy

	// Only the loop uses these.
	burst int       // requests since it last checked the caller's core
	core  int       // the core that it last moved to
	stat  [512]byte // a buffer for /proc/THREAD/stat

	begun chan struct{} // wakes the watchdog; closed to end it
	ended chan struct{} // closed when the watchdog has ended

	mu      sync.Mutex // guards the fields below; the loop takes it only at its usual priority
	backoff time.Duration
	next    time.Time // when the loop may share a core again
}

// newAffinity is called on the loop's thread, which is locked to its goroutine.
func newAffinity(device int) *affinity {
	a := &affinity{device: device, thread: unix.Gettid(), begun: make(chan struct{}, 1), ended: make(chan struct{})}
	a.usable = unix.SchedGetaffinity(0, &a.allowed) == nil && a.allowed.Count() > 1 && canLeaveIdlePolicy()
	go a.watch()
	return a
}

func setPolicy(thread int, policy uint32) error {
	return unix.SchedSetAttr(thread, &unix.SchedAttr{Policy: policy}, 0)
}

// canLeaveIdlePolicy reports whether a thread can return from SCHED_IDLE, by trying it on
// a spare one. That takes the capability SYS_NICE, or a resource limit that allows raising
// priorities. It reports false for a process that was given another priority, which must
// keep it.
func canLeaveIdlePolicy() bool {
	return onSpareThread(func() bool {
		current, err := unix.SchedGetAttr(0, 0)
		return err == nil && current.Policy == unix.SCHED_NORMAL && current.Nice == 0 &&
			setPolicy(0, unix.SCHED_IDLE) == nil && setPolicy(0, unix.SCHED_NORMAL) == nil
	})
}

func (a *affinity) close() {
	close(a.begun)
	<-a.ended
}

// sharesCore reports whether the loop is on the caller's core, where it must not spin.
func (a *affinity) sharesCore() bool { return a.active.Load() }

// afterSleep is called when the loop had to wait for a request.
func (a *affinity) afterSleep(d time.Duration) {
	if d > burstGap {
		a.burst = 0
	}
}

func (a *affinity) beforeRequest() { a.serving.Store(true) }

// beforeReply must come before the write, which gives the core to the caller.
func (a *affinity) beforeReply() { a.serving.Store(false) }

// afterRequest counts a request that was answered in place. After a burst of them, it
// moves the loop to the caller's core.
func (a *affinity) afterRequest(request fusemsg.Request) {
	if unanswered := a.serving.Swap(false); unanswered || len(request) >= maxBurstRequest {
		return
	}
	a.served.Add(1)
	a.burst++
	caller := request.Thread()
	if a.burst < burstLength || caller == 0 || !a.usable {
		return
	}
	a.burst = 0
	if a.active.Load() {
		if core := a.coreOf(caller); core != a.core {
			a.moveTo(core)
		}
		// The watchdog may have restored the thread just before that move.
		if !a.active.Load() {
			_ = unix.SchedSetaffinity(0, &a.allowed)
		}
		return
	}
	a.mu.Lock()
	due := time.Now().After(a.next)
	a.mu.Unlock()
	if due && a.moveTo(a.coreOf(caller)) {
		// While lowering is set, the watchdog restores the policy again and again.
		a.lowering.Store(true)
		a.active.Store(true)
		a.begun <- struct{}{}
		_ = setPolicy(0, unix.SCHED_IDLE) // a failure only makes sharing the core less effective
		a.lowering.Store(false)
	}
}

func (a *affinity) moveTo(core int) bool {
	if core < 0 || !a.allowed.IsSet(core) {
		return false
	}
	var only unix.CPUSet
	only.Set(core)
	a.core = core
	return unix.SchedSetaffinity(0, &only) == nil
}

// coreOf returns where a thread last ran, or -1.
func (a *affinity) coreOf(thread uint32) int {
	fd, err := unix.Open("/proc/"+strconv.Itoa(int(thread))+"/stat", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1
	}
	n, _ := unix.Read(fd, a.stat[:])
	_ = unix.Close(fd)
	return parseCore(a.stat[:max(n, 0)])
}

// parseCore returns the 39th field of /proc/THREAD/stat, or -1. The second field is a name
// in parentheses, which may contain any character.
func parseCore(stat []byte) int {
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	const index = 39 - 3
	if len(fields) > index+1 {
		if core, err := strconv.Atoi(string(fields[index])); err == nil && core >= 0 {
			return core
		}
	}
	return -1
}

// watch is the watchdog. After each burst it restores the loop's policy and its set of
// cores.
func (a *affinity) watch() {
	defer close(a.ended)
	for range a.begun {
		start, first := time.Now(), a.served.Load()
		for before := ^uint64(0); a.served.Load() != before; time.Sleep(burstGap) {
			before = a.served.Load()
		}
		waiting, _ := unix.Poll([]unix.PollFd{{Fd: int32(a.device), Events: unix.POLLIN}}, 0)
		// A burst that ends at once gained nothing, so it counts as a starvation.
		starved := waiting > 0 || a.serving.Load() || a.served.Load()-first < burstLength
		for again := true; again; {
			again = a.lowering.Load()
			_ = setPolicy(a.thread, unix.SCHED_NORMAL) // canLeaveIdlePolicy has shown that it works
			if again {
				time.Sleep(burstGap)
			}
		}

		a.mu.Lock()
		if time.Since(start) > 16*burstGap {
			a.backoff = 0
		}
		if starved {
			a.backoff = min(max(2*a.backoff, minBackoff), maxBackoff)
			a.next = time.Now().Add(a.backoff)
		}
		a.active.Store(false)
		_ = unix.SchedSetaffinity(a.thread, &a.allowed)
		a.mu.Unlock()
	}
}
