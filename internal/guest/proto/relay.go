package proto

// On a mount's stream, a frame's payload is one FUSE message and its ID is a
// slot. The guest keeps a request in its slot until the reply comes, and sends
// it again in each new session. The host keeps the last reply of each slot, and
// so answers a duplicate without running it. A request that FUSE leaves
// unanswered is acknowledged with an empty payload.
const (
	// Slots bounds the requests that one mount has in flight.
	Slots = 64

	// MaxDeferred bounds the FORGETs, and their acknowledgements, that either
	// side holds back to send along with its next message.
	MaxDeferred = 16
)

// The FUSE opcodes that the relay treats specially.
const (
	FuseForget      = 2
	FuseRead        = 15
	FuseFlush       = 25
	FuseInterrupt   = 36
	FuseBatchForget = 42
)

// FlushKilled, in the field of a FLUSH request that the kernel leaves unused, says
// that the file is closed because its process was killed. The relay sets it.
const FlushKilled = 1

// FuseHeader is the start of a FUSE request.
type FuseHeader struct {
	Opcode uint32
	Unique uint64
}

// ParseFuseHeader reports false unless request is exactly one FUSE request.
func ParseFuseHeader(request []byte) (FuseHeader, bool) {
	const size = 40
	if len(request) < size || int(le.Uint32(request)) != len(request) {
		return FuseHeader{}, false
	}
	return FuseHeader{Opcode: le.Uint32(request[4:]), Unique: le.Uint64(request[8:])}, true
}

// IsForget reports whether the request is one that the kernel does not wait for.
func (h FuseHeader) IsForget() bool {
	return h.Opcode == FuseForget || h.Opcode == FuseBatchForget
}
