package workspacefs

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/bits"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/metrics"
	"wsfs/internal/storage/pack"
	"wsfs/internal/workspace/vfs"
)

const (
	inHeaderSize  = 40
	outHeaderSize = 16

	opForget      = 2
	opRead        = 15
	opWrite       = 16
	opGetXattr    = 22
	opListXattr   = 23
	opInit        = 26
	opReadDir     = 28
	opInterrupt   = 36
	opDestroy     = 38
	opBatchForget = 42
	opReadDirPlus = 44

	// maxWaitingBytes bounds the buffers of the requests that have to wait. Past
	// it, Handle waits too; it is more than a guest can have in flight.
	maxWaitingBytes = 72 << 20
	goroutineCost   = 16 << 10 // counts towards it for each request
	// maxReadInPlace keeps large reads, which are mostly read-ahead, from holding
	// up other requests, and lets them use other cores.
	maxReadInPlace = 256 << 10
)

// served gives the size of the fixed part of each request that is served. The
// kernel remembers ENOSYS for any other and does without: notably OPEN, OPENDIR
// and FLUSH, which is what makes handles stateless, and the lock requests, which
// keeps locks in the kernel.
var served = map[uint32]int{
	1: 0, opForget: 8, 3: 16, 4: 88, 5: 0, 6: 0, // LOOKUP FORGET GETATTR SETATTR READLINK SYMLINK
	8: 16, 9: 8, 10: 0, 11: 0, 12: 8, 13: 8, // MKNOD MKDIR UNLINK RMDIR RENAME LINK
	opRead: 40, opWrite: 40, 17: 0, 18: 24, 20: 16, // READ WRITE STATFS RELEASE FSYNC
	21: 8, opGetXattr: 8, opListXattr: 8, 24: 0, // SETXATTR GETXATTR LISTXATTR REMOVEXATTR
	opInit: 16, opReadDir: 40, 30: 16, opInterrupt: 8, opDestroy: 0, // INIT READDIR FSYNCDIR
	opBatchForget: 8, 43: 32, opReadDirPlus: 40, 45: 16, // FALLOCATE RENAME2
	46: 24, 47: 56, 51: 16, // LSEEK COPY_FILE_RANGE TMPFILE
}

// MustWait is the status of a request that cannot be answered in place.
const MustWait = fuse.Status(syscall.EINPROGRESS)

var (
	order   = binary.NativeEndian
	started = time.Now()
)

// sinceStart reads one clock, where time.Now reads two.
func sinceStart() time.Duration { return time.Since(started) }

// Handle serves one request, and may change its bytes but does not keep them.
// Calls must not overlap.
//
// If the request is due a reply, Handle calls reply once: before it returns if
// this host has all that the answer needs, and else later from another
// goroutine. The bytes are valid only during that call.
func (d *Dispatcher) Handle(request []byte, reply func([]byte)) {
	if len(request) < inHeaderSize {
		return
	}
	opcode, id, body := order.Uint32(request[4:]), order.Uint64(request[8:]), request[inHeaderSize:]
	fixed, known := d.service.Served[opcode]
	switch {
	case !known:
		reply(statusReply(d.out, request, fuse.ENOSYS))
	case opcode == opInit && bytes.Equal(request, d.init): // its server died before the reply
		reply(d.welcome)
	case len(body) < fixed || len(request) > MaxMessage || int(order.Uint32(request)) != len(request) ||
		(opcode == opInit) != (d.init == nil) || order.Uint64(request[16:]) == ^uint64(0):
		if wantsReply(opcode) {
			reply(statusReply(d.out, request, fuse.EINVAL))
		}
	case opcode == opInit:
		reply(d.initialize(request))
	case opcode == opInterrupt:
		d.interrupt(order.Uint64(body))
	case opcode == opDestroy:
		reply(statusReply(d.out, request, fuse.OK))
	case !wantsReply(opcode) && d.marks.done(id):
		d.retire(id)
	default:
		if !wantsReply(opcode) {
			d.Forgotten(id)
		}
		// go-fuse keeps one name in node 1 for itself, so the root goes by 0.
		if order.Uint64(request[16:]) == vfs.RootIno {
			order.PutUint64(request[16:], rootAlias)
		}
		size, arrived := replySize(opcode, body), sinceStart()
		if (opcode == opRead && size > maxReadInPlace) || !d.serve(pack.NoWait, d.inPlace, arrived, request, d.out, reply) {
			d.handOff(arrived, request, size, reply)
		}
	}
}

// Refuse is Handle for a kernel that is no longer served.
func Refuse(request []byte, reply func([]byte)) {
	if len(request) >= inHeaderSize && wantsReply(order.Uint32(request[4:])) {
		reply(statusReply(make([]byte, outHeaderSize), request, fuse.Status(syscall.ENOTCONN)))
	}
}

func wantsReply(opcode uint32) bool {
	return opcode != opForget && opcode != opBatchForget && opcode != opInterrupt
}

