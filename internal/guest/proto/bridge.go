package proto

// A bridged workspace is a directory on the guest's disk. Next to it the agent records its base:
// the host's name for the tree that the directory last matched. Jobs must stay frozen from a
// TaskBridgeCheck until the calls that act on its result have ended.
const (
	OpBridgeMount Op = "bridge.mount" // Mount, without a stream
	OpBridgeMark  Op = "bridge.mark"  // Base; records that the directory, as last checked, matches it

	TaskBridgeCheck   Task = "bridge.check"   // → BridgeState
	TaskBridgeArchive Task = "bridge.archive" // writes an archive → Omissions
	TaskBridgeUpdate  Task = "bridge.update"  // Base; reads an archive of that tree → Omissions

	// CodeNoSpace is the code of an Error that a full disk has caused.
	CodeNoSpace = "no_space"

	// MaxOmissions bounds Omissions.First.
	MaxOmissions = 10
)

// Base names a tree.
type Base struct {
	Name string `json:"name"`
	// Owners is sent with an update, and kept until the next update succeeds.
	Owners Owners `json:"owners,omitzero"`
}

// Owners is a pair of users, each a UID and a GID, that the host has swapped in the directory's
// files.
type Owners struct {
	Stored [2]uint32 `json:"stored"`
	Shown  [2]uint32 `json:"shown"`
}

// BridgeState is the result of checking the directory.
type BridgeState struct {
	// Base is empty if the directory has nothing worth keeping.
	Base string `json:"base,omitempty"`
	// Changed is set if it may have been written since it matched Base.
	Changed bool `json:"changed,omitempty"`
	// Owners is the value sent with the last update.
	Owners Owners `json:"owners,omitzero"`
}

// Omissions lists the files that a copy of a tree lacks, or has only in part.
type Omissions struct {
	Count int64    `json:"count,omitempty"`
	First []string `json:"first,omitempty"` // each a path and a reason
}
