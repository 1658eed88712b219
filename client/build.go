package client

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"
)

// BuildSpec describes a build. Name and Dockerfile are required.
//
// Its Spec describes the sandbox in which the steps run, and so the checkpoint's machine. Name and
// Labels are the checkpoint's, User replaces the last USER, TTLSeconds bounds the build, and Cold
// leaves the memory out. An image, a workspace and the other lifetimes are refused.
type BuildSpec struct {
	Spec
	Dockerfile string            `json:"dockerfile" doc:"Its text"`
	Ignore     string            `json:"ignore,omitempty" doc:"The text of an ignore file, in place of the archive's .dockerignore"`
	BuildArgs  map[string]string `json:"build_args,omitempty" doc:"The values for ARG"`

	Start               string  `json:"start,omitempty" doc:"A shell command that is running in the checkpoint. A warm start then needs env and secrets again."`
	Ready               string  `json:"ready,omitempty" doc:"A shell command that is repeated until it succeeds, before the checkpoint is taken"`
	ReadyTimeoutSeconds float64 `json:"ready_timeout_seconds,omitempty" doc:"300 by default"`

	NoCache bool `json:"no_cache,omitempty" doc:"Run every step"`
	Replace bool `json:"replace,omitempty" doc:"Replace a checkpoint of this name, once all else has succeeded"`
}

// BuildEvent is one line of a build's stream. The last has Checkpoint or Error, and each other has
// Step, Note or Data.
type BuildEvent struct {
	Line    int    `json:"line,omitempty" doc:"In the Dockerfile"`
	Step    string `json:"step,omitempty" doc:"An instruction as it is written, or --start or --ready; it begins now"`
	Cached  bool   `json:"cached,omitempty" doc:"The step is reused, and does not run"`
	Sandbox string `json:"sandbox,omitempty" doc:"The temporary sandbox in which the step runs"`
	Note    string `json:"note,omitempty"`
	Stream  string `json:"stream,omitempty" enum:"stdout,stderr"`
	Data    []byte `json:"data,omitempty"`

	Checkpoint *Checkpoint `json:"checkpoint,omitempty"`
	Error      *Error      `json:"error,omitempty"`
}

// Build makes a checkpoint from a Dockerfile. archive is a tar archive of the files that COPY can
// read, or nil. progress, which may be nil, gets each event but the last.
//
// If ctx ends, so does the build. The steps that have finished are kept for the next one.
func (c *Client) Build(ctx context.Context, spec BuildSpec, archive io.Reader, progress func(BuildEvent)) (Checkpoint, error) {
	texts := slices.AppendSeq([]string{spec.Dockerfile, spec.Ignore, spec.Start, spec.Ready}, maps.Values(spec.BuildArgs))
	if !utf8.ValidString(strings.Join(texts, " ")) { // JSON would silently change it
		return Checkpoint{}, errors.New("a build's Dockerfile, arguments and commands must be UTF-8")
	}
	first, err := json.Marshal(spec)
	if err != nil {
		return Checkpoint{}, err
	}
	body := &source{Reader: io.MultiReader(bytes.NewReader(append(first, '\n')), cmp.Or[io.Reader](archive, http.NoBody))}
	reply, err := c.send(ctx, http.MethodPost, route("builds"), body)
	if failure := body.failure.Load(); err != nil && failure != nil {
		return Checkpoint{}, *failure
	} else if err != nil {
		return Checkpoint{}, err
	}
	defer reply.Body.Close()
	for events := json.NewDecoder(reply.Body); ; {
		var e BuildEvent
		switch err := events.Decode(&e); {
		case ctx.Err() != nil && err != nil:
			return Checkpoint{}, context.Cause(ctx)
		case err != nil:
			return Checkpoint{}, fmt.Errorf("the connection to snapd broke during the build: %w", err)
		case e.Error != nil:
			return Checkpoint{}, e.Error
		case e.Checkpoint != nil:
			return *e.Checkpoint, nil
		case progress != nil:
			progress(e)
		}
	}
}