// replySize returns the room that the reply to a request needs.
func replySize(opcode uint32, body []byte) int {
	const fixed = outHeaderSize + vfs.MaxTarget + 1
	switch opcode {
	case opRead, opReadDir, opReadDirPlus:
		return outHeaderSize + int(min(order.Uint32(body[16:]), vfs.MaxWrite))
	case opGetXattr, opListXattr:
		return fixed + int(min(order.Uint32(body), vfs.MaxXattrValue))
	}
	return fixed
}

func statusReply(out, request []byte, status fuse.Status) []byte {
	order.PutUint32(out, outHeaderSize)
	order.PutUint32(out[4:], uint32(-status))
	copy(out[8:16], request[8:16])
	return out[:outHeaderSize]
}

func (d *Dispatcher) initialize(request []byte) []byte {
	answer := call(d.inPlace, request, d.out)
	if statusOf(answer) == fuse.OK {
		d.init, d.welcome = bytes.Clone(request), bytes.Clone(answer)
		d.marks.ledger.SetBytes(spaceGreeting, request)
		call(d.mayWait, request, make([]byte, len(answer)+4096))
	}
	return answer
}

func statusOf(reply []byte) fuse.Status { return fuse.Status(-int32(order.Uint32(reply[4:]))) }

// call returns the reply, which is empty if none is due.
func call(server *fuse.ProtocolServer, request, out []byte) []byte {
	n, status := server.HandleRequest([][]byte{request}, [][]byte{out})
	if status == fuse.OK && n > 0 {
		status = statusOf(out)
	}
	if status != fuse.OK {
		return statusReply(out, request, status)
	}
	return out[:n]
}

// serve reports false if the request has to wait and ctx does not let it.
func (d *Dispatcher) serve(ctx context.Context, server *fuse.ProtocolServer, arrived time.Duration, request, out []byte, reply func([]byte)) bool {
	var answer []byte
	if err := d.gate.enter(ctx); err == nil {
		answer = call(server, request, out)
		d.gate.leave()
	} else if pack.IsNoWait(ctx) {
		return false
	} else {
		answer = statusReply(out, request, fuse.EIO)
	}
	if len(answer) > 0 && statusOf(answer) == MustWait {
		return false
	}
	if opcode := order.Uint32(request[4:]); wantsReply(opcode) {
		// Before the reply, which may give this core to the caller.
		metrics.FUSERequest(opcode, sinceStart()-arrived)
		reply(answer)
		d.retire(order.Uint64(request[8:]))
	}
	return true
}

// waiter is a request on a goroutine of its own.
type waiter struct {
	ctx         context.Context
	cancel      context.CancelFunc
	thread      uint32
	interrupted bool
}

func (d *Dispatcher) handOff(arrived time.Duration, request []byte, replySize int, reply func([]byte)) {
	cost := int64(replySize + goroutineCost)
	overflows := d.overflow != nil && order.Uint32(request[4:]) == opWrite
	if !overflows {
		cost += int64(len(request))
	}
	if d.budget.Acquire(d.ctx, cost) != nil {
		return // closed
	}
	var in kept
	var err error
	if !overflows {
		in = keepInMemory(request, func() {})
	} else if in, err = d.overflow.keep(d.ctx, request); err != nil {
		d.budget.Release(cost)
		return // closed
	}
	header := [inHeaderSize]byte(request)
	id, w := order.Uint64(request[8:]), &waiter{thread: order.Uint32(request[32:])}
	w.ctx, w.cancel = context.WithCancel(d.ctx)
	d.mu.Lock()
	d.waiters[id] = w
	d.mu.Unlock()
	d.running.Go(func() {
		out := getBuffer(replySize)
		if err := in(w.ctx, func(request []byte) { d.serve(w.ctx, d.mayWait, arrived, request, *out, reply) }); err != nil {
			reply(statusReply(*out, header[:], d.service.Failed(err)))
		}
		w.cancel()
		d.mu.Lock()
		delete(d.waiters, id)
		d.mu.Unlock()
		putBuffer(out)
		d.budget.Release(cost)
	})
}

// interrupt hears that a waiting thread got a signal. Most signals must not
// disturb a call, just as they would not on a disk, so only a fatal one ends it.
// The kernel tells us once, though a fatal one may come later.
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
			case <-time.After(100 * time.Millisecond):
				if d.service.Killed(w.thread) {
					w.cancel()
				}
			}
		}
	})
}

// bufferPools holds buffers of a power of two plus room for headers.
var bufferPools [22]sync.Pool

const headerRoom = 4096

func bufferClass(size int) int { return bits.Len(uint(max(size-headerRoom, 1) - 1)) }

func getBuffer(size int) *[]byte {
	class := bufferClass(size)
	buf, _ := bufferPools[class].Get().(*[]byte)
	if buf == nil {
		buf = new(make([]byte, 1<<class+headerRoom))
	}
	*buf = (*buf)[:size]
	return buf
}

func putBuffer(buf *[]byte) { bufferPools[bufferClass(cap(*buf))].Put(buf) }
