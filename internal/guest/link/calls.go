package link

import (
	"context"
	crand "crypto/rand"
	"math"
	"math/rand/v2"
	"time"

	"wsfs/internal/base/inotify"
	"wsfs/internal/guest/proto"
)

// do makes a call that has no result.
func (c *Client) do(ctx context.Context, op proto.Op, args any, data []byte) error {
	_, err := c.call(ctx, op, args, data, nil)
	return err
}

// Ready waits until the agent answers.
func (c *Client) Ready(ctx context.Context) error { return c.do(ctx, proto.OpList, nil, nil) }

// Configure sets the guest's host name and clock, and reseeds its random generator.
func (c *Client) Configure(ctx context.Context, hostname string) error {
	entropy := make([]byte, 64)
	_, _ = crand.Read(entropy) // never fails
	return c.do(ctx, proto.OpConfigure, proto.Configure{Hostname: hostname, Now: time.Now(), Entropy: entropy}, nil)
}

// Mount mounts a stream, which a Relay must be serving.
func (c *Client) Mount(ctx context.Context, m proto.Mount) error {
	return c.do(ctx, proto.OpMount, m, nil)
}

// Park moves a mount out of the way, until Unpark. Both calls are idempotent.
func (c *Client) Park(ctx context.Context, stream int) error {
	return c.do(ctx, proto.OpPark, proto.Place{Stream: stream}, nil)
}

// Unpark moves a mount back to where Park found it.
func (c *Client) Unpark(ctx context.Context, stream int) error {
	return c.do(ctx, proto.OpUnpark, proto.Place{Stream: stream}, nil)
}

// Features reports what the guest's kernel supports, and resolves a user to a UID and GID.
func (c *Client) Features(ctx context.Context, p proto.Probe) (f proto.Features, err error) {
	_, err = c.call(ctx, proto.OpFeatures, p, nil, &f)
	return f, err
}

// Notify sends concatenated FUSE notifications, and returns once the guest's kernel has handled
// them.
func (c *Client) Notify(ctx context.Context, stream int, messages []byte) error {
	return c.do(ctx, proto.OpNotify, proto.Notify{Stream: stream}, messages)
}

// Watches returns what the jobs watch on a mount.
func (c *Client) Watches(ctx context.Context, stream int) (w inotify.Watches, err error) {
	_, err = c.call(ctx, proto.OpWatches, proto.Place{Stream: stream}, nil, &w)
	return w, err
}

// RaiseEvents has the agent take the steps that a mount's server gives it. See package inotify.
func (c *Client) RaiseEvents(ctx context.Context, stream int) error {
	return c.do(ctx, proto.OpRaise, proto.Place{Stream: stream}, nil)
}

// Freeze freezes the jobs. They may be frozen even if it returns an error.
func (c *Client) Freeze(ctx context.Context) error { return c.do(ctx, proto.OpFreeze, nil, nil) }

// Flush returns once the host has everything that the guest wrote to its mounts.
func (c *Client) Flush(ctx context.Context, f proto.Flush) error {
	return c.do(ctx, proto.OpFlush, f, nil)
}

// Shed drops clean pages of a mount.
func (c *Client) Shed(ctx context.Context, s proto.Shed) error {
	return c.do(ctx, proto.OpShed, s, nil)
}

// Layout tells how to find the guest's free memory.
func (c *Client) Layout(ctx context.Context) (l proto.Layout, err error) {
	_, err = c.call(ctx, proto.OpLayout, nil, nil, &l)
	return l, err
}

// Refresh checks the mounts, and refreshes the attributes of their open files.
func (c *Client) Refresh(ctx context.Context) error { return c.do(ctx, proto.OpRefresh, nil, nil) }

// Thaw lets the jobs run.
func (c *Client) Thaw(ctx context.Context, t proto.Thaw) error {
	return c.do(ctx, proto.OpThaw, t, nil)
}

// Abandon aborts the pipes that a dead daemon left open.
func (c *Client) Abandon(ctx context.Context) error { return c.do(ctx, proto.OpAbandon, nil, nil) }

// EndJobs ends every process of every job.
func (c *Client) EndJobs(ctx context.Context) error { return c.do(ctx, proto.OpEndJobs, nil, nil) }

// Start starts a job.
func (c *Client) Start(ctx context.Context, s proto.Start) (proto.Job, error) {
	op := proto.OpStart
	if s.Process != nil {
		op = proto.OpSpawn
	}
	var job proto.Job
	_, err := c.call(ctx, op, s, nil, &job)
	return checkJob(job, s.ID), err
}

// Wait returns a job's state once it is done, or after maxWait.
func (c *Client) Wait(ctx context.Context, id string, maxWait time.Duration) (proto.Job, error) {
	var job proto.Job
	_, err := c.call(ctx, proto.OpWait, proto.Wait{ID: id, MaxWait: maxWait}, nil, &job)
	return checkJob(job, id), err
}

