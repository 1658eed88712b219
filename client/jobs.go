package client

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"time"
	"unicode/utf8"
)

// NoTimeout, as a Command's TimeoutSeconds, lets it run for ever.
const NoTimeout = -1

// MaxOutput is the most that a Result keeps of each stream.
const MaxOutput = 8 << 20

// ErrDisconnected marks a call about a job that failed because the daemon did not answer, or its
// reply was cut short. The job may have started, and may still be running. A job that fails or
// times out is not an error.
var ErrDisconnected = errors.New("lost the connection to snapd")

// Command describes a job to run. It has either Argv or Script.
type Command struct {
	Argv           []string          `json:"argv,omitempty" doc:"A program and its arguments; no shell is involved"`
	Script         string            `json:"script,omitempty" doc:"In place of argv, a script for /bin/sh -c"`
	Env            map[string]string `json:"env,omitempty"`
	Dir            string            `json:"dir,omitempty" doc:"By default the image's WORKDIR, or the workspace; a relative path starts there"`
	User           string            `json:"user,omitempty" doc:"NAME[:GROUP], or numbers; by default the sandbox's"`
	TimeoutSeconds float64           `json:"timeout_seconds,omitempty" doc:"The limit on running time; -1 for none. By default 300, or none for a detached job."`
	Input          []byte            `json:"input,omitempty" doc:"Up to 512 KiB for stdin"`
	Stdin          bool              `json:"stdin,omitempty" doc:"Keep stdin open for writing; otherwise it ends after input"`
	Terminal       *TerminalSize     `json:"terminal,omitempty" doc:"Run on a terminal of this size; all output is then stdout, and stdin stays open"`
	Service        bool              `json:"service,omitempty" doc:"The sandbox may pause when idle even while this job runs"`
	MaxOutputBytes int               `json:"max_output_bytes,omitempty" minimum:"0" maximum:"8388608" doc:"Where output is collected, the cap on each stream; 8 MiB by default"`
}

// check refuses text that is not UTF-8, which JSON would silently change.
func (c Command) check() error {
	valid := utf8.ValidString(c.Dir) && utf8.ValidString(c.Script) && utf8.ValidString(c.User)
	for _, arg := range c.Argv {
		valid = valid && utf8.ValidString(arg)
	}
	for name, value := range c.Env {
		valid = valid && utf8.ValidString(name) && utf8.ValidString(value)
	}
	if !valid {
		return errors.New("a command's arguments, script, directory, user and environment must be UTF-8; pass other bytes on stdin")
	}
	return nil
}

// Job describes a command that was started.
type Job struct {
	ID       string    `json:"id"`
	Command  string    `json:"command" doc:"A printable summary"`
	PID      int       `json:"pid" doc:"The process ID in the guest"`
	Started  time.Time `json:"started"`
	Done     bool      `json:"done"`
	ExitCode int       `json:"exit_code" doc:"Once done; 128 + N after signal N"`
	TimedOut bool      `json:"timed_out"`
	Service  bool      `json:"service"`
	Terminal bool      `json:"terminal"`

	OutOfMemory bool  `json:"out_of_memory" doc:"The guest's kernel killed one of the job's processes because memory ran out"`
	StdoutBytes int64 `json:"stdout_bytes" doc:"Written so far, kept or not"`
	StderrBytes int64 `json:"stderr_bytes"`
	Interrupted bool  `json:"interrupted,omitempty" doc:"It ended with its VM, and has the exit code 137"`

	Changed     bool   `json:"changed,omitempty" doc:"With track_jobs: it is done, and the workspace changed while it ran"`
	Overlapped  bool   `json:"overlapped,omitempty" doc:"With track_jobs: another job ran at the same time"`
	NotRecorded string `json:"not_recorded,omitempty" doc:"With track_jobs: why its changes are not known"`
}

// Result is a finished job with its output.
type Result struct {
	Job
	Stdout    []byte `json:"stdout"`
	Stderr    []byte `json:"stderr"`
	Truncated bool   `json:"truncated" doc:"Output past the cap on either stream was dropped"`
}

// Writers returns writers that add to Stdout and Stderr, up to limit bytes each.
// Zero means MaxOutput.
func (r *Result) Writers(limit int) (stdout, stderr io.Writer) {
	limit = cmp.Or(limit, MaxOutput)
	return collector{&r.Stdout, &r.Truncated, limit}, collector{&r.Stderr, &r.Truncated, limit}
}

