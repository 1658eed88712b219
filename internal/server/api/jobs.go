package api

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/sandbox/model"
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

// audited returns the command, after naming its program in the audit entry. The
// arguments may hold secrets, also where a caller has put them all into one.
func (in *commandInput) audited(ctx context.Context) model.Command {
	program := "sh"
	if len(in.Body.Argv) > 0 {
		program = in.Body.Argv[0]
	}
	entryOf(ctx).Target = audit.Program(program)
	return fromCommand(in.Body)
}

// auditingJob returns emit, made to name the job in the audit entry. The engine adds an entry for its end.
func auditingJob(ctx context.Context, emit func(model.Event) error) func(model.Event) error {
	return func(e model.Event) error {
		if e.Job != nil {
			entryOf(ctx).Job = e.Job.ID
		}
		return emit(e)
	}
}

// Offsets is where a caller has come to in a job's output.
type Offsets struct {
	Stdout int64 `query:"stdout_offset" minimum:"0" maximum:"9007199254740991"`
	Stderr int64 `query:"stderr_offset" minimum:"0" maximum:"9007199254740991"`
}

func (s *server) jobRoutes() {
	const jobs = "/sandboxes/{name}/jobs"
	m := s.Manager
	route(s, "exec", http.MethodPost, "/sandboxes/{name}/exec", "Run a command to its end, and return its output", s.exec)
	eventStream(s, operation("exec-stream", http.MethodPost, "/sandboxes/{name}/exec/stream", "Run a command, and stream all its output"),
		func(ctx context.Context, in *commandInput, emit func(model.Event) error) error {
			return m.Jobs(in.Name).Exec(ctx, in.audited(ctx), auditingJob(ctx, emit))
		})

	detach := operation("start-job", http.MethodPost, jobs, "Start a command, and return at once")
	detach.DefaultStatus = http.StatusCreated
	register(s, detach, jsonReply(func(ctx context.Context, in *commandInput) (client.Job, error) {
		result, err := m.Jobs(in.Name).Detach(ctx, in.audited(ctx))
		entryOf(ctx).Job = result.ID
		return toJob(result), err
	}))
	route(s, "list-jobs", http.MethodGet, jobs, "List a sandbox's jobs",
		func(ctx context.Context, in *Named) ([]client.Job, error) {
			result, err := m.Jobs(in.Name).List(ctx)
			return convert(result, toJob), err
		})

	type waitInput struct {
		NamedJob
		Wait float64 `query:"wait_seconds" minimum:"0" maximum:"300" doc:"How long to wait for it to be done"`
	}
	route(s, "get-job", http.MethodGet, jobs+"/{job}", "Describe a job, or wait for it",
		func(ctx context.Context, in *waitInput) (client.Job, error) {
			result, err := m.Jobs(in.Name).Wait(ctx, in.Job, seconds(in.Wait))
			return toJob(result), err
		})

	type outputInput struct {
		NamedJob
		Offsets
	}
	eventStream(s, operation("follow-job", http.MethodGet, jobs+"/{job}/output", "Stream a job's output until it ends"),
		func(ctx context.Context, in *outputInput, emit func(model.Event) error) error {
			return m.Jobs(in.Name).Attach(ctx, in.Job, [2]int64{in.Stdout, in.Stderr}, emit)
		})

	type readInput struct {
		NamedJob
		Offsets
		Wait float64 `query:"wait_seconds" minimum:"0" maximum:"300" doc:"How long to wait for any output, or for the job's end"`
	}
	route(s, "read-job", http.MethodGet, jobs+"/{job}/read", "Return the output that a job has from given offsets",
		func(ctx context.Context, in *readInput) (client.Output, error) {
			result, err := m.Jobs(in.Name).ReadOutput(ctx, in.Job, [2]int64{in.Stdout, in.Stderr}, seconds(in.Wait))
			return toOutput(result), err
		})

	type stdinInput struct {
		NamedJob
		Upload
		Close bool `query:"close" doc:"Close stdin after the body"`
	}
	action(s, takesBytes(operation("write-stdin", http.MethodPost, jobs+"/{job}/stdin", "Write to a job's stdin")),
		func(ctx context.Context, in *stdinInput) error {
			_ = in.conn.SetReadDeadline(time.Time{}) // input may be as slow as it likes
			return m.Jobs(in.Name).WriteStdin(ctx, in.Job, in.body, in.Close)
		})

	type signalInput struct {
		NamedJob
		Signal int `query:"signal" minimum:"1" maximum:"64" default:"9" doc:"9 ends all the job's descendants; others go to its process group"`
	}
	action(s, operation("signal-job", http.MethodPost, jobs+"/{job}/signal", "Signal a job"),
		func(ctx context.Context, in *signalInput) error {
			return m.Jobs(in.Name).Signal(ctx, in.Job, in.Signal)
		})

	s.terminalRoutes()
	s.watchRoutes()
}

// watchRoutes adds the routes that show how a sandbox is doing.
func (s *server) watchRoutes() {
	m := s.Manager
	type logsInput struct {
		Named
		Job    string `query:"job" maxLength:"64" doc:"Only this job's"`
		Tail   int    `query:"tail" minimum:"-1" default:"-1" doc:"Only so many of the last lines; -1 for all"`
		Follow bool   `query:"follow" doc:"Go on with new output"`
	}
	eventStream(s, operation("read-logs", http.MethodGet, "/sandboxes/{name}/logs", "Stream the output that is kept of a sandbox's jobs"),
		func(ctx context.Context, in *logsInput, emit func(model.Event) error) error {
			opts := model.LogOptions{Job: in.Job, Follow: in.Follow}
			if in.Tail >= 0 {
				opts.Tail = &in.Tail
			}
			return m.Jobs(in.Name).Logs(ctx, opts, emit)
		})
	route(s, "read-console", http.MethodGet, "/sandboxes/{name}/console", "Return the last output of the VM's console",
		func(ctx context.Context, in *Named) (client.Console, error) {
			result, err := m.Console(ctx, in.Name)
			return client.Console{Text: result}, err
		})
	route(s, "get-stats", http.MethodGet, "/sandboxes/{name}/stats", "Measure a sandbox, without waking it",
		func(ctx context.Context, in *Named) (client.Stats, error) {
			result, err := m.Stats(ctx, in.Name)
			return toStats(result), err
		})

	type healthInput struct {
		Named
		Timeout float64 `query:"timeout_seconds" exclusiveMinimum:"0" maximum:"300" default:"10"`
	}
	route(s, "check-sandbox", http.MethodGet, "/sandboxes/{name}/health", "Check a sandbox's agent, mounts and root disk, without waking it",
		func(ctx context.Context, in *healthInput) (client.SandboxHealth, error) {
			result, err := m.CheckHealth(ctx, in.Name, seconds(in.Timeout))
			return toHealth(result), err
		})
}

func (s *server) exec(ctx context.Context, in *commandInput) (client.Result, error) {
	result := client.Result{Stdout: []byte{}, Stderr: []byte{}}
	stdout, stderr := result.Writers(in.Body.MaxOutputBytes)
	err := s.Manager.Jobs(in.Name).Exec(ctx, in.audited(ctx), auditingJob(ctx, func(e model.Event) (err error) {
		switch {
		case e.Job != nil:
			result.Job = toJob(*e.Job)
		case e.Stream == "stderr":
			_, err = stderr.Write(e.Data)
		default:
			_, err = stdout.Write(e.Data)
		}
		return err
	}))
	if err != nil && result.ID != "" {
		err = fmt.Errorf("job %s: %w", result.ID, err)
	}
	return result, err
}
