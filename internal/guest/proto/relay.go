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

// FlushKilled, in the field of a FLUSH request that the kernel leaves unused, says
// that the file is closed because its process was killed. The relay sets it.
const FlushKilled = 1
