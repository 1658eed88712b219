package api

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/keylock"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

// The statuses that a shell would give.
const (
	exitTimedOut  = 124
	exitCannotRun = 126
	exitNoCommand = 127
)

// a2a serves the protocol of a2a-pack's HttpSandboxClient. That client waits only 10 s for a
// removal, which goes on after that. Notices go into a one-shot's stderr, and the reply to DELETE.
type a2a struct {
	*server
	workspaces keylock.Queues
}

type a2aSpec struct {
	Bucket    string            `json:"bucket"`
	Image     string            `json:"image"`
	MemoryMiB int               `json:"memory_mib"`
	CPUs      int               `json:"cpus"`
	Labels    map[string]string `json:"labels"`
	Secrets   []string          `json:"secrets"`
	Egress    []string          `json:"egress"`
}

type a2aCreate struct {
	Name string `json:"name"`
	a2aSpec
}

type a2aExec struct {
	Cmd     string   `json:"cmd"`
	Args    []string `json:"args"`
	Script  *string  `json:"script"`
	Timeout float64  `json:"timeout_seconds"`
}

type a2aOneShot struct {
	a2aSpec
	Timeout float64 `json:"timeout_seconds"`
}

type a2aPython struct {
	a2aOneShot
	Code string `json:"code"`
}

type a2aShell struct {
	a2aOneShot
	Script string `json:"script"`
}

type a2aResult struct {
	Stdout    string     `json:"stdout"`
	Stderr    string     `json:"stderr"`
	ExitCode  int        `json:"exit_code"`
	Truncated bool       `json:"truncated"`
	Files     []struct{} `json:"files"`
}

// note adds a line of ours to stderr, since the protocol has no other place for one.
func (r *a2aResult) note(text string) {
	if r.Stderr != "" && !strings.HasSuffix(r.Stderr, "\n") {
		r.Stderr += "\n"
	}
	r.Stderr += text + "\n"
}

func (s *server) a2aRoutes() {
	a := &a2a{server: s}
	a2aRoute(s, "create", "POST /a2a/v1/sandboxes", func(ctx context.Context, _ string, in a2aCreate) (any, error) {
		box, err := s.Manager.Create(ctx, in.audited(ctx, in.Name))
		if err == nil && ctx.Err() != nil {
			// Nobody knows of it, and it would hold its workspace for ever.
			_, err = s.Manager.Delete(context.WithoutCancel(ctx), box.Name, model.DeleteOptions{ID: box.ID})
			err = errors.Join(ctx.Err(), err)
		}
		return map[string]string{"name": box.Name, "id": box.ID}, err
	})
	a2aRoute(s, "list", "GET /a2a/v1/sandboxes", func(ctx context.Context, _ string, _ struct{}) (any, error) {
		boxes, err := s.Manager.List(ctx)
		names := []string{}
		for _, box := range boxes {
			names = append(names, box.Name)
		}
		return names, err
	})
	a2aRoute(s, "delete", "DELETE /a2a/v1/sandboxes/{name}", func(ctx context.Context, name string, _ struct{}) (any, error) {
		removal, err := s.Manager.Delete(context.WithoutCancel(ctx), name, model.DeleteOptions{})
		entryOf(ctx).Labels = removal.Labels
		return client.Removal{Removed: name, Notices: removal.Notices}, ignoreMissing(err)
	})
	a2aRoute(s, "exec", "POST /a2a/v1/sandboxes/{name}/exec", func(ctx context.Context, name string, in a2aExec) (any, error) {
		argv := append([]string{in.Cmd}, in.Args...)
		if (in.Cmd == "") == (in.Script == nil) {
			return nil, newProblem(client.CodeInvalid, "give either cmd or script")
		} else if in.Script != nil {
			argv = []string{"/bin/sh", "-c", *in.Script}
		}
		if err := s.wake(ctx, name); err != nil {
			return nil, err
		}
		result, err := a.run(ctx, name, argv, in.Timeout)
		if err != nil {
			return nil, err
		}
		// The client ignores a stop that fails, so only this reply can vouch for the writes.
		return result, s.Manager.Commit(ctx, name)
	})
	a2aRoute(s, "run_python", "POST /a2a/v1/run_python", func(ctx context.Context, _ string, in a2aPython) (any, error) {
		return a.oneShot(ctx, "py-", in.a2aOneShot, "python", "-c", in.Code)
	})
	a2aRoute(s, "run_shell", "POST /a2a/v1/run_shell", func(ctx context.Context, _ string, in a2aShell) (any, error) {
		return a.oneShot(ctx, "sh-", in.a2aOneShot, "/bin/sh", "-c", in.Script)
	})
}

