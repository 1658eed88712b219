package proto

// A bridged workspace is a directory on the guest's disk. Beside it the agent
// keeps its base, which is the host's name for the tree that it last matched.
// No job may run from a TaskBridgeCheck to the calls that act on its result.
const (
	OpBridgeMount Op = "bridge.mount" // Mount, without a stream
	OpBridgeMark  Op = "bridge.mark"  // Base; the tree that was last checked is now that one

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
	// Owners comes with an update, and is kept until the next that works.
	Owners Owners `json:"owners,omitzero"`
}

// Owners holds two users, each a UID and a GID, that the host has swapped in the
// directory's files.
type Owners struct {
	Stored [2]uint32 `json:"stored"`
	Shown  [2]uint32 `json:"shown"`
}

// BridgeState says how the directory stands.
type BridgeState struct {
	// Base is empty if the directory holds nothing of worth.
	Base string `json:"base,omitempty"`
	// Changed is set if it may have been written since it matched Base.
	Changed bool `json:"changed,omitempty"`
	// Owners is that of the last update.
	Owners Owners `json:"owners,omitzero"`
}

// Omissions is what a copy of a tree lacks, or has only in part.
type Omissions struct {
	Count int64    `json:"count,omitempty"`
	First []string `json:"first,omitempty"` // each a path and a reason
}
