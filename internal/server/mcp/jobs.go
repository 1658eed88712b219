package mcp

import (
	"cmp"
	"context"
	"syscall"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"wsfs/client"
)

const (
	// defaultTimeout is under the minute after which many hosts give a call up.
	defaultTimeout = 50 * time.Second
	// maxWait bounds how long a call waits for a job.
	maxWait = time.Hour
	// cleanUpLimit is how long a cancelled call has to deal with what it has started.
	cleanUpLimit = 30 * time.Second
)

func (box toolbox) addJobTools() {
	add(box, tool{"run", "Run a command", destroys | reachesOut,
		"Run a shell command in the sandbox, and return its exit code and output. Each call has a new /bin/sh without a terminal, " +
			"so cd and variables do not carry over. Of long output you get the start and the end; redirect it to a file to keep all. " +
			"The command is killed after 50 seconds by default. For longer work set background, and for a server set server: " +
			"both return at once, and the tool job then gives the output.",
	}, Caller.run)
	add(box, tool{"job", "Check or kill a job", destroys | repeatable,
		"Come back to a command that run has started: get its state and its output, wait for its end, or kill it. " +
			"Without kill this changes nothing. list shows the jobs.",
	}, Caller.job)
}

type jobInfo struct {
	Job          string `json:"job" jsonschema:"Its ID, for job, diff and undo"`
	State        string `json:"state" jsonschema:"running, exited, timed_out, out_of_memory, or interrupted if it ended with its machine"`
	ExitCode     *int   `json:"exit_code,omitempty" jsonschema:"Once it has ended; 128 + N after signal N"`
	ChangedFiles bool   `json:"changed_files,omitempty" jsonschema:"The workspace is known to have changed while it ran"`
}

func describeJob(job client.Job) jobInfo {
	info := jobInfo{Job: job.ID, State: "exited", ExitCode: &job.ExitCode, ChangedFiles: job.Changed}
	switch {
	case !job.Done:
		info.State, info.ExitCode = "running", nil
	case job.TimedOut:
		info.State = "timed_out"
	case job.Interrupted:
		info.State = "interrupted"
	case job.OutOfMemory:
		info.State = "out_of_memory"
	}
	return info
}

type jobResult struct {
	jobInfo
	Stdout       string `json:"stdout,omitempty"`
	Stderr       string `json:"stderr,omitempty"`
	OmittedBytes int64  `json:"omitted_bytes,omitempty" jsonschema:"How much output was left out, at the places that are marked"`
	StdoutOffset int64  `json:"stdout_offset,omitempty" jsonschema:"Where the output that is still to come begins"`
	StderrOffset int64  `json:"stderr_offset,omitempty"`
	Next         string `json:"next,omitempty" jsonschema:"What you can do now"`
}

func newJobResult(job client.Job, stdout, stderr *excerpt) jobResult {
	result := jobResult{jobInfo: describeJob(job), Stdout: stdout.String(), Stderr: stderr.String(), OmittedBytes: stdout.omitted() + stderr.omitted()}
	switch {
	case !job.Done:
		result.Next = "Call job with this ID to wait for it, read its output or kill it."
	case job.TimedOut:
		result.Next = "It was killed at its time-out. Run it with background=true, or with a larger timeout_seconds."
	case job.OutOfMemory:
		result.Next = "One of its processes was killed for lack of memory. Do less at once, or use a sandbox with more."
	case result.OmittedBytes > 0:
		result.Next = "To see what was left out, redirect the output to a file, and then read or grep that."
	}
	return result
}

func (r jobResult) present() *sdk.CallToolResult {
	stdout, stderr := r.Stdout, r.Stderr
	r.Stdout, r.Stderr = "", ""
	return text(asJSON(r), titled("stdout", stdout), titled("stderr", stderr))
}

func titled(title, body string) string {
	if body == "" {
		return ""
	}
	return "--- " + title + " ---\n" + body
}

type runInput struct {
	named
	Command        string            `json:"command" jsonschema:"A script for /bin/sh, which may not be bash"`
	Dir            string            `json:"dir,omitempty" jsonschema:"Where it starts; by default the workspace, unless the image has a working directory"`
	Env            map[string]string `json:"env,omitempty" jsonschema:"Variables for this command"`
	Stdin          string            `json:"stdin,omitempty" jsonschema:"All its input; by default none"`
	TimeoutSeconds uint32            `json:"timeout_seconds,omitempty" jsonschema:"Kill it after this long: by default 50, and at most 3600. With background or server there is no limit by default."`
	Background     bool              `json:"background,omitempty" jsonschema:"Return at once, and leave it running"`
	Server         bool              `json:"server,omitempty" jsonschema:"Like background, for a program that never ends, and so must not keep the sandbox from pausing"`
}