// Jobs lists the jobs that the agent remembers, oldest first.
func (c *Client) Jobs(ctx context.Context) (jobs []proto.Job, err error) {
	listed, err := c.NumberedJobs(ctx)
	for _, job := range listed {
		jobs = append(jobs, job.Job)
	}
	return jobs, err
}

// NumberedJobs is Jobs with each job's number.
func (c *Client) NumberedJobs(ctx context.Context) ([]proto.ListedJob, error) {
	// Decode into an array to bound memory. Given a reply full of "{},", a slice would grow to
	// forty times the reply's size.
	var listed [proto.MaxJobs + 1]*proto.ListedJob
	if _, err := c.call(ctx, proto.OpList, nil, nil, &listed); err != nil {
		return nil, err
	}
	if listed[proto.MaxJobs] != nil {
		return nil, errBadReply
	}
	var jobs []proto.ListedJob
	for _, job := range listed {
		if job != nil {
			jobs = append(jobs, proto.ListedJob{Job: checkJob(job.Job, Printable(job.ID, 64)), Number: max(0, job.Number)})
		}
	}
	return jobs, nil
}

// Read returns a piece of a job's stdout and of its stderr.
func (c *Client) Read(ctx context.Context, r proto.Read) (proto.Output, [2][]byte, error) {
	var out proto.Output
	data, err := c.call(ctx, proto.OpRead, r, nil, &out)
	if err != nil {
		return out, [2][]byte{}, err
	}
	out.Job = checkJob(out.Job, r.ID)
	pieces, err := splitOutput(r, out, data)
	return out, pieces, err
}

func splitOutput(r proto.Read, out proto.Output, data []byte) (pieces [2][]byte, err error) {
	for i, size := range out.Sizes {
		if size < 0 || size > min(len(data), proto.MaxChunk) ||
			out.Offsets[i] < r.Offsets[i] || out.Offsets[i] > math.MaxInt64-proto.MaxChunk {
			return [2][]byte{}, errBadReply
		}
		pieces[i], data = data[:size], data[size:]
	}
	return pieces, nil
}

// Write adds at most proto.MaxChunk bytes to a job's stdin, and waits for
// its pipe to take them.
func (c *Client) Write(ctx context.Context, id string, data []byte, thenClose bool) error {
	return c.do(ctx, proto.OpWrite, proto.Write{ID: id, Token: rand.Uint64() | 1, Close: thenClose}, data)
}

// Signal signals a job.
func (c *Client) Signal(ctx context.Context, id string, signal int) error {
	return c.do(ctx, proto.OpSignal, proto.Signal{ID: id, Signal: signal}, nil)
}

// Release lets a job that waits for its primary reader continue without that reader.
func (c *Client) Release(ctx context.Context, id string) error {
	return c.do(ctx, proto.OpRelease, proto.Release{ID: id}, nil)
}

// Resize changes the size of a job's terminal.
func (c *Client) Resize(ctx context.Context, id string, size proto.TerminalSize) error {
	return c.do(ctx, proto.OpResize, proto.Resize{ID: id, Size: size}, nil)
}

// Usage measures the guest. No figure is negative.
func (c *Client) Usage(ctx context.Context) (u proto.Usage, err error) {
	if _, err = c.call(ctx, proto.OpUsage, nil, nil, &u); err == nil && (u.CPUPercent < 0 || min(u.Memory, u.Cache, u.Disk, u.Tasks) < 0) {
		err = errBadReply
	}
	return u, err
}

// Activity returns what the guest's processes have done so far.
func (c *Client) Activity(ctx context.Context) (a proto.Activity, err error) {
	_, err = c.call(ctx, proto.OpActivity, nil, nil, &a)
	return a, err
}

// Check fails unless every mount is in place and answers.
func (c *Client) Check(ctx context.Context) (h proto.Health, err error) {
	_, err = c.call(ctx, proto.OpCheck, nil, nil, &h)
	return h, err
}

// checkJob sanitises the guest's description of job id.
func checkJob(job proto.Job, id string) proto.Job {
	job.ID = id
	job.Command = Printable(job.Command, proto.MaxSummary)
	job.StdoutBytes, job.StderrBytes = max(0, job.StdoutBytes), max(0, job.StderrBytes)
	if job.ExitCode < 0 || job.ExitCode > math.MaxUint8 {
		job.ExitCode = math.MaxUint8
	}
	job.Started = job.Started.UTC()
	if job.Started.Year() < 0 || job.Started.Year() > 9999 {
		job.Started = time.Time{} // JSON cannot encode such a year
	}
	return job
}