type collector struct {
	kept      *[]byte
	truncated *bool
	limit     int
}

func (c collector) Write(b []byte) (int, error) {
	fits := max(0, min(len(b), c.limit-len(*c.kept)))
	*c.kept, *c.truncated = append(*c.kept, b[:fits]...), *c.truncated || fits < len(b)
	return len(b), nil
}

// Event is one line of a job's stream. The first has Job, and the last has Error
// or a Job that is done.
type Event struct {
	Job    *Job   `json:"job,omitempty"`
	JobID  string `json:"job_id,omitempty" doc:"In a log, the job that wrote this output"`
	Stream string `json:"stream,omitempty" enum:"stdout,stderr"`
	Offset int64  `json:"offset,omitempty" doc:"The position of data within its stream; a gap is output that was dropped"`
	Data   []byte `json:"data,omitempty"`
	Error  *Error `json:"error,omitempty"`

	Dropped     int64 `json:"dropped,omitempty" doc:"Bytes of this stream, just before offset, that the guest no longer had"`
	DroppedJobs int64 `json:"dropped_jobs,omitempty" doc:"In a log, the number of finished jobs at this point whose output the guest has dropped"`
}

// Streams connects a job to the caller. Any field may be nil.
type Streams struct {
	// Stdin is copied to the job by a goroutine. If the call returns during a Read of Stdin, the
	// goroutine ends when that Read does.
	Stdin          io.Reader
	Stdout, Stderr io.Writer

	// Started is called once, before any output.
	Started func(Job)

	// Dropped is called where output is missing, because the job wrote more than
	// the guest keeps while nobody read it.
	Dropped func(stream string, bytes int64)
}

// Run runs a command to its end and returns its output. A failing command is a
// Result, not an error.
func (c *Client) Run(ctx context.Context, sandbox string, cmd Command) (Result, error) {
	if err := cmd.check(); err != nil {
		return Result{}, err
	}
	return jobCall[Result](ctx, c, http.MethodPost, route("sandboxes", sandbox, "exec"), cmd)
}

// Exec runs a command to its end and streams all its output. If the call fails or ctx ends, the job
// keeps running, and the Job returned has its ID if it started.
func (c *Client) Exec(ctx context.Context, sandbox string, cmd Command, s Streams) (Job, error) {
	if err := cmd.check(); err != nil {
		return Job{}, err
	}
	cmd.Stdin = cmd.Stdin || s.Stdin != nil
	return c.follow(ctx, http.MethodPost, route("sandboxes", sandbox, "exec", "stream"), cmd, sandbox, s)
}

// Detach starts a command and returns at once.
func (c *Client) Detach(ctx context.Context, sandbox string, cmd Command) (Job, error) {
	if err := cmd.check(); err != nil {
		return Job{}, err
	}
	return jobCall[Job](ctx, c, http.MethodPost, route("sandboxes", sandbox, "jobs"), cmd)
}

// Attach streams the output that the guest has kept of a job, and then new output until the job
// ends.
func (c *Client) Attach(ctx context.Context, sandbox, job string, s Streams) (Job, error) {
	return c.follow(ctx, http.MethodGet, route("sandboxes", sandbox, "jobs", job, "output"), nil, sandbox, s)
}

// Jobs lists a running sandbox's jobs, oldest first.
func (c *Client) Jobs(ctx context.Context, sandbox string) ([]Job, error) {
	return jobCall[[]Job](ctx, c, http.MethodGet, route("sandboxes", sandbox, "jobs"), nil)
}

// Wait returns a job once it is done.
func (c *Client) Wait(ctx context.Context, sandbox, job string) (Job, error) {
	return c.WaitFor(ctx, sandbox, job, math.MaxInt64)
}

// WaitFor returns a job once it is done, or its current state after timeout, which may be zero.
func (c *Client) WaitFor(ctx context.Context, sandbox, job string, timeout time.Duration) (Job, error) {
	const poll = 30 * time.Second
	for start := time.Now(); ; {
		left := max(0, timeout-time.Since(start))
		path := fmt.Sprintf("%s?wait_seconds=%f", route("sandboxes", sandbox, "jobs", job), min(left, poll).Seconds())
		if j, err := jobCall[Job](ctx, c, http.MethodGet, path, nil); err != nil || j.Done || left <= poll {
			return j, err
		}
	}
}