// a2aRoute adds a route, whose handler gets the path's sandbox and the body.
func a2aRoute[In any](s *server, action, pattern string, handle func(context.Context, string, In) (any, error)) {
	s.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		e := entryOf(r.Context())
		e.Action, e.Sandbox = "a2a."+action, r.PathValue("name")
		var in In
		var out any
		serve := func() (err error) {
			out, err = handle(r.Context(), e.Sandbox, in)
			return err
		}
		body, err := readBody(w, r)
		if err == nil && r.Method == http.MethodPost {
			err = decodeStrictly(body, &in)
		}
		if err == nil && e.Sandbox == "" {
			err = serve()
		} else if err == nil {
			s.keepForForwarding(forwardable{sandbox: e.Sandbox, r: r, body: body})
			err = s.stepsAtHolder(r.Context(), e.Sandbox, serve)
		}
		if err != nil {
			s.foreignProblem(r.Context(), err).write(w)
			return
		}
		sendJSON(w, http.StatusOK, out)
	})
}

// decodeStrictly refuses an unknown member, which may be a restriction that its sender relies on.
func decodeStrictly(body []byte, into any) error {
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	if !json.Valid(body) {
		return newProblem(client.CodeInvalid, "the body is not JSON")
	} else if err := decoder.Decode(into); err != nil {
		return newProblem(client.CodeInvalid, "%.300v", err)
	}
	return nil
}

// audited returns the spec of a sandbox, after describing it in the audit entry.
func (in a2aSpec) audited(ctx context.Context, name string) model.Spec {
	e := entryOf(ctx)
	e.Sandbox, e.Workspace, e.Target, e.Labels = name, in.Bucket, in.Image, in.Labels
	return model.Spec{
		Name: name, Workspace: in.Bucket, Image: in.Image, MemoryMiB: statedMemory(in.MemoryMiB), CPUs: in.CPUs,
		Labels: in.Labels, Secrets: in.Secrets, Egress: in.Egress,
	}
}

// run reports whatever becomes of a command as a shell would, since the client
// has no other way to tell it.
func (a *a2a) run(ctx context.Context, name string, argv []string, timeout float64) (a2aResult, error) {
	result, err := a.runForeign(ctx, name, client.Command{Argv: argv, TimeoutSeconds: timeout})
	out := a2aResult{string(result.Stdout), string(result.Stderr), result.ExitCode, result.Truncated, []struct{}{}}
	if result.Truncated {
		out.note(truncatedNote)
	}
	switch code := errcode.Of(err); {
	case code == errcode.NoCommand:
		out.ExitCode = exitNoCommand
		out.note("snapd: " + err.Error())
	case code == errcode.CannotRun:
		out.ExitCode = exitCannotRun
		out.note("snapd: " + err.Error())
	case err != nil:
		return out, err
	case result.TimedOut:
		out.ExitCode = exitTimedOut
		out.note("snapd: the command timed out")
	}
	return out, nil
}

// oneShot runs a command in a sandbox of its own. It returns once that is gone,
// and so once the workspace is committed and free for the next.
func (a *a2a) oneShot(ctx context.Context, prefix string, in a2aOneShot, argv ...string) (result a2aResult, err error) {
	spec := in.audited(ctx, prefix+strings.ToLower(rand.Text()[:16]))
	spec.ExpirePaused = time.Second // a daemon that shuts down pauses it, and nobody will come back for it
	spec.LocalDisk = true
	// Only a workspace that is given by its name has a lease.
	if volume.CheckName("workspace", in.Bucket) == nil {
		done, err := a.workspaces.Take(ctx, "workspace "+in.Bucket)
		if err != nil {
			return result, err
		}
		defer done()
	}
	lasting := context.WithoutCancel(ctx)
	box, err := a.Manager.Create(lasting, spec)
	if err == nil {
		result, err = a.run(ctx, spec.Name, argv, in.Timeout)
	}
	removal, failed := a.Manager.Delete(lasting, spec.Name, model.DeleteOptions{ID: box.ID})
	for _, notice := range removal.Notices {
		result.note("snapd: " + notice)
	}
	if ignoreMissing(failed) != nil {
		a.log.Warn("cannot remove the sandbox of a one-shot", "sandbox", spec.Name, "error", failed)
		err = errors.Join(err, fmt.Errorf("remove its sandbox: %w", failed))
	}
	return result, err
}
