package api

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"wsfs/client"
)

// NamedJob is a path's sandbox and job.
type NamedJob struct {
	Named
	Job string `path:"job" maxLength:"64"`
}

type commandInput struct {
	Named
	Body client.Command
}

func (s *server) jobRoutes() {
	const jobs = "/sandboxes/{name}/jobs"
	m := s.Manager
	route(s, "exec", http.MethodPost, "/sandboxes/{name}/exec", "Run a command to its end, and return its output", s.exec)
	eventStream(s, operation("exec-stream", http.MethodPost, "/sandboxes/{name}/exec/stream", "Run a command, and stream all its output"),
		func(ctx context.Context, in *commandInput, emit func(client.Event) error) error {
			return m.Exec(ctx, in.Name, in.Body, emit)
		})

	detach := operation("start-job", http.MethodPost, jobs, "Start a command, and return at once")
	detach.DefaultStatus = http.StatusCreated
	register(s, detach, jsonReply(func(ctx context.Context, in *commandInput) (client.Job, error) {
		return m.Detach(ctx, in.Name, in.Body)
	}))
	route(s, "list-jobs", http.MethodGet, jobs, "List a sandbox's jobs",
		func(ctx context.Context, in *Named) ([]client.Job, error) { return m.Jobs(ctx, in.Name) })

	type waitInput struct {
		NamedJob
		Wait float64 `query:"wait_seconds" minimum:"0" maximum:"300" doc:"How long to wait for it to be done"`
	}
	route(s, "get-job", http.MethodGet, jobs+"/{job}", "Describe a job, or wait for it",
		func(ctx context.Context, in *waitInput) (client.Job, error) {
			return m.Job(ctx, in.Name, in.Job, time.Duration(in.Wait*float64(time.Second)))
		})

	type outputInput struct {
		NamedJob
		Stdout int64 `query:"stdout_offset" minimum:"0"`
		Stderr int64 `query:"stderr_offset" minimum:"0"`
	}
	eventStream(s, operation("follow-job", http.MethodGet, jobs+"/{job}/output", "Stream a job's output until it ends"),
		func(ctx context.Context, in *outputInput, emit func(client.Event) error) error {
			return m.Attach(ctx, in.Name, in.Job, [2]int64{in.Stdout, in.Stderr}, emit)
		})

	type stdinInput struct {
		NamedJob
		Upload
		Close bool `query:"close" doc:"Close stdin after the body"`
	}
	action(s, takesBytes(operation("write-stdin", http.MethodPost, jobs+"/{job}/stdin", "Write to a job's stdin")),
		func(ctx context.Context, in *stdinInput) error {
			return m.WriteStdin(ctx, in.Name, in.Job, in.body, in.Close)
		})

	type signalInput struct {
		NamedJob
		Signal int `query:"signal" minimum:"1" maximum:"64" default:"9" doc:"9 ends all the job's descendants; others go to its process group"`
	}
	action(s, operation("signal-job", http.MethodPost, jobs+"/{job}/signal", "Signal a job"),
		func(ctx context.Context, in *signalInput) error { return m.Signal(ctx, in.Name, in.Job, in.Signal) })
}

func (s *server) exec(ctx context.Context, in *commandInput) (client.Result, error) {
	result := client.Result{Stdout: []byte{}, Stderr: []byte{}}
	stdout, stderr := result.Writers()
	err := s.Manager.Exec(ctx, in.Name, in.Body, func(e client.Event) (err error) {
		switch {
		case e.Job != nil:
			result.Job = *e.Job
		case e.Stream == "stderr":
			_, err = stderr.Write(e.Data)
		default:
			_, err = stdout.Write(e.Data)
		}
		return err
	})
	if err != nil && result.ID != "" {
		err = fmt.Errorf("job %s: %w", result.ID, err)
	}
	return result, err
}
