package api

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"syscall"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

// The bounds that huma puts on the JSON bodies of the other routes.
const (
	maxBody     = 1 << 20
	bodyTimeout = 5 * time.Second
)

const truncatedNote = "snapd: the output was too long, and part of it was dropped"

// foreignRoutes serves the protocols of other sandboxes. They are not part of the
// OpenAPI description.
func (s *server) foreignRoutes() {
	s.microsandboxRoutes()
	s.a2aRoutes()
	s.mcpRoutes()
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	conn := http.NewResponseController(w)
	if err := conn.SetReadDeadline(time.Now().Add(bodyTimeout)); err != nil {
		return nil, err
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if err == nil {
		return body, conn.SetReadDeadline(time.Time{}) // the work that follows may take longer
	}
	w.Header().Set("Connection", "close")
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, &problem{Status: http.StatusRequestEntityTooLarge, Code: client.CodeInvalid, Message: "a request may have 1 MiB"}
	}
	return nil, &problem{Status: http.StatusRequestTimeout, Code: client.CodeInvalid, Message: "a request's body must arrive within " + bodyTimeout.String()}
}

func sendJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(body) // the caller may have gone
}

// foreignProblem is translate for a call that may have failed only because its caller has gone.
func (s *server) foreignProblem(ctx context.Context, err error) *problem {
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		return newProblem(client.CodeFailed, "the caller hung up")
	}
	return s.translate(entryOf(ctx).Action, err)
}

// statedMemory leaves out the memory that both clients send when their user has
// named none, so that it gives way to a smaller cap.
func statedMemory(memoryMiB int) int {
	if memoryMiB == 512 {
		return 0
	}
	return memoryMiB
}

// wake resumes a sandbox that is paused, for which these protocols have no call.
func (s *server) wake(ctx context.Context, name string) error {
	box, err := s.Manager.Get(ctx, name)
	if err == nil && box.State == model.Paused && box.AutoResume != model.ResumeNever && !box.Moving { // any call wakes a moving one
		_, err = s.Manager.Resume(ctx, name)
	}
	return err
}

// runForeign runs a command to its end. If the caller hangs up, the job is killed,
// since these protocols cannot find it again.
func (s *server) runForeign(ctx context.Context, name string, cmd client.Command) (client.Result, error) {
	result, err := s.exec(ctx, &commandInput{Named{name}, cmd})
	if err != nil && ctx.Err() != nil && result.ID != "" {
		if err := s.Manager.Jobs(name).Signal(context.WithoutCancel(ctx), result.ID, int(syscall.SIGKILL)); err != nil {
			s.log.Warn("cannot end the job of a caller that hung up", "sandbox", name, "job", result.ID, "error", err)
		}
	}
	return result, err
}

func ignoreMissing(err error) error {
	if errcode.Of(err) == errcode.NotFound {
		return nil
	}
	return err
}
