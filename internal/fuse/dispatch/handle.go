package dispatch

import (
	"bytes"
	"context"
	"math"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/base/metrics"
	"wsfs/internal/storage/pack"
)

// maxReadInPlace keeps large reads, which are mostly read-ahead, from delaying other
// requests, and lets them use other cores.
const maxReadInPlace = 256 << 10

var started = time.Now()

// sinceStart reads one clock, where time.Now reads two.
func sinceStart() time.Duration { return time.Since(started) }

// Handle serves one request. It may change the request's bytes, but does not keep them.
// Calls must not overlap.
//
// If the kernel expects a reply, Handle calls reply once: before it returns if this host
// has all that the answer needs, and otherwise later from another goroutine. The reply's
// bytes are valid only during that call.
func (d *Dispatcher) Handle(message []byte, reply func([]byte)) {
	if len(message) < fusemsg.RequestHeaderSize {
		return
	}
	request := fusemsg.Request(message)
	op, id := request.Opcode(), request.ID()
	fixedSize, served := d.service.Served[op]
	switch {
	case !served:
		reply(fusemsg.AppendReply(d.out[:0], id, syscall.ENOSYS))
	case op == fusemsg.Init && bytes.Equal(request, d.initRequest):
		reply(d.initReply) // an earlier server died before it could send this
	case !d.wellFormed(request, fixedSize):
		if op.WantsReply() {
			reply(fusemsg.AppendReply(d.out[:0], id, syscall.EINVAL))
		}
	case op == fusemsg.Init:
		reply(d.initialize(request))
	case op == fusemsg.Interrupt:
		d.interrupt(order.Uint64(request.Body()))
	case op == fusemsg.Destroy:
		reply(fusemsg.AppendReply(d.out[:0], id, 0))
	case op.IsForget() && d.marks.done(id):
		d.marks.answered(id)
	default:
		if op.IsForget() {
			d.Forgotten(id)
		}
		if request.Node() == fuse.FUSE_ROOT_ID {
			request.SetNode(RootAlias)
		}
		size, arrived := replySize(request), sinceStart()
		largeRead := op == fusemsg.Read && size > maxReadInPlace
		if largeRead || !d.serve(pack.NoWait, d.inPlace, arrived, request, d.out, reply) {
			d.serveLater(arrived, request, size, reply)
		}
	}
}

// wellFormed reports whether a request is safe to pass to go-fuse.
func (d *Dispatcher) wellFormed(request fusemsg.Request, fixedSize int) bool {
	const reservedNode = math.MaxUint64                                     // go-fuse answers for this node by itself
	inOrder := (request.Opcode() == fusemsg.Init) == (d.initRequest == nil) // INIT comes first, and once
	return inOrder && request.Valid() && len(request) <= MaxMessage && len(request.Body()) >= fixedSize && request.Node() != reservedNode
}

// initialize passes INIT to both of go-fuse's servers, and returns the reply.
func (d *Dispatcher) initialize(request fusemsg.Request) []byte {
	answer := call(d.inPlace, request, d.out)
	if answer.Errno() == 0 {
		d.initRequest, d.initReply = bytes.Clone(request), bytes.Clone(answer)
		d.service.Ledger.SetBytes(spaceInit, request)
		call(d.mayWait, request, make([]byte, len(answer)+4096))
	}
	return answer
}

// call has go-fuse decode a request and call the matching method of the adapter from
// Service.NewAdapter. It returns the reply in out, which is empty if the kernel expects none.
func call(server *fuse.ProtocolServer, request fusemsg.Request, out []byte) fusemsg.Reply {
	n, status := server.HandleRequest([][]byte{request}, [][]byte{out})
	errno := syscall.Errno(status)
	if errno == 0 && n > 0 {
		errno = fusemsg.Reply(out).Errno()
	}
	if errno != 0 {
		return fusemsg.AppendReply(out[:0], request.ID(), errno)
	}
	return out[:n]
}

// serve runs a request and sends its reply. It reports false, and sends nothing, if the
// request has to wait and ctx does not let it.
func (d *Dispatcher) serve(ctx context.Context, server *fuse.ProtocolServer, arrived time.Duration, request fusemsg.Request, out []byte, reply func([]byte)) bool {
	var answer fusemsg.Reply
	switch err := d.Barrier.Enter(ctx); {
	case err == nil:
		answer = call(server, request, out)
		d.Barrier.Leave()
	case pack.IsNoWait(ctx):
		return false
	default:
		answer = fusemsg.AppendReply(out[:0], request.ID(), syscall.EIO)
	}
	if len(answer) > 0 && fuse.Status(answer.Errno()) == MustWait {
		return false
	}
	// Measure before the reply, whose write may give this core to the caller.
	metrics.FUSERequest(uint32(request.Opcode()), sinceStart()-arrived)
	if request.Opcode().WantsReply() {
		reply(answer)
		d.marks.answered(request.ID())
	}
	return true
}
