package proto

import (
	"fmt"
	"time"

	"wsfs/tarutil"
)

// A bridged workspace is a directory on the guest's disk. Next to it the agent records its base:
// the host's name for the tree that the directory last matched. Jobs must stay frozen from a
// TaskBridgeCheck until the calls that act on its result have ended, unless those say Running.
//
// The streams, other than archives, are those of package changes.
const (
	OpBridgeMount Op = "bridge.mount" // Mount, without a stream
	OpBridgeMark  Op = "bridge.mark"  // Base; records that the directory, as last sent, matches it
	OpBridgeWait  Op = "bridge.wait"  // returns once the directory may have changed, or at the next such call

	TaskBridgeCheck   Task = "bridge.check"   // → BridgeState
	TaskBridgeLearn   Task = "bridge.learn"   // Learn; reads the listing of the tree that changes are to start from
	TaskBridgeSend    Task = "bridge.send"    // Send; writes the changes → Sent
	TaskBridgeCompare Task = "bridge.compare" // reads a listing, and writes the paths at which the directory differs
	TaskBridgeUpdate  Task = "bridge.update"  // Base; reads an archive of that tree → Omissions

	// TaskBridgeArchive writes an archive → Omissions. Only an agent that does not mirror has it.
	TaskBridgeArchive Task = "bridge.archive"

	// CodeNoSpace is the code of an Error that a full disk has caused.
	CodeNoSpace = "no_space"
	// CodeNoEvents is the code of an OpBridgeWait in a kernel that cannot report changes.
	CodeNoEvents = "no_events"

	// RestFactor is how many times as long as it has worked a mirror leaves busy jobs alone.
	RestFactor = 8

	// MaxOmissions bounds Omissions.First.
	MaxOmissions = 10
)

// Base names a tree.
type Base struct {
	Name string `json:"name"`

	// Owners is sent with an update, and kept until the next update succeeds.
	Owners Owners `json:"owners,omitzero"`
	// Patch, in an update, says that the archive has only what has changed. The paths to remove
	// come before it.
	Patch bool `json:"patch,omitempty"`

	// Send, in a mark, is the one that has brought the tree.
	Send Send `json:"send,omitzero"`
}

// Point numbers the times at which a directory is sent. Only those of one Series can be compared.
type Point struct {
	Series string `json:"series"`
	Number uint64 `json:"number"`
}

// Before reports whether p is known to be earlier than q.
func (p Point) Before(q Point) bool { return p.Series == q.Series && p.Number < q.Number }

// Send asks for the changes up to a new point in time. The disk records Point before that time, and
// has all the writes up to it before the task ends.
type Send struct {
	Point Point `json:"point"`
	// Running says that jobs may run. The agent then freezes them for a moment itself.
	Running bool `json:"running,omitempty"`
}

// Sent is the result of a Send.
type Sent struct {
	Omissions
	// Cost is what it has taken from running jobs, and not yet rested for: the agent's CPU time, and
	// their time frozen.
	Cost time.Duration `json:"cost,omitempty"`
}

// Learn comes with a listing.
type Learn struct {
	// Trusted says that the directory has not been written since it matched the listing.
	Trusted bool `json:"trusted,omitempty"`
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

	// Mirrors is set unless the agent can only copy the whole tree. It then lacks the fields below,
	// Base.Patch, and the calls that go with them.
	Mirrors bool `json:"mirrors,omitempty"`
	// Indexed is set if it has been given a listing.
	Indexed bool `json:"indexed,omitempty"`
	// Point is that of the last Send that the disk knows of. Pending is set if that Send was
	// complete, and has not been marked.
	Point   Point `json:"point,omitzero"`
	Pending bool  `json:"pending,omitempty"`
}

// Omissions lists the files that a copy of a tree lacks, or has only in part.
type Omissions struct {
	Count int64    `json:"count,omitempty"`
	First []string `json:"first,omitempty"` // each a path and a reason
}

// AddSummary counts the files that an archive has left out or changed.
func (o *Omissions) AddSummary(s tarutil.Summary) {
	for _, report := range []tarutil.Report{s.LeftOut, s.Changed} {
		for _, note := range report.First {
			o.Add(fmt.Sprintf("%.200q: %s", note.Path, note.Reason))
		}
		o.Count += report.Count - int64(len(report.First))
	}
}

// Add counts one more file.
func (o *Omissions) Add(pathAndReason string) {
	if o.Count++; len(o.First) < MaxOmissions {
		o.First = append(o.First, pathAndReason)
	}
}
