package dispatch

import (
	"context"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/fusemsg"
)

const (
	// maxWaitingBytes bounds the buffers of the requests that have to wait. Past it,
	// Handle waits too. It is more than a guest can have in flight.
	maxWaitingBytes = 72 << 20
	// goroutineCost is what each waiting request counts towards that, beside its buffers.
	goroutineCost = 16 << 10

	// killedPoll is how often an interrupted thread is checked for a fatal signal.
	killedPoll = 100 * time.Millisecond
)

// waiter is a request that runs on a goroutine of its own.
type waiter struct {
	ctx         context.Context
	cancel      context.CancelFunc
	thread      uint32
	interrupted bool // guarded by Dispatcher.mu
}

// serveLater copies a request, and starts a goroutine that serves it.
func (d *Dispatcher) serveLater(arrived time.Duration, request fusemsg.Request, replySize int, reply func([]byte)) {
	cost := int64(replySize + goroutineCost)
	mayOverflow := d.overflow != nil && request.Opcode() == fusemsg.Write
	if !mayOverflow {
		cost += int64(len(request))
	}
	if d.budget.Acquire(d.ctx, cost) != nil {
		return // the Dispatcher is closed
	}
	var saved savedRequest
	if mayOverflow {
		var err error
		if saved, err = d.overflow.save(d.ctx, request); err != nil {
			d.budget.Release(cost)
			return // the Dispatcher is closed
		}
	} else {
		saved = saveInMemory(request, func() {})
	}
	id, w := request.ID(), &waiter{thread: request.Thread()}
	w.ctx, w.cancel = context.WithCancel(d.ctx)
	d.mu.Lock()
	d.waiters[id] = w
	d.mu.Unlock()
	d.running.Go(func() {
		out := getBuffer(replySize)
		err := saved(w.ctx, func(request []byte) { d.serve(w.ctx, d.mayWait, arrived, request, *out, reply) })
		if err != nil {
			reply(fusemsg.AppendReply((*out)[:0], id, syscall.Errno(d.service.Failed(err))))
		}
		w.cancel()
		d.mu.Lock()
		delete(d.waiters, id)
		d.mu.Unlock()
		putBuffer(out)
		d.budget.Release(cost)
	})
}

// waiterContext returns the context of a request that may wait.
func (d *Dispatcher) waiterContext(h *fuse.InHeader) context.Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	if w := d.waiters[h.Unique]; w != nil {
		return w.ctx
	}
	return d.ctx
}

// idle reports whether no request is waiting.
func (d *Dispatcher) idle() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.waiters) == 0
}

// interrupt serves INTERRUPT, which says that a waiting thread got a signal. On a disk
// most signals do not disturb a call, so only a fatal one cancels the request. The kernel
// reports only the first signal, so we poll for a fatal one until the request ends.
func (d *Dispatcher) interrupt(id uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	w := d.waiters[id]
	if w == nil || w.interrupted || d.service.Killed == nil {
		return
	}
	w.interrupted = true
	d.running.Go(func() {
		for {
			select {
			case <-w.ctx.Done():
				return
			case <-time.After(killedPoll):
				if d.service.Killed(w.thread) {
					w.cancel()
				}
			}
		}
	})
}
