package sandbox

import (
	"context"
	"math"
	"slices"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/model"
)

// logPoll is how often a guest whose log is followed is asked for its jobs.
const logPoll = 250 * time.Millisecond

// logPart is a stretch of one stream of a job, of which the guest may have
// dropped the start. With droppedJobs, it stands for jobs that the guest has
// forgotten altogether.
type logPart struct {
	job         string
	stream      int
	from, to    int64
	droppedJobs int64
}

// logPosition is how far a reader has come in a sandbox's log.
type logPosition struct {
	shown  map[string]proto.Job // the jobs as last listed
	newest int64                // the number of the newest of them
}

// advance returns what is new in a list of jobs, and moves past it.
func (p *logPosition) advance(jobs []proto.ListedJob) (parts []logPart) {
	listed := map[string]proto.Job{}
	for _, job := range jobs {
		listed[job.ID] = job.Job
	}
	// These have ended and been forgotten since the last look.
	var unfinished int64
	for id, job := range p.shown {
		if _, kept := listed[id]; !kept && !job.Done {
			unfinished++
		}
	}
	if unfinished > 0 {
		parts = append(parts, logPart{droppedJobs: unfinished})
	}
	for _, job := range jobs {
		if gap := job.Number - p.newest - 1; gap > 0 {
			parts = append(parts, logPart{droppedJobs: gap})
		}
		p.newest = max(p.newest, job.Number)
		before := p.shown[job.ID]
		parts = append(parts,
			logPart{job: job.ID, stream: 0, from: before.StdoutBytes, to: job.StdoutBytes},
			logPart{job: job.ID, stream: 1, from: before.StderrBytes, to: job.StderrBytes})
	}
	p.shown = listed
	return parts
}

// Logs emits the output that is kept: job by job, and of each its stdout
// before its stderr. It says where output is missing, and leaves sessions out.
// A log that is followed ends with its job, if it has one. Only following counts as use.
func (j Jobs) Logs(ctx context.Context, opts model.LogOptions, emit func(model.Event) error) error {
	send := func(run jobReader) error {
		_, isFinal := run.jobSource.(storedJobs)
		var position logPosition
		for first := true; ; first = false {
			jobs, done, err := run.loggedJobs(ctx, opts.Job)
			if err != nil {
				return err
			}
			parts := position.advance(jobs)
			if opts.Job == "" {
				parts = slices.DeleteFunc(parts, func(part logPart) bool { return run.entry(part.job).Login })
			}
			if first && opts.Tail != nil {
				if parts, err = run.lastLines(ctx, parts, *opts.Tail); err != nil {
					return err
				}
			}
			for _, part := range parts {
				if err := run.readPart(ctx, part, emit); err != nil {
					return err
				}
			}
			if done || isFinal || !opts.Follow {
				return nil
			}
			select {
			case <-time.After(logPoll):
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	}
	if !opts.Follow {
		return j.look(ctx, send)
	}
	return j.read(ctx, func(stored storedJobs) bool { return opts.Job != "" && stored.isSettled(opts.Job) }, send)
}

// loggedJobs returns every job, or only the one named and whether it is done.
func (run jobReader) loggedJobs(ctx context.Context, only string) (jobs []proto.ListedJob, done bool, err error) {
	if only == "" {
		jobs, err = run.list(ctx)
		return jobs, false, err
	}
	job, err := run.wait(ctx, only, 0)
	return []proto.ListedJob{{Job: job}}, job.Done, err
}

// readPart emits events that account for every byte of a part, as data or as dropped.
func (run jobReader) readPart(ctx context.Context, part logPart, emit func(model.Event) error) error {
	if part.droppedJobs > 0 {
		return emit(model.Event{DroppedJobs: part.droppedJobs})
	}
	const never = math.MaxInt64 / 2
	for part.from < part.to {
		read := proto.Read{ID: part.job, Offsets: [2]int64{never, never}}
		read.Offsets[part.stream] = part.from
		out, pieces, err := run.readOutput(ctx, read)
		if err != nil && !isNoJob(err) {
			return err
		}
		offset, data := min(out.Offsets[part.stream], part.to), pieces[part.stream]
		if len(data) == 0 {
			offset = part.to
		}
		data = data[:min(int64(len(data)), part.to-offset)]
		err = emit(model.Event{JobID: part.job, Stream: streamNames[part.stream], Offset: offset, Data: data, Dropped: offset - part.from})
		if err != nil {
			return err
		}
		part.from = offset + int64(len(data))
	}
	return nil
}

// lastLines shortens parts to their last lines. The end of a part ends a line.
// Output that was dropped stays in, if the lines reach back to it.
func (run jobReader) lastLines(ctx context.Context, parts []logPart, lines int) ([]logPart, error) {
	for i, part := range slices.Backward(parts) {
		if lines == 0 {
			return parts[i+1:], nil
		}
		kept := max(part.from, part.to-proto.OutputBuffer)
		for end := part.to; end > kept; end -= proto.MaxChunk {
			var events []model.Event
			chunk := logPart{job: part.job, stream: part.stream, from: max(kept, end-proto.MaxChunk), to: end}
			err := run.readPart(ctx, chunk, func(e model.Event) error {
				events = append(events, e)
				return nil
			})
			if err != nil {
				return nil, err
			}
			for _, e := range slices.Backward(events) {
				for at, b := range slices.Backward(e.Data) {
					if next := e.Offset + int64(at) + 1; b == '\n' && next < part.to {
						if lines--; lines == 0 {
							parts[i].from = next
							return parts[i:], nil
						}
					}
				}
			}
		}
		if part.from < part.to {
			lines-- // the part's first
		}
	}
	return parts, nil
}