// jobCall is call, with ErrDisconnected where that applies.
func jobCall[T any](ctx context.Context, c *Client, method, path string, body any) (T, error) {
	result, err := call[T](ctx, c, method, path, body)
	return result, disconnected(ctx, err)
}

// disconnected wraps a call's error in ErrDisconnected, unless it came from the daemon or from ctx.
func disconnected(ctx context.Context, err error) error {
	switch {
	case err == nil || CodeOf(err) != "":
		return err
	case ctx.Err() != nil:
		return context.Cause(ctx)
	}
	return fmt.Errorf("%w: %w", ErrDisconnected, err)
}

// Signal sends a Linux signal to a job's process group. Signal 9 ends all the
// job's descendants.
func (c *Client) Signal(ctx context.Context, sandbox, job string, signal int) error {
	return c.do(ctx, http.MethodPost, fmt.Sprintf("%s?signal=%d", route("sandboxes", sandbox, "jobs", job, "signal"), signal), nil)
}

// WriteStdin copies input to a job that was started with Stdin.
func (c *Client) WriteStdin(ctx context.Context, sandbox, job string, input io.Reader, thenClose bool) error {
	return c.do(ctx, http.MethodPost, fmt.Sprintf("%s?close=%t", route("sandboxes", sandbox, "jobs", job, "stdin"), thenClose), input)
}

func (c *Client) follow(ctx context.Context, method, path string, body any, sandbox string, s Streams) (job Job, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	reply, err := c.send(ctx, method, path, body)
	if err != nil {
		return job, disconnected(ctx, err)
	}
	defer reply.Body.Close()
	events := json.NewDecoder(reply.Body)
	offsets := map[string]int64{}
	for {
		var e Event
		if err := events.Decode(&e); err != nil {
			return job, disconnected(ctx, err)
		}
		done, err := s.handle(e, &job, offsets, func(id string) { c.feed(ctx, sandbox, id, s.Stdin, cancel) })
		if done {
			return job, err
		}
	}
}

// handle processes one of a job's events, and reports whether it was the last.
func (s Streams) handle(e Event, job *Job, offsets map[string]int64, feed func(id string)) (done bool, err error) {
	switch {
	case e.Error != nil:
		return true, e.Error
	case e.Job == nil:
		err = s.deliver(e, offsets)
		return err != nil, err
	}
	// The first Job event announces the job, and the second is its final state.
	announced := job.ID != ""
	*job = *e.Job
	if announced {
		return true, nil
	}
	if s.Started != nil {
		s.Started(*job)
	}
	if s.Stdin != nil {
		go feed(job.ID)
	}
	return false, nil
}

// feed copies input to a job. It stops silently if the job closes its stdin or the sandbox ends,
// because the output stream reports that.
func (c *Client) feed(ctx context.Context, sandbox, job string, input io.Reader, fail context.CancelCauseFunc) {
	buf := make([]byte, 256<<10)
	for {
		n, readErr := input.Read(buf)
		if readErr != nil && !errors.Is(readErr, io.EOF) {
			fail(fmt.Errorf("read the job's input: %w", readErr))
			return
		}
		err := c.WriteStdin(ctx, sandbox, job, bytes.NewReader(buf[:n]), readErr != nil)
		if err != nil && CodeOf(err) != CodeStdinClosed && CodeOf(err) != CodeWrongState {
			fail(fmt.Errorf("send the job's input: %w", disconnected(ctx, err)))
		}
		if err != nil || readErr != nil {
			return
		}
	}
}

func (s Streams) deliver(e Event, offsets map[string]int64) error {
	if gap := e.Offset - offsets[e.Stream]; gap > 0 && s.Dropped != nil {
		s.Dropped(e.Stream, gap)
	}
	offsets[e.Stream] = e.Offset + int64(len(e.Data))
	w := s.Stdout
	if e.Stream == "stderr" {
		w = s.Stderr
	}
	if w == nil || len(e.Data) == 0 {
		return nil
	}
	_, err := w.Write(e.Data)
	return err
}
