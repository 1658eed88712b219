// Package control lets any process on a host change a workspace that another one
// holds. The holder serves a socket in the state directory; a caller that finds
// none takes the lease itself, and runs the same code.
package control

import (
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/tarutil"
)

// A connection carries a greeting from the holder, a Request, any body, and a
// Reply. Each but the body is one line of JSON.
const protocolVersion = 1

type greeting struct {
	Version int    `json:"version"`
	Status  Status `json:"status"`
}

// Op names what a Request asks for.
type Op string

// The operations.
const (
	OpSync           Op = "sync"
	OpCommit         Op = "commit"
	OpUnmount        Op = "unmount"
	OpSnapshot       Op = "snapshot"
	OpRemoveSnapshot Op = "remove-snapshot"
	OpPrune          Op = "prune"
	OpRestore        Op = "restore"
	OpHydrate        Op = "hydrate"
)

// Request is one operation on a workspace.
type Request struct {
	Op        Op                `json:"op"`
	Snapshot  string            `json:"snapshot,omitempty"` // for OpSnapshot, empty asks for a scheduled one
	Labels    map[string]string `json:"labels,omitempty"`
	Retention Retention         `json:"retention,omitzero"`
	Hydrate   HydrateOptions    `json:"hydrate,omitzero"`
	Force     bool              `json:"force,omitempty"`
	// Hold keeps a guest as OpCommit left it, until the caller hangs up.
	Hold bool `json:"hold,omitempty"`

	whileHeld  func() // run by the caller between the Reply and hanging up
	fresh      bool   // the workspace was made for this Request, so there is nothing to keep
	mountpoint string // where this host has the workspace mounted, if it has
}

// Reply is the result of a Request.
type Reply struct {
	// Snapshot is the one that was made, or that keeps what was replaced.
	Snapshot string          `json:"snapshot,omitempty"`
	Entry    volume.Snapshot `json:"entry,omitzero"`
	Removed  []string        `json:"removed,omitempty"`
	Summary  tarutil.Summary `json:"summary,omitzero"`
	Created  bool            `json:"created,omitempty"`
	Error    *remoteError    `json:"error,omitempty"`
}

// Status describes a workspace and whoever holds it, or a bucket mount.
type Status struct {
	// Bucket is the URL of a bucket mount, which has no workspace, store or lease.
	// Its uncommitted changes are the files that are not uploaded yet.
	Bucket string `json:"bucket,omitempty"`
	// Problems are its keys that cannot be paths, conflicts and failed uploads.
	Problems []string `json:"problems,omitempty"`

	Workspace string `json:"workspace"` // with @SNAPSHOT for a mount of one
	Store     string `json:"store"`
	Namespace string `json:"namespace"`
	// Local is set if a process on this host answered. Otherwise the figures are
	// those of the last commit, and nothing is known of uncommitted changes.
	Local      bool   `json:"local"`
	PID        int    `json:"pid,omitempty"` // of that process
	Mountpoint string `json:"mountpoint,omitempty"`
	ReadOnly   bool   `json:"read_only,omitempty"`
	// Lost is set if another writer has taken over from this one.
	Lost               bool           `json:"lost,omitempty"`
	Holder             *volume.Holder `json:"holder,omitempty"`
	LeaseExpires       time.Time      `json:"lease_expires,omitzero"`
	Bytes              int64          `json:"bytes"`
	Inodes             int64          `json:"inodes"`
	UncommittedBytes   int64          `json:"uncommitted_bytes"`
	UncommittedChanges uint64         `json:"uncommitted_changes"`
	LastCommit         time.Time      `json:"last_commit,omitzero"`
	LastError          string         `json:"last_error,omitempty"`
	LastErrorAt        time.Time      `json:"last_error_at,omitzero"`
	// Requests counts what the local process has asked of the store.
	Requests objstore.Stats `json:"requests,omitzero"`
}
