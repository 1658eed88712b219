package api

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"reflect"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox/build"
)

// maxBuildSpec bounds the first line of a build's request, which has a Dockerfile and an ignore file.
const maxBuildSpec = 4 << 20

type buildInput struct{ Upload }

func (s *server) buildRoutes() {
	builder := build.New(s.Manager, s.Store.Config().StateDir)
	op := takesBytes(operation("build", http.MethodPost, "/builds", "Make a checkpoint from a Dockerfile"))
	op.Description = "The body is a BuildSpec as one line of JSON, and then a tar archive of the files for COPY, if there are any."
	s.schema(reflect.TypeFor[client.BuildSpec]())
	lineStream(s, op, false, func(ctx context.Context, in *buildInput, send func(client.BuildEvent) error) error {
		body := in.reader()
		defer body.finish()
		spec, archive, err := readBuild(body)
		if err != nil {
			return err
		}
		c := callOf(ctx)
		c.entry.Target, c.entry.Labels = fmt.Sprintf("%.256s", spec.Name), spec.Labels
		made, err := builder.Build(ctx, fromBuildSpec(spec), archive, func(e build.Event) error {
			if e.Sandbox != "" {
				auditStep(c, e)
			}
			return send(client.BuildEvent{Line: e.Line, Step: e.Step, Cached: e.Cached, Sandbox: e.Sandbox, Note: e.Note, Stream: e.Stream, Data: e.Data})
		})
		if c.audited { // the call's own entry was written with the first event
			auditBuildEnd(c, err)
		}
		if err != nil {
			return err
		}
		return send(client.BuildEvent{Checkpoint: new(toCheckpoint(made))})
	})
}

// readBuild splits a request's body. The archive is nil if there is none.
func readBuild(body io.Reader) (spec client.BuildSpec, archive io.Reader, err error) {
	limited := &io.LimitedReader{R: body, N: maxBuildSpec}
	rest := bufio.NewReader(limited)
	line, err := rest.ReadBytes('\n')
	if err == nil || errors.Is(err, io.EOF) {
		decoder := json.NewDecoder(bytes.NewReader(line))
		decoder.DisallowUnknownFields()
		err = decoder.Decode(&spec)
	}
	if err != nil {
		return spec, nil, newProblem(client.CodeInvalid, "the body must begin with one line of JSON, of at most %d bytes: %.200v", maxBuildSpec, err)
	}
	limited.N = math.MaxInt64
	if _, err := rest.Peek(1); errors.Is(err, io.EOF) {
		return spec, nil, nil
	} else if err != nil {
		return spec, nil, newProblem(client.CodeInvalid, "read the request: %v", err)
	}
	return spec, rest, nil
}

func fromBuildSpec(s client.BuildSpec) build.Spec {
	return build.Spec{
		Spec: fromSpec(s.Spec), Dockerfile: s.Dockerfile, Ignore: s.Ignore, Args: s.BuildArgs,
		Start: s.Start, Ready: s.Ready, ReadyTimeout: seconds(s.ReadyTimeoutSeconds), NoCache: s.NoCache, Replace: s.Replace,
	}
}

// auditStep ties a step's sandbox to the caller. It keeps no instruction, which may hold a secret.
func auditStep(c *call, step build.Event) {
	e := c.entry
	e.Action, e.Sandbox, e.Outcome = "build-step", step.Sandbox, audit.OK
	if step.Line > 0 {
		e.Target += fmt.Sprintf(" line %d", step.Line)
	} else {
		e.Target += " " + step.Step
	}
	c.record(e)
}

// auditBuildEnd keeps only the code of a failure, whose text may quote a command's output.
func auditBuildEnd(c *call, err error) {
	e := c.entry
	if e.Action = "build-end"; err != nil {
		e.Code = string(codeOf(err))
		e.Outcome = audit.OutcomeOf(errcode.Code(e.Code))
	}
	c.record(e)
}
