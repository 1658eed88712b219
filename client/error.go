package client

import "errors"

// Code says what kind of failure an Error is. Later versions may add codes.
type Code string

// The codes of an Error.
const (
	CodeInvalid      Code = "invalid_argument"
	CodeUnauthorized Code = "unauthorized"
	CodeForbidden    Code = "forbidden"
	CodeNotFound     Code = "not_found"
	CodeExists       Code = "already_exists"
	CodeBusy         Code = "busy"        // another daemon or mount holds the lease
	CodeWrongState   Code = "wrong_state" // for example, a command for a paused sandbox
	CodeIncompatible Code = "incompatible"
	CodeLimit        Code = "limit_reached"
	CodeNoCommand    Code = "command_not_found"
	CodeCannotRun    Code = "cannot_run"
	CodeStdinClosed  Code = "stdin_closed"
	CodeUnsafeTar    Code = "unsafe_or_invalid_tar"
	CodeUnavailable  Code = "unavailable" // the store or the sandbox's host does not answer, or the daemon is drained or shutting down
	CodeFailed       Code = "failed"
)

// The codes with which a guest's filesystem refuses a file call.
const (
	CodeNoFile       Code = "file_not_found" // a missing sandbox is CodeNotFound
	CodeFileExists   Code = "file_exists"
	CodePermission   Code = "permission_denied" // a refusal by the daemon's policy is CodeForbidden
	CodeReadOnly     Code = "read_only_filesystem"
	CodeIsDirectory  Code = "is_a_directory"
	CodeNotDirectory Code = "not_a_directory"
	CodeNotEmpty     Code = "directory_not_empty"
	CodeSpecialFile  Code = "not_a_regular_file" // a FIFO, device or socket
	CodeNoSpace      Code = "no_space"
)

// Error is a failure that the daemon reported.
type Error struct {
	Status  int    `json:"status" doc:"The HTTP status"`
	Code    Code   `json:"code" doc:"A stable name for the kind of failure"`
	Message string `json:"message" doc:"The cause and how to fix it, for people to read"`

	// Member and Reason come with CodeUnsafeTar. Member is not safe to print, and
	// is empty when the fault lies with the archive as a whole.
	Member string `json:"member,omitempty" doc:"The offending member of an archive"`
	Reason string `json:"reason,omitempty" doc:"What is wrong with the archive"`
}

func (e *Error) Error() string { return e.Message }

// CodeOf returns the code of the Error that err wraps, or "" if there is none.
func CodeOf(err error) Code {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Code
	}
	return ""
}
