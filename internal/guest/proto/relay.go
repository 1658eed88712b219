package proto

// On a mount's stream, a frame's payload is one FUSE message and its ID is a slot number. The guest
// keeps a request in its slot until the reply arrives, and resends it in each new session. The host
// keeps the last reply of each slot, so it can answer a duplicate without running it again. A
// request that has no reply in FUSE is acknowledged with an empty payload.
const (
	// Slots bounds the requests that one mount has in flight.
	Slots = 64

	// MaxDeferred bounds the FORGETs, or their acknowledgements, that either side delays in order
	// to send them with its next message.
	MaxDeferred = 16
)

// FlushKilled means that a file is being closed because a signal killed its process. The relay sets
// it in the field of a FLUSH request that the kernel leaves unused.
const FlushKilled = 1
