package guestlink

import (
	"context"
	crand "crypto/rand"
	"math"
	"math/rand/v2"
	"time"

	"wsfs/internal/guestproto"
)

// do makes a call that has no result.
func (c *Client) do(ctx context.Context, op guestproto.Op, args any, data []byte) error {
	_, err := c.call(ctx, op, args, data, nil)
	return err
}

// Ready waits until the agent answers.
func (c *Client) Ready(ctx context.Context) error { return c.do(ctx, guestproto.OpList, nil, nil) }

// Configure names the guest, sets its clock and reseeds its kernel.
func (c *Client) Configure(ctx context.Context, hostname string) error {
	entropy := make([]byte, 64)
	_, _ = crand.Read(entropy) // never fails
	return c.do(ctx, guestproto.OpConfigure, guestproto.Configure{Hostname: hostname, Now: time.Now(), Entropy: entropy}, nil)
}

// Mount mounts a stream, which a Relay must be serving.
func (c *Client) Mount(ctx context.Context, m guestproto.Mount) error {
	return c.do(ctx, guestproto.OpMount, m, nil)
}

// Park moves a mount out of its directory, until Unpark. Both may be repeated.
func (c *Client) Park(ctx context.Context, stream int) error {
	return c.do(ctx, guestproto.OpPark, guestproto.Place{Stream: stream}, nil)
}

// Unpark moves a mount back to where Park found it.
func (c *Client) Unpark(ctx context.Context, stream int) error {
	return c.do(ctx, guestproto.OpUnpark, guestproto.Place{Stream: stream}, nil)
}

// Features says what the guest's kernel has, and who a user is there.
func (c *Client) Features(ctx context.Context, user string) (f guestproto.Features, err error) {
	_, err = c.call(ctx, guestproto.OpFeatures, guestproto.Probe{User: user}, nil, &f)
	return f, err
}

// Notify returns once the guest's kernel has acted on FUSE notifications, which
// are laid end to end.
func (c *Client) Notify(ctx context.Context, stream int, messages []byte) error {
	return c.do(ctx, guestproto.OpNotify, guestproto.Notify{Stream: stream}, messages)
}

// Freeze stops the jobs. After an error they may be stopped too.
func (c *Client) Freeze(ctx context.Context) error { return c.do(ctx, guestproto.OpFreeze, nil, nil) }

// Flush returns once the host has all that the guest wrote to its mounts.
func (c *Client) Flush(ctx context.Context, f guestproto.Flush) error {
	return c.do(ctx, guestproto.OpFlush, f, nil)
}

// Refresh checks the mounts, and renews the attributes of their open files.
func (c *Client) Refresh(ctx context.Context) error { return c.do(ctx, guestproto.OpRefresh, nil, nil) }

// Thaw lets the jobs run.
func (c *Client) Thaw(ctx context.Context, t guestproto.Thaw) error {
	return c.do(ctx, guestproto.OpThaw, t, nil)
}

// Abandon aborts the pipes of a daemon that has died.
func (c *Client) Abandon(ctx context.Context) error { return c.do(ctx, guestproto.OpAbandon, nil, nil) }

// EndJobs ends every process of every job.
func (c *Client) EndJobs(ctx context.Context) error { return c.do(ctx, guestproto.OpEndJobs, nil, nil) }

// Start starts a job.
func (c *Client) Start(ctx context.Context, s guestproto.Start) (guestproto.Job, error) {
	var job guestproto.Job
	_, err := c.call(ctx, guestproto.OpStart, s, nil, &job)
	return checkJob(job, s.ID), err
}

// Wait returns a job's state once it is done, or after patience.
func (c *Client) Wait(ctx context.Context, id string, patience time.Duration) (guestproto.Job, error) {
	var job guestproto.Job
	_, err := c.call(ctx, guestproto.OpWait, guestproto.Wait{ID: id, Patience: patience}, nil, &job)
	return checkJob(job, id), err
}

// Jobs lists the jobs that the agent remembers, oldest first.
func (c *Client) Jobs(ctx context.Context) (jobs []guestproto.Job, err error) {
	listed, err := c.NumberedJobs(ctx)
	for _, job := range listed {
		jobs = append(jobs, job.Job)
	}
	return jobs, err
}

