// Package control lets any process on a host change a workspace that another one
// holds. The holder serves a socket in the state directory; a caller that finds
// none takes the lease itself, and runs the same code.
package control

import (
	"context"
	"errors"
	"io/fs"
	"syscall"
	"time"

	"wsfs/internal/fuse/device"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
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

// Stable codes of errors, for --json output and for the socket.
const (
	codeBusy       = "workspace_busy"
	codeNotDurable = "not_durable"
	codeOther      = "failed"
)

var causes = []struct {
	code  string
	cause error
}{
	{"lease_lost", volume.ErrLeaseLost}, {"invalid_argument", volume.ErrInvalid}, {"not_found", volume.ErrNotFound},
	{"already_exists", volume.ErrExists}, {"in_use", volume.ErrInUse}, {"read_only", volume.ErrReadOnly},
	{"closed", volume.ErrClosed}, {"newer_format", volume.ErrVersion}, {"newer_format", objstore.ErrVersion},
	{"damaged", pack.ErrDamaged}, {"mount_busy", device.ErrBusy}, {"no_space", syscall.ENOSPC},
	{"not_found", fs.ErrNotExist}, {"invalid_argument", objstore.ErrConfig}, {"interrupted", context.Canceled},
	{"conflict", objstore.ErrConflict}, {"not_found", objstore.ErrNoBucket},
}

// Code returns the stable code of an error's cause.
func Code(err error) string {
	if remote, ok := errors.AsType[*remoteError](err); ok {
		return remote.Code
	} else if _, ok := errors.AsType[*tarutil.Error](err); ok {
		return tarutil.ErrorCode
	} else if _, ok := errors.AsType[*volume.BusyError](err); ok {
		return codeBusy
	} else if _, ok := errors.AsType[*volume.NotDurableError](err); ok {
		return codeNotDurable
	}
	for _, c := range causes {
		if errors.Is(err, c.cause) {
			return c.code
		}
	}
	return codeOther
}

// remoteError is an error that has crossed the socket, and still matches its cause.
type remoteError struct {
	Code    string `json:"code"`
	Message string `json:"message"`
	Member  []byte `json:"member,omitempty"` // need not be UTF-8
	Reason  string `json:"reason,omitempty"`
}

func toRemote(err error) *remoteError {
	if err == nil {
		return nil
	}
	e := &remoteError{Code: Code(err), Message: err.Error()}
	if bad, ok := errors.AsType[*tarutil.Error](err); ok {
		e.Member, e.Reason = []byte(bad.Member), bad.Reason
	}
	return e
}

func (e *remoteError) Error() string { return e.Message }

func (e *remoteError) Unwrap() error {
	if e.Code == tarutil.ErrorCode {
		return &tarutil.Error{Member: string(e.Member), Reason: e.Reason}
	}
	for _, c := range causes {
		if c.code == e.Code {
			return c.cause
		}
	}
	return nil
}
