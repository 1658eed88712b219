package proto

import (
	"encoding/json"
	"time"
)

// A pipe is a task in the agent, with a stream of bytes to it and one from it.
// Each stream is cut into chunks, whose offsets count chunks from zero, so that
// several calls can be under way and any of them can be repeated. An empty chunk
// ends a stream.
const (
	OpPipeOpen  Op = "pipe.open"  // PipeOpen
	OpPipeRead  Op = "pipe.read"  // PipeCall → PipeState, with the chunk as data; ready once there is one
	OpPipeWrite Op = "pipe.write" // PipeCall, with the chunk as data → PipeState; ready once the task has taken it
	OpPipeWait  Op = "pipe.wait"  // PipeCall → PipeState; ready once the task has succeeded
	OpPipeClose Op = "pipe.close" // PipeCall; aborts the task, and returns when it has ended
)

// The bounds of pipes.
const (
	MaxPipes     = 16        // open at once
	MaxFilePipes = 12        // of those, so that a bridge always finds one
	PipeChunk    = 256 << 10 // bytes in a chunk

	// PipeWindow is the number of chunks under way in one direction. A call for
	// chunk N says that the one for chunk N - PipeWindow has been answered.
	PipeWindow = 4
)

// The codes of an Error about a pipe.
const (
	CodeNoPipe    = "no_pipe"   // too many are open
	CodeAbandoned = "abandoned" // the agent has closed it
)

// Task names what a pipe does.
type Task string

// PipeOpen starts a task, unless that pipe is open or was lately closed.
type PipeOpen struct {
	Pipe uint64          `json:"pipe"`
	Task Task            `json:"task"`
	Args json.RawMessage `json:"args,omitempty"`
}

// PipeCall waits up to Patience for a pipe to be ready. Once its task has
// failed, a call that would wait fails with the task's error.
type PipeCall struct {
	Pipe     uint64        `json:"pipe"`
	Offset   uint64        `json:"offset,omitempty"`
	Patience time.Duration `json:"patience,omitempty"`
}

// PipeState answers a PipeCall.
type PipeState struct {
	Ready bool `json:"ready,omitempty"`
	// Work is the processor time of a task that is not ready, by which one that is
	// busy differs from one that is stuck.
	Work   time.Duration   `json:"work,omitempty"`
	Result json.RawMessage `json:"result,omitempty"` // of OpPipeWait
}