// NumberedJobs is Jobs with each job's number.
func (c *Client) NumberedJobs(ctx context.Context) ([]guestproto.ListedJob, error) {
	// An array, since a slice would grow to forty times the size of a reply of "{},".
	var listed [guestproto.MaxJobs + 1]*guestproto.ListedJob
	if _, err := c.call(ctx, guestproto.OpList, nil, nil, &listed); err != nil {
		return nil, err
	}
	if listed[guestproto.MaxJobs] != nil {
		return nil, errBadReply
	}
	var jobs []guestproto.ListedJob
	for _, job := range listed {
		if job != nil {
			jobs = append(jobs, guestproto.ListedJob{Job: checkJob(job.Job, Printable(job.ID, 64)), Number: max(0, job.Number)})
		}
	}
	return jobs, nil
}

// Read returns a piece of a job's stdout and of its stderr.
func (c *Client) Read(ctx context.Context, r guestproto.Read) (guestproto.Output, [2][]byte, error) {
	var out guestproto.Output
	data, err := c.call(ctx, guestproto.OpRead, r, nil, &out)
	if err != nil {
		return out, [2][]byte{}, err
	}
	out.Job = checkJob(out.Job, r.ID)
	pieces, err := splitOutput(r, out, data)
	return out, pieces, err
}

func splitOutput(r guestproto.Read, out guestproto.Output, data []byte) (pieces [2][]byte, err error) {
	for i, size := range out.Sizes {
		if size < 0 || size > min(len(data), guestproto.MaxChunk) ||
			out.Offsets[i] < r.Offsets[i] || out.Offsets[i] > math.MaxInt64-guestproto.MaxChunk {
			return [2][]byte{}, errBadReply
		}
		pieces[i], data = data[:size], data[size:]
	}
	return pieces, nil
}

// Write adds at most guestproto.MaxChunk bytes to a job's stdin, and waits for
// its pipe to take them.
func (c *Client) Write(ctx context.Context, id string, data []byte, thenClose bool) error {
	return c.do(ctx, guestproto.OpWrite, guestproto.Write{ID: id, Token: rand.Uint64() | 1, Close: thenClose}, data)
}

// Signal signals a job.
func (c *Client) Signal(ctx context.Context, id string, signal int) error {
	return c.do(ctx, guestproto.OpSignal, guestproto.Signal{ID: id, Signal: signal}, nil)
}

// Release lets a held job go on without its reader.
func (c *Client) Release(ctx context.Context, id string) error {
	return c.do(ctx, guestproto.OpRelease, guestproto.Release{ID: id}, nil)
}

// Resize changes the size of a job's terminal.
func (c *Client) Resize(ctx context.Context, id string, size guestproto.TerminalSize) error {
	return c.do(ctx, guestproto.OpResize, guestproto.Resize{ID: id, Size: size}, nil)
}

// Usage measures the guest. No figure is negative.
func (c *Client) Usage(ctx context.Context) (u guestproto.Usage, err error) {
	if _, err = c.call(ctx, guestproto.OpUsage, nil, nil, &u); err == nil && (u.CPUPercent < 0 || min(u.Memory, u.Disk, u.Tasks) < 0) {
		err = errBadReply
	}
	return u, err
}

// Check fails unless every mount is in place and answers.
func (c *Client) Check(ctx context.Context) (h guestproto.Health, err error) {
	_, err = c.call(ctx, guestproto.OpCheck, nil, nil, &h)
	return h, err
}

// checkJob brings what a guest says of job id within bounds.
func checkJob(job guestproto.Job, id string) guestproto.Job {
	job.ID = id
	job.Command = Printable(job.Command, guestproto.MaxSummary)
	job.StdoutBytes, job.StderrBytes = max(0, job.StdoutBytes), max(0, job.StderrBytes)
	if job.ExitCode < 0 || job.ExitCode > math.MaxUint8 {
		job.ExitCode = math.MaxUint8
	}
	if job.Started = job.Started.UTC(); job.Started.Year() < 0 || job.Started.Year() > 9999 {
		job.Started = time.Time{} // JSON cannot hold it
	}
	return job
}
