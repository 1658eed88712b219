// Package errcode is the one vocabulary of failures. An error gets its code where it
// arises, and keeps it however it is wrapped. Each edge of the program has one table
// that says how a code looks from outside:
//
//	internal/server/api     the HTTP status
//	internal/server/csi     the gRPC status
//	internal/cli            the exit status
//	internal/fuse/dispatch  the errno
package errcode

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
)

// Code is a kind of failure. Users see most of the values, so they cannot change.
type Code string

// Failures of any operation.
const (
	Failed       Code = "failed" // no other code fits
	Invalid      Code = "invalid_argument"
	NotFound     Code = "not_found"
	Exists       Code = "already_exists"
	Unauthorized Code = "unauthorized"
	Forbidden    Code = "forbidden"
	Limit        Code = "limit_reached"
	Unavailable  Code = "unavailable" // a daemon or a registry cannot serve the call for now
	Interrupted  Code = "interrupted"
	BadArchive   Code = "unsafe_or_invalid_tar"
	NoHostFile   Code = "host_file_not_found"
	NoSpace      Code = "no_space" // on the host's disk, or within a workspace's quota
)

// Failures of the store and its workspaces.
const (
	StoreUnavailable Code = "store_unavailable"
	StoreDenied      Code = "store_denied" // it rejects the keys, or denies them access
	NoBucket         Code = "no_such_bucket"
	Conflict         Code = "conflict" // someone else has changed an object
	Damaged          Code = "damaged"
	NewerFormat      Code = "newer_format"
	WorkspaceBusy    Code = "workspace_busy" // another writer holds its lease
	LeaseLost        Code = "lease_lost"
	NotDurable       Code = "not_durable" // the changes are in the journal, but not in the store
	InUse            Code = "in_use"
	MountBusy        Code = "mount_busy"
	ReadOnly         Code = "read_only"
	Closed           Code = "closed"
)

// Failures of sandboxes and their jobs.
const (
	Busy         Code = "busy" // another daemon or call has the sandbox
	WrongState   Code = "wrong_state"
	Incompatible Code = "incompatible"
	NoCommand    Code = "command_not_found"
	CannotRun    Code = "cannot_run"
	StdinClosed  Code = "stdin_closed"
)

// Refusals by a guest's filesystem.
const (
	NoFile        Code = "file_not_found"
	FileExists    Code = "file_exists"
	Permission    Code = "permission_denied"
	GuestReadOnly Code = "read_only_filesystem"
	GuestNoSpace  Code = "guest_no_space"
	IsDirectory   Code = "is_a_directory"
	NotDirectory  Code = "not_a_directory"
	NotEmpty      Code = "directory_not_empty"
	SpecialFile   Code = "not_a_regular_file" // a FIFO, device or socket
)

// Error is an error that has a code. A type with details of its own implements it;
// other code calls Errorf.
type Error interface {
	error
	ErrorCode() Code
}

type codedError struct {
	code Code
	err  error
}

func (e *codedError) Error() string   { return e.err.Error() }
func (e *codedError) ErrorCode() Code { return e.code }
func (e *codedError) Unwrap() error   { return e.err }

// New is errors.New with a code.
func New(code Code, text string) error { return &codedError{code, errors.New(text)} }

// Errorf is fmt.Errorf with a code, which hides the code of any error that it wraps.
func Errorf(code Code, format string, args ...any) error {
	return &codedError{code, fmt.Errorf(format, args...)}
}

// Of returns the outermost code in err. It returns "" only for nil.
func Of(err error) Code {
	if coded, ok := errors.AsType[Error](err); ok {
		return coded.ErrorCode()
	}
	switch {
	case err == nil:
		return ""
	case errors.Is(err, syscall.ENOSPC):
		return NoSpace
	case errors.Is(err, fs.ErrNotExist):
		return NoHostFile
	case errors.Is(err, context.Canceled):
		return Interrupted
	}
	return Failed
}

// Has reports whether err was given a code, rather than Of having to guess one.
func Has(err error) bool {
	_, ok := errors.AsType[Error](err)
	return ok
}

// Opaque returns an error with the code and message of err, which matches nothing else. It is
// for an error that would tell callers that nothing has happened, after something has.
func Opaque(err error) error {
	if err == nil {
		return nil
	}
	return New(Of(err), err.Error())
}
