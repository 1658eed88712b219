package device

import (
	"bytes"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// burstLength is how many requests make a burst, and how often in one the
	// escort looks where the caller runs.
	burstLength = 48
	// patience is how long the loop may go without a request while it escorts.
	patience = time.Millisecond

	minHoldOff = 2 * time.Millisecond
	maxHoldOff = 256 * time.Millisecond
)

// escort keeps the read loop's thread on the core of a program that sends one
// request after another. The two then take turns there. Left to itself, the
// scheduler gives each a core, and every reply has to wake a halted one, which in
// a virtual machine costs several times what serving the request does.
//
// The program only stays on a core that looks idle, so the thread runs as
// SCHED_IDLE meanwhile. Anything else that wants the core would then starve it. So
// a watchdog ends the escort as soon as requests stop being served, and after a
// starvation the next one is put off for longer each time.
type escort struct {
	device  int
	thread  int
	allowed unix.CPUSet
	usable  bool

	served   atomic.Uint64
	serving  atomic.Bool // a request has been read and not yet answered
	active   atomic.Bool
	lowering atomic.Bool // the loop is about to change its own policy
	burst    int         // requests since the last look; only the loop uses it
	core     int         // that the loop was last moved to; likewise
	stat     [512]byte

	begun chan struct{}
	ended chan struct{}

	mu      sync.Mutex // taken by the loop only while it has its usual priority
	holdOff time.Duration
	next    time.Time
}

// newEscort is called on the loop's thread, which is locked to its goroutine.
func newEscort(device int) *escort {
	e := &escort{device: device, thread: unix.Gettid(), begun: make(chan struct{}, 1), ended: make(chan struct{})}
	e.usable = unix.SchedGetaffinity(0, &e.allowed) == nil && e.allowed.Count() > 1 && canLeaveIdlePolicy()
	go e.watch()
	return e
}

func setPolicy(thread int, policy uint32) error {
	return unix.SchedSetAttr(thread, &unix.SchedAttr{Policy: policy}, 0)
}

// canLeaveIdlePolicy tries it on a thread that ends afterwards. It takes the
// capability SYS_NICE, or a limit that allows raising priorities. A process that
// was given another priority keeps it, and goes without an escort.
func canLeaveIdlePolicy() bool {
	return onSpareThread(func() bool {
		now, err := unix.SchedGetAttr(0, 0)
		return err == nil && now.Policy == unix.SCHED_NORMAL && now.Nice == 0 &&
			setPolicy(0, unix.SCHED_IDLE) == nil && setPolicy(0, unix.SCHED_NORMAL) == nil
	})
}

func (e *escort) close() {
	close(e.begun)
	<-e.ended
}

// slept tells the escort that the loop had to wait for a request.
func (e *escort) slept(d time.Duration) {
	if d > patience {
		e.burst = 0
	}
}

// note is told of each request that was answered in place, and who sent it.
func (e *escort) note(caller uint32) {
	e.served.Add(1)
	if e.burst++; e.burst < burstLength || caller == 0 || !e.usable {
		return
	}
	e.burst = 0
	if e.active.Load() {
		if core := e.coreOf(caller); core != e.core {
			e.moveTo(core)
		}
		// The watchdog may have ended the escort just before that move.
		if !e.active.Load() {
			_ = unix.SchedSetaffinity(0, &e.allowed)
		}
		return
	}
	e.mu.Lock()
	due := time.Now().After(e.next)
	e.mu.Unlock()
	if due && e.moveTo(e.coreOf(caller)) {
		// The watchdog repeats its rescue until the loop has been seen past this.
		e.lowering.Store(true)
		e.active.Store(true)
		e.begun <- struct{}{}
		_ = setPolicy(0, unix.SCHED_IDLE) // without it the escort only helps less
		e.lowering.Store(false)
	}
}

func (e *escort) moveTo(core int) bool {
	if core < 0 || !e.allowed.IsSet(core) {
		return false
	}
	var only unix.CPUSet
	only.Set(core)
	e.core = core
	return unix.SchedSetaffinity(0, &only) == nil
}

// coreOf returns where a thread last ran, or -1.
func (e *escort) coreOf(thread uint32) int {
	fd, err := unix.Open("/proc/"+strconv.Itoa(int(thread))+"/stat", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1
	}
	n, _ := unix.Read(fd, e.stat[:])
	_ = unix.Close(fd)
	return parseCore(e.stat[:max(n, 0)])
}

// parseCore reads the 39th field. The second is a name, which may hold anything.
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

func (e *escort) watch() {
	defer close(e.ended)
	for range e.begun {
		start, first := time.Now(), e.served.Load()
		for before := ^uint64(0); e.served.Load() != before; time.Sleep(patience) {
			before = e.served.Load()
		}
		waiting, _ := unix.Poll([]unix.PollFd{{Fd: int32(e.device), Events: unix.POLLIN}}, 0)
		// An escort that ends at once was as useless as one that starved.
		starved := waiting > 0 || e.serving.Load() || e.served.Load()-first < burstLength
		for again := true; again; {
			again = e.lowering.Load()
			if _ = setPolicy(e.thread, unix.SCHED_NORMAL); again { // shown to work by canLeaveIdlePolicy
				time.Sleep(patience)
			}
		}

		e.mu.Lock()
		if time.Since(start) > 16*patience {
			e.holdOff = 0
		}
		if starved {
			e.holdOff = min(max(2*e.holdOff, minHoldOff), maxHoldOff)
			e.next = time.Now().Add(e.holdOff)
		}
		e.active.Store(false)
		_ = unix.SchedSetaffinity(e.thread, &e.allowed)
		e.mu.Unlock()
	}
}
