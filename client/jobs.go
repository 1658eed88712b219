package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"
	"unicode/utf8"
)

// NoTimeout, as a Command's TimeoutSeconds, lets it run for ever.
const NoTimeout = -1

// Command describes a job to run. No shell is involved.
type Command struct {
	Argv           []string          `json:"argv" minItems:"1"`
	Env            map[string]string `json:"env,omitempty"`
	Dir            string            `json:"dir,omitempty" doc:"/workspace by default; a relative one lies beneath that"`
	TimeoutSeconds float64           `json:"timeout_seconds,omitempty" doc:"Of running time; -1 for none. By default 300, or none for a detached job."`
	Stdin          bool              `json:"stdin,omitempty" doc:"Keep stdin open for writing; otherwise it is empty"`
	Service        bool              `json:"service,omitempty" doc:"It does not keep the sandbox from an idle pause"`
}

// check refuses what JSON would silently change.
func (c Command) check() error {
	valid := utf8.ValidString(c.Dir)
	for _, arg := range c.Argv {
		valid = valid && utf8.ValidString(arg)
	}
	for name, value := range c.Env {
		valid = valid && utf8.ValidString(name) && utf8.ValidString(value)
	}
	if !valid {
		return errors.New("a command's arguments, directory and environment must be UTF-8; pass other bytes on stdin")
	}
	return nil
}

// Job describes a command that was started.
type Job struct {
	ID       string    `json:"id"`
	Command  string    `json:"command" doc:"A printable summary"`
	PID      int       `json:"pid" doc:"In the guest"`
	Started  time.Time `json:"started"`
	Done     bool      `json:"done"`
	ExitCode int       `json:"exit_code" doc:"Once done; 128 + N after signal N"`
	TimedOut bool      `json:"timed_out"`
	Service  bool      `json:"service"`
}

// Result is a finished job with its output.
type Result struct {
	Job
	Stdout    []byte `json:"stdout"`
	Stderr    []byte `json:"stderr"`
	Truncated bool   `json:"truncated" doc:"Output past 8 MiB of either stream was dropped"`
}

// Writers returns writers that add to Stdout and Stderr, up to their bound.
func (r *Result) Writers() (stdout, stderr io.Writer) {
	return collector{&r.Stdout, &r.Truncated}, collector{&r.Stderr, &r.Truncated}
}

type collector struct {
	kept      *[]byte
	truncated *bool
}

func (c collector) Write(b []byte) (int, error) {
	const limit = 8 << 20
	fits := max(0, min(len(b), limit-len(*c.kept)))
	*c.kept, *c.truncated = append(*c.kept, b[:fits]...), *c.truncated || fits < len(b)
	return len(b), nil
}

// Event is one line of a job's stream. The first has Job, and the last has Error
// or a Job that is done.
type Event struct {
	Job    *Job   `json:"job,omitempty"`
	Stream string `json:"stream,omitempty" enum:"stdout,stderr"`
	Offset int64  `json:"offset,omitempty" doc:"Of data within its stream; a gap is output that was dropped"`
	Data   []byte `json:"data,omitempty"`
	Error  *Error `json:"error,omitempty"`
}

// Streams connects a job to the caller. Any field may be nil.
type Streams struct {
	// Stdin is copied to the job by a goroutine, which ends with the Read that is
	// under way when the call returns.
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
	return call[Result](ctx, c, http.MethodPost, route("sandboxes", sandbox, "exec"), cmd)
}

// Exec runs a command to its end and streams all its output. If the call fails
// or ctx ends, the job goes on, and the Job returned has its ID if it started.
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
	return call[Job](ctx, c, http.MethodPost, route("sandboxes", sandbox, "jobs"), cmd)
}

// Attach streams what is kept of a job's output, and the rest until it ends.
func (c *Client) Attach(ctx context.Context, sandbox, job string, s Streams) (Job, error) {
	return c.follow(ctx, http.MethodGet, route("sandboxes", sandbox, "jobs", job, "output"), nil, sandbox, s)
}

// Jobs lists a running sandbox's jobs, oldest first.
func (c *Client) Jobs(ctx context.Context, sandbox string) ([]Job, error) {
	return call[[]Job](ctx, c, http.MethodGet, route("sandboxes", sandbox, "jobs"), nil)
}

// Wait returns a job once it is done.
func (c *Client) Wait(ctx context.Context, sandbox, job string) (Job, error) {
	for {
		j, err := call[Job](ctx, c, http.MethodGet, route("sandboxes", sandbox, "jobs", job)+"?wait_seconds=30", nil)
		if err != nil || j.Done {
			return j, err
		}
	}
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
		return job, err
	}
	defer reply.Body.Close()
	events := json.NewDecoder(reply.Body)
	offsets := map[string]int64{}
	for {
		var e Event
		switch err := events.Decode(&e); {
		case err != nil && ctx.Err() != nil:
			return job, context.Cause(ctx)
		case err != nil:
			return job, fmt.Errorf("lost the connection to snapd: %w", err)
		case e.Error != nil:
			return job, e.Error
		case e.Job == nil:
			if err := s.deliver(e, offsets); err != nil {
				return job, err
			}
		case job.ID != "":
			return *e.Job, nil
		default:
			job = *e.Job
			if s.Started != nil {
				s.Started(job)
			}
			if s.Stdin != nil {
				go c.feed(ctx, sandbox, job.ID, s.Stdin, cancel)
			}
		}
	}
}

// feed copies input to a job. That the job takes no more, or that its sandbox
// has ended, is left for the stream of its output to tell.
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
			fail(fmt.Errorf("send the job's input: %w", err))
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
