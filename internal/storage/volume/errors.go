package volume

import (
	"errors"
	"fmt"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/wire"
)

// Causes of failure, to be matched with errors.Is.
var (
	ErrInvalid  = errcode.New(errcode.Invalid, "invalid argument")
	ErrNotFound = errcode.New(errcode.NotFound, "not found")
	ErrExists   = errcode.New(errcode.Exists, "already exists")
	ErrInUse    = errcode.New(errcode.InUse, "in use")
	ErrReadOnly = errcode.New(errcode.ReadOnly, "read-only")
	ErrClosed   = errcode.New(errcode.Closed, "the workspace is closed")
	ErrVersion  = wire.ErrVersion
	// ErrLeaseLost reports that another writer has taken the workspace over.
	ErrLeaseLost = errcode.New(errcode.LeaseLost, "another writer took the workspace over")
)

// BusyError reports that another writer holds a workspace.
type BusyError struct {
	Workspace string    `json:"workspace"`
	Holder    Holder    `json:"holder"`
	Until     time.Time `json:"until"` // when the lease ends unless it is renewed

	local bool
}

// BusyLocally reports whether err names a holder with the same state directory.
func BusyLocally(err error) bool {
	busy, ok := errors.AsType[*BusyError](err)
	return ok && busy.local
}

func (e *BusyError) Error() string {
	return fmt.Sprintf("workspace %s is held by %s until %s, or for as long as it renews its lease: "+
		"release it there, or mount with --wait or --take-over", e.Workspace, e.Holder, e.Until.Format(time.RFC3339))
}

// ErrorCode implements errcode.Error.
func (e *BusyError) ErrorCode() errcode.Code { return errcode.WorkspaceBusy }

// NotDurableError reports that a wait for the store ended before the store had
// everything. The changes are still in the journal, and nothing was discarded.
type NotDurableError struct {
	Workspace string
	Changes   uint64
	Bytes     int64
	Journal   string // its directory
	Cause     error
}

func (e *NotDurableError) Error() string {
	if e.Changes == 0 {
		return fmt.Sprintf("workspace %s: the store has every write, but has not confirmed the last change to the head: %v", e.Workspace, e.Cause)
	}
	return fmt.Sprintf("workspace %s: %d changes (%d bytes) are still only local, kept in %s: %v",
		e.Workspace, e.Changes, e.Bytes, e.Journal, e.Cause)
}

func (e *NotDurableError) Unwrap() error { return e.Cause }

// ErrorCode implements errcode.Error.
func (e *NotDurableError) ErrorCode() errcode.Code { return errcode.NotDurable }

func notFound(name string) error {
	return fmt.Errorf("workspace %s: %w: `wsfs list` shows those that exist", name, ErrNotFound)
}
