// Package fusemsg reads and writes the headers of FUSE messages, as linux/fuse.h
// defines them. Request and Reply are views of a message's bytes, so using them copies
// nothing.
//
// Fields are in this machine's byte order. A guest has the architecture of its host.
package fusemsg

import (
	"encoding/binary"
	"syscall"
)

// The sizes of struct fuse_in_header and struct fuse_out_header.
const (
	RequestHeaderSize = 40
	ReplyHeaderSize   = 16
)

// LengthSize is the size of the length with which every message starts.
const LengthSize = 4

// The offsets of a header's fields.
const (
	opcodeOffset = 4 // in a request
	statusOffset = 4 // in a reply
	idOffset     = 8
	nodeOffset   = 16
	threadOffset = 32
)

var order = binary.NativeEndian

// Length returns the size that a message of any kind states for itself, header included.
// It needs only the first LengthSize bytes.
func Length(message []byte) int { return int(order.Uint32(message)) }

// Request is a message from the kernel. Every method but Valid needs a whole header.
type Request []byte

// Valid reports whether r is exactly one request: it has a header, and is as long as
// that says.
func (r Request) Valid() bool { return len(r) >= RequestHeaderSize && Length(r) == len(r) }

// Opcode returns the kind of request.
func (r Request) Opcode() Opcode { return Opcode(order.Uint32(r[opcodeOffset:])) }

// ID returns the number that the reply must repeat. The kernel calls it "unique".
func (r Request) ID() uint64 { return order.Uint64(r[idOffset:]) }

// Node returns the ID of the file or directory that the request is about.
func (r Request) Node() uint64 { return order.Uint64(r[nodeOffset:]) }

// SetNode changes the node ID in place.
func (r Request) SetNode(node uint64) { order.PutUint64(r[nodeOffset:], node) }

// Thread returns the ID of the calling thread. It is 0 for the kernel's own requests,
// and for a thread outside the PID namespace of the mount.
func (r Request) Thread() uint32 { return order.Uint32(r[threadOffset:]) }

// SetThread changes that ID.
func (r Request) SetThread(thread uint32) { order.PutUint32(r[threadOffset:], thread) }

// Body returns what follows the header.
func (r Request) Body() []byte { return r[RequestHeaderSize:] }

// DataSize returns how many bytes of a file a READ or WRITE asks to move, and 0 for other requests.
func (r Request) DataSize() uint32 {
	const offset = 16 // after the handle and the position
	if op := r.Opcode(); op != Read && op != Write || len(r.Body()) < offset+4 {
		return 0
	}
	return order.Uint32(r.Body()[offset:])
}

// Reply is the answer to a request. Its methods need a whole header.
type Reply []byte

// ID returns the ID of the request that r answers.
func (r Reply) ID() uint64 { return order.Uint64(r[idOffset:]) }

// Errno returns why the request failed, or 0 if it succeeded.
func (r Reply) Errno() syscall.Errno { return syscall.Errno(-order.Uint32(r[statusOffset:])) }

// AppendReply appends a reply that has no body. An errno of 0 reports success.
func AppendReply(b []byte, id uint64, errno syscall.Errno) Reply {
	return appendHeader(b, 0, -uint32(errno), id)
}

func appendHeader(b []byte, bodySize int, status uint32, id uint64) []byte {
	b = order.AppendUint32(b, uint32(ReplyHeaderSize+bodySize))
	b = order.AppendUint32(b, status)
	return order.AppendUint64(b, id)
}
