package model

import (
	"fmt"
	"time"

	"wsfs/internal/base/errcode"
)

// Code is a kind of failure.
type Code = errcode.Code

// The codes that programs most often act on. CodeOf returns others too, such as those
// of the store.
const (
	CodeInvalid      = errcode.Invalid
	CodeNotFound     = errcode.NotFound
	CodeExists       = errcode.Exists
	CodeForbidden    = errcode.Forbidden // by the policy
	CodeLimit        = errcode.Limit
	CodeBusy         = errcode.Busy
	CodeWrongState   = errcode.WrongState
	CodeIncompatible = errcode.Incompatible // for example, a VM that was paused on another CPU
	CodeNoCommand    = errcode.NoCommand
	CodeNoFile       = errcode.NoFile // in a guest
)

// CodeOf returns the code of an error.
func CodeOf(err error) Code { return errcode.Of(err) }

// StateError reports that a sandbox is in the wrong state for a call.
type StateError struct {
	Sandbox string
	State   State
	Labels  map[string]string
}

func (e *StateError) Error() string {
	verb := "start"
	switch e.State {
	case Paused:
		verb = "resume"
	case Removing:
		verb = "rm"
	}
	return fmt.Sprintf("sandbox %s is %s; run `snapd %s %[1]s`", e.Sandbox, e.State, verb)
}

// ErrorCode returns CodeWrongState.
func (e *StateError) ErrorCode() Code { return CodeWrongState }

// HeldElsewhereError reports that another daemon holds a sandbox. The call that returns
// it has changed nothing, so it can be made again at that daemon.
type HeldElsewhereError struct {
	Sandbox string
	State   State
	Host    string
	Daemon  string    // what that daemon's Manager.ID returns
	URL     string    // of its API; empty if it advertises none
	Near    bool      // its loopback addresses are this process's too
	Expires time.Time // when its lease ends, unless it is renewed
}

func (e *HeldElsewhereError) Error() string {
	return fmt.Sprintf("sandbox %s is %s on host %q; ask the daemon that holds it, or if that has died, wait until %s",
		e.Sandbox, e.State, e.Host, e.Expires.Format(time.RFC3339))
}

// ErrorCode returns CodeBusy.
func (e *HeldElsewhereError) ErrorCode() Code { return CodeBusy }

// NoUserError reports that a guest lacks the user or the group of a call.
type NoUserError struct{ Message string }

func (e *NoUserError) Error() string { return e.Message }

// ErrorCode returns CodeInvalid.
func (e *NoUserError) ErrorCode() Code { return CodeInvalid }
