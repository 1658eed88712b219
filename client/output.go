package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"
)

// Output is a part of a job's output.
type Output struct {
	Job          Job    `json:"job"`
	Stdout       []byte `json:"stdout"`
	Stderr       []byte `json:"stderr"`
	StdoutOffset int64  `json:"stdout_offset" doc:"Where the next read begins"`
	StderrOffset int64  `json:"stderr_offset"`
	Dropped      int64  `json:"dropped" doc:"Bytes before these that the guest no longer had"`
	End          bool   `json:"end" doc:"The job is done, and this is the last of its output"`
}

// ReadOutput returns what a job has written from the given offsets. It waits up to timeout, at most
// five minutes, for any output or for the job's end.
func (c *Client) ReadOutput(ctx context.Context, sandbox, job string, stdoutOffset, stderrOffset int64, timeout time.Duration) (Output, error) {
	query := fmt.Sprintf("?stdout_offset=%d&stderr_offset=%d&wait_seconds=%f", stdoutOffset, stderrOffset, timeout.Seconds())
	return jobCall[Output](ctx, c, http.MethodGet, route("sandboxes", sandbox, "jobs", job, "read")+query, nil)
}

// LogOptions selects output. The zero value is all that the guest keeps.
type LogOptions struct {
	Job    string // only this job's
	Tail   *int   // only this many lines from the end
	Follow bool   // keep streaming new output, until Job ends
}

// Logs calls each with the output of a sandbox's jobs, job by job, with each job's stdout before
// its stderr. Where output is missing, an event has Dropped or DroppedJobs, and may have no Data.
func (c *Client) Logs(ctx context.Context, sandbox string, opts LogOptions, each func(Event) error) error {
	query := fmt.Sprintf("?job=%s&follow=%t", url.QueryEscape(opts.Job), opts.Follow)
	if opts.Tail != nil {
		query += fmt.Sprint("&tail=", *opts.Tail)
	}
	reply, err := c.send(ctx, http.MethodGet, route("sandboxes", sandbox, "logs")+query, nil)
	if err != nil {
		return disconnected(ctx, err)
	}
	defer reply.Body.Close()
	for events := json.NewDecoder(reply.Body); ; {
		var e Event
		switch err := events.Decode(&e); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return disconnected(ctx, err)
		case e.Error != nil:
			return e.Error
		}
		if err := each(e); err != nil {
			return err
		}
	}
}
