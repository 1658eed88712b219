package e2b

import (
	"errors"
	"net/http"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

// statusError is an error for which the SDKs expect another status than the REST API's.
type statusError struct {
	status int
	error
}

func (e *statusError) Unwrap() error { return e.error }

func withStatus(status int, err error) error { return &statusError{status, err} }

// badGateway marks an error that E2B's proxy would give, before a request gets to the guest. The SDKs
// look in its text for "was not found" and "port is not open".
func badGateway(err error) error { return withStatus(http.StatusBadGateway, err) }

// asGone gives the error of a call to a guest the form that the SDKs expect, if the sandbox is gone or does not run.
func (c *call) asGone(id string, err error) error {
	if c.route.scope != guest {
		return err
	}
	code := errcode.Of(err)
	_, runs := c.manager.RunsHere(c.box.Name)
	switch gone := code == errcode.WrongState || code == errcode.NotFound && !runs || errors.Is(err, sandbox.ErrRemoved); {
	case !gone:
		return err
	case c.w.begun: // without "was not found", Python asks /health and then uses these words; JavaScript only passes them on
		return errcode.Errorf(errcode.Unavailable, "the call has ended, since the sandbox was killed or reached its end of life, or was paused: %v", err)
	}
	return badGateway(errcode.Errorf(code, "a running sandbox %.100q was not found: %v", id, err))
}

// plainError is the body of most failures.
type plainError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

// fail replies with an error, in the style of the route.
func (c *call) fail(err error) {
	problem := c.host.Explain(c.ctx, err)
	c.entry.Code, c.entry.Reason = string(problem.Code), problem.Message
	if own, ok := errors.AsType[*statusError](err); ok {
		problem.Status = own.status
	} else if _, ok := errors.AsType[*model.NoUserError](err); ok && c.route.scope == guest {
		problem.Status, problem.Code = http.StatusUnauthorized, client.CodeUnauthorized
	}
	if c.route.style == connectStream && (c.w.begun || problem.Status != http.StatusBadGateway) {
		c.endStream(connectErrorOf(err, problem))
		return
	} else if c.w.begun {
		panic(http.ErrAbortHandler) // so that no caller takes a part for the whole
	}
	// The SDKs would repeat any request that gets 429, 502, 503 or 504, although it may have had its effect.
	if problem.Status != http.StatusServiceUnavailable || c.r.Method != http.MethodGet && !errors.Is(err, sandbox.ErrDraining) {
		c.w.Header().Set("Should-Retry", "false")
	}
	if c.route.style == connectUnary && problem.Status != http.StatusBadGateway {
		failure := connectErrorOf(err, problem)
		sendJSON(c.w, connectStatuses[failure.Code], failure)
		return
	}
	sendJSON(c.w, problem.Status, plainError{problem.Status, problem.Message})
}

func refuseStranger(w http.ResponseWriter, why error) {
	status := http.StatusServiceUnavailable
	switch errcode.Of(why) {
	case errcode.Unauthorized:
		status = http.StatusUnauthorized
	case errcode.Forbidden:
		status = http.StatusForbidden
	}
	w.Header().Set("Connection", "close") // so that its body is never waited for
	sendJSON(w, status, plainError{status, why.Error()})
}
