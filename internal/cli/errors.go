package cli

import (
	"errors"
	"fmt"
	"syscall"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/rawname"
	"wsfs/internal/storage/volume"
	"wsfs/tarutil"
)

// Exit codes.
const (
	exitFailure = 1
	exitUsage   = 2
	// exitBrokenPipe is what a shell reports for a death by SIGPIPE.
	exitBrokenPipe = 128 + int(syscall.SIGPIPE)
)

// ExitError ends the program with this code and no message.
type ExitError int

func (e ExitError) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

type usageError struct{ error }

func (e usageError) Unwrap() error           { return e.error }
func (e usageError) ErrorCode() errcode.Code { return errcode.Invalid }

// Usagef returns an error that says the command line is wrong.
func Usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// Failure is an error as --json prints it. An error that is a *Failure keeps
// its code.
type Failure struct {
	Code    string         `json:"code"`
	Message string         `json:"message"`
	Member  string         `json:"member,omitempty"`
	Reason  string         `json:"reason,omitempty"`
	Holder  *volume.Holder `json:"holder,omitempty"`
	// MemberBase64 holds the bytes of a Member that is not UTF-8.
	MemberBase64 string `json:"member_base64,omitempty"`
}

func (f *Failure) Error() string { return f.Message }

// ErrorCode implements errcode.Error.
func (f *Failure) ErrorCode() errcode.Code { return errcode.Code(f.Code) }

// FailureOf describes any error.
func FailureOf(err error) *Failure {
	f := Failure{Code: string(errcode.Of(err).InCommand())}
	if known, ok := errors.AsType[*Failure](err); ok {
		f = *known
	} else if bad, ok := errors.AsType[*tarutil.Error](err); ok {
		f.Member, f.MemberBase64, f.Reason = bad.Member, rawname.Base64(bad.Member), bad.Reason
	} else if busy, ok := errors.AsType[*volume.BusyError](err); ok {
		f.Holder = &busy.Holder
	}
	f.Message = err.Error()
	return &f
}
