package model

import "time"

// EventType says what a SandboxEvent or a FileChange reports.
type EventType string

// Both kinds of stream have these types.
const (
	// EventPosition reports nothing but its cursor. The first says that the stream has caught up.
	EventPosition EventType = "position"
	// EventMissed stands where something may be missing. Its reason says why.
	EventMissed EventType = "missed"
)

// The types of a SandboxEvent.
const (
	EventState      EventType = "state"
	EventJobStart   EventType = "job-start"
	EventJobEnd     EventType = "job-end"
	EventSnapshot   EventType = "snapshot"
	EventRestore    EventType = "restore"
	EventMerge      EventType = "merge"
	EventCheckpoint EventType = "checkpoint"
	EventRollback   EventType = "rollback"
	EventUpdate     EventType = "update"
	EventDenied     EventType = "denied"
)

// The types of a FileChange.
const (
	FileCreated EventType = "create"
	FileWritten EventType = "write" // its content or its time of modification
	FileRemoved EventType = "remove"
	FileRenamed EventType = "rename"
	FileModeSet EventType = "mode" // its mode, owner or extended attributes
)

// Heartbeat is how often a stream with nothing else to report sends its position.
const Heartbeat = 15 * time.Second

// CursorNow is the cursor that leaves out all that has happened so far.
const CursorNow = "now"

// SandboxEvent is something that has happened to a sandbox. It holds no secret.
type SandboxEvent struct {
	Cursor string // a stream that starts here has what follows this event
	Time   time.Time
	Type   EventType

	Sandbox, SandboxID string // empty if it is about no single sandbox
	Host               string // where it happened

	State, Previous State // a sandbox that is gone has the state "removed"
	Job             string
	ExitCode        *int

	Actor, Action string // who was denied, and what
	Target        string // the snapshot, checkpoint, source of a merge, updated settings, host or path
	Reason        string
	Skipped       int // how many more denials this one stands for

	// For a connection or a look-up, these are the entry of the egress list and the operator's
	// setting that it lacked. See policy.Remedy.
	AllowEgress, AllowSetting string
}

// EventOptions selects events. The zero value selects all that the namespace still has.
type EventOptions struct {
	Sandbox string
	Cursor  string
	Follow  bool // go on with new ones
}

// FileChange is a change of one path in a sandbox's workspace.
type FileChange struct {
	Cursor string // a stream that starts here has what follows this change
	Type   EventType
	Path   string // from the workspace's root, which is "."
	From   string // the path before a rename
	Dir    bool
	Reason string
}

// WatchOptions selects changes. The zero value selects those of the whole workspace from now on.
type WatchOptions struct {
	Path   string // a file or directory, from the workspace's root or the guest's; it need not exist
	Cursor string

	// HandOver, if set, is asked now and then while another daemon runs the sandbox. If it reports true,
	// the watch ends with a *HeldElsewhereError. That daemon learns of changes a few seconds sooner.
	HandOver func() bool
}
