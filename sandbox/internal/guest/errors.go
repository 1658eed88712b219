package guest

import (
	"errors"
	"fmt"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/model"
)

// agentCodes translates the codes of the guest protocol. The guest is untrusted, so it
// cannot choose any other.
var agentCodes = map[string]errcode.Code{
	proto.CodeUnknownOp:   errcode.Incompatible,
	proto.CodeNoJob:       errcode.NotFound,
	proto.CodeTooManyJobs: errcode.Limit,
	proto.CodeNoCommand:   errcode.NoCommand,
	proto.CodeCannotRun:   errcode.CannotRun,
	proto.CodeStdinClosed: errcode.StdinClosed,
	proto.CodeNoTerminal:  errcode.Invalid,

	proto.CodeNoFile:       errcode.NoFile,
	proto.CodeFileExists:   errcode.FileExists,
	proto.CodePermission:   errcode.Permission,
	proto.CodeReadOnly:     errcode.GuestReadOnly,
	proto.CodeIsDirectory:  errcode.IsDirectory,
	proto.CodeNotDirectory: errcode.NotDirectory,
	proto.CodeNotEmpty:     errcode.NotEmpty,
	proto.CodeSpecialFile:  errcode.SpecialFile,
	proto.CodeNoSpace:      errcode.GuestNoSpace,
	proto.CodeBadPath:      errcode.Invalid,
	proto.CodeBadArchive:   errcode.BadArchive,
	proto.CodeNoWatch:      errcode.NotFound,
	proto.CodeWatchLimit:   errcode.Limit,
	proto.CodeNoPipe:       errcode.Limit,
	proto.CodeAbandoned:    errcode.WrongState,
}

// CallError turns the error of a user's call to the agent into the one that the user gets.
func (g *Guest) CallError(err error) error {
	if errors.Is(err, link.ErrClosed) {
		return g.Err()
	}
	if errors.Is(err, ErrSilent) {
		return g.Explain(err)
	}
	return WithCode(err)
}

// WithCode gives an error of the guest protocol the code that users get.
func WithCode(err error) error {
	if refused, ok := errors.AsType[*proto.Error](err); ok && refused.Code == proto.CodeNoUser {
		return &model.NoUserError{Message: refused.Message}
	} else if ok && agentCodes[refused.Code] != "" {
		return errcode.New(agentCodes[refused.Code], refused.Message)
	}
	return err
}

var errWaitsForStore = errors.New("it is waiting for the store")

// Explain adds to the error of a change of state what is known of its cause: that the VM
// has ended, or that the host's disk is full, which makes monitors fail in many ways.
func (g *Guest) Explain(err error) error {
	if errors.Is(err, link.ErrClosed) {
		return errors.New("the VM ended" + g.WhyEnded())
	}
	if errors.Is(err, errWaitsForStore) {
		return err
	} else if errors.Is(err, ErrSilent) && g.WaitsForStore() {
		return fmt.Errorf("%w, since %w", err, errWaitsForStore)
	}
	if problem := g.HostProblem(); problem != "" && err != nil && !errcode.Has(err) {
		return fmt.Errorf("%s: %w", problem, err)
	}
	return err
}

// WhyEnded returns what is known of the end of the VM, to append to a message.
func (g *Guest) WhyEnded() string {
	if problem := g.HostProblem(); problem != "" {
		return " while " + problem + consoleExcerpt(g.Machine)
	}
	return consoleExcerpt(g.Machine)
}

// UnlessEnded drops the error of a call that failed because the guest has ended.
func UnlessEnded(err error) error {
	if errors.Is(err, link.ErrClosed) {
		return nil
	}
	return err
}