func (c Caller) run(ctx context.Context, in runInput) (jobResult, error) {
	cmd := client.Command{Script: in.Command, Dir: in.Dir, Env: in.Env, Input: []byte(in.Stdin), TimeoutSeconds: float64(in.TimeoutSeconds), Service: in.Server}
	detached := in.Background || in.Server
	if in.Command == "" {
		return jobResult{}, advise("The command is empty. Give a shell script, such as ls -l.")
	} else if !detached && cmd.TimeoutSeconds > maxWait.Seconds() {
		return jobResult{}, advise("A call waits for at most %.0f seconds. Set background=true for a longer command.", maxWait.Seconds())
	} else if err := cmp.Or(c.wake(ctx, in.Sandbox), ctx.Err()); err != nil {
		return jobResult{}, err
	}

	// A job can be killed only by its ID, so a cancelled call still waits for that.
	lasting, stop := outlast(ctx)
	defer stop()
	var job client.Job
	var stdout, stderr excerpt
	var err error
	if detached {
		job, err = c.Client.Detach(lasting, in.Sandbox, cmd)
	} else {
		cmd.TimeoutSeconds = cmp.Or(cmd.TimeoutSeconds, defaultTimeout.Seconds())
		attached, detach := context.WithCancel(lasting)
		defer detach()
		started := func(client.Job) { context.AfterFunc(ctx, detach) }
		job, err = c.Client.Exec(attached, in.Sandbox, cmd, client.Streams{Stdout: &stdout, Stderr: &stderr, Started: started})
	}
	switch {
	case job.ID != "" && ctx.Err() != nil:
		err = cmp.Or(c.Client.Signal(lasting, in.Sandbox, job.ID, int(syscall.SIGKILL)), ctx.Err())
	case job.ID != "" && err != nil:
		err = advise("%s\nThe command had started as job %s, and may still be running. Call job with that ID before you run it again.", cause(err), job.ID)
	}
	return newJobResult(job, &stdout, &stderr), err
}

// outlast returns a context that ends cleanUpLimit after ctx does.
func outlast(ctx context.Context) (_ context.Context, stop func()) {
	lasting, cancel := context.WithCancel(context.WithoutCancel(ctx))
	forget := context.AfterFunc(ctx, func() { time.AfterFunc(cleanUpLimit, cancel) })
	return lasting, func() {
		forget()
		cancel()
	}
}

type jobInput struct {
	named
	Job          string `json:"job" jsonschema:"The ID that run returned"`
	WaitSeconds  uint32 `json:"wait_seconds,omitempty" jsonschema:"First wait up to this long for it to end; 50 suits a long task. By default 0."`
	Kill         bool   `json:"kill,omitempty" jsonschema:"First kill it, with all the processes that it has started"`
	StdoutOffset int64  `json:"stdout_offset,omitempty" jsonschema:"From the last result, to get only newer output"`
	StderrOffset int64  `json:"stderr_offset,omitempty" jsonschema:"From the last result, to get only newer output"`
}

func (c Caller) job(ctx context.Context, in jobInput) (jobResult, error) {
	wait := min(time.Duration(in.WaitSeconds)*time.Second, maxWait)
	err := c.wake(ctx, in.Sandbox)
	if err == nil && in.Kill {
		wait, err = defaultTimeout, c.Client.Signal(ctx, in.Sandbox, in.Job, int(syscall.SIGKILL))
	}
	if err == nil && wait > 0 {
		_, err = c.Client.WaitFor(ctx, in.Sandbox, in.Job, wait)
	}
	if err != nil {
		return jobResult{}, err
	}
	out, err := c.Client.ReadOutput(ctx, in.Sandbox, in.Job, in.StdoutOffset, in.StderrOffset, 0)
	result := newJobResult(out.Job, excerptOf(out.Stdout, out.StdoutOffset-in.StdoutOffset), excerptOf(out.Stderr, out.StderrOffset-in.StderrOffset))
	if !out.End {
		result.StdoutOffset, result.StderrOffset = out.StdoutOffset, out.StderrOffset
		result.Next = "There is more to come. Call job again, with wait_seconds and any offsets that this result has."
	}
	return result, err
}
