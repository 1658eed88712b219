package proto

import (
	"encoding/json"
	"time"
)

// A pipe is a task in the agent, with one byte stream to it and one from it. Each stream is split
// into chunks, numbered from zero by their Offset, so that several calls can be in flight and any
// of them can be retried. An empty chunk ends a stream.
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
	MaxFilePipes = 12        // of those, so that one is always free for the bridge
	PipeChunk    = 256 << 10 // bytes in a chunk

	// PipeWindow is the number of chunks in flight in one direction. A call for chunk N
	// acknowledges the reply for chunk N - PipeWindow.
	PipeWindow = 4
)

// The codes of an Error about a pipe.
const (
	CodeNoPipe    = "no_pipe"   // too many are open
	CodeAbandoned = "abandoned" // the agent has closed it
)

// Task names what a pipe does.
type Task string

// PipeOpen starts a task, unless that pipe is already open or was recently closed.
type PipeOpen struct {
	Pipe uint64          `json:"pipe"`
	Task Task            `json:"task"`
	Args json.RawMessage `json:"args,omitempty"`
}

// PipeCall waits up to MaxWait for a pipe to be ready. Once its task has
// failed, a call that would wait fails with the task's error.
type PipeCall struct {
	Pipe    uint64        `json:"pipe"`
	Offset  uint64        `json:"offset,omitempty"`
	MaxWait time.Duration `json:"patience,omitempty"`
}

// PipeState answers a PipeCall.
type PipeState struct {
	Ready bool `json:"ready,omitempty"`
	// Work is the CPU time of a task that is not ready. It tells a busy task from a stuck one.
	Work   time.Duration   `json:"work,omitempty"`
	Result json.RawMessage `json:"result,omitempty"` // of OpPipeWait
}
