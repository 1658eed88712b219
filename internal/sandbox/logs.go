package sandbox

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"wsfs/client"
	"wsfs/internal/guestproto"
)

// logPoll is how often a guest whose log is followed is asked for its jobs.
const logPoll = 250 * time.Millisecond

// logPart is a stretch of one stream of a job.
type logPart struct {
	logStream
	from, to int64
}

type logStream struct {
	job    string
	stream int
}

// Logs emits the output that a guest keeps: job by job, and of each its stdout
// before its stderr. A log that is followed ends with its job, if it has one.
func (m *Manager) Logs(ctx context.Context, name string, opts client.LogOptions, emit func(client.Event) error) error {
	return m.withGuest(ctx, name, func(v *vm) error {
		var shown map[logStream]int64
		for {
			parts, done, err := v.logParts(ctx, opts.Job, shown)
			if err == nil && shown == nil && opts.Tail != nil {
				err = v.keepLastLines(ctx, parts, *opts.Tail)
			}
			if err != nil {
				return err
			}
			shown = map[logStream]int64{}
			for _, part := range parts {
				shown[part.logStream] = part.to
				err := v.readPart(ctx, part, func(offset int64, data []byte) error {
					return emit(client.Event{JobID: part.job, Stream: streamNames[part.stream], Offset: offset, Data: data})
				})
				if err != nil {
					return err
				}
			}
			if done || !opts.Follow {
				return nil
			}
			select {
			case <-time.After(logPoll):
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	})
}

// logParts returns what one job, or every job, has kept beyond what was shown.
func (v *vm) logParts(ctx context.Context, only string, shown map[logStream]int64) (parts []logPart, done bool, err error) {
	var jobs []guestproto.Job
	if only == "" {
		jobs, err = v.jobs(ctx)
	} else {
		var job client.Job
		job, err = v.wait(ctx, only, 0)
		jobs, done = append(jobs, guestproto.Job(job)), job.Done
	}
	for _, job := range jobs {
		for stream, end := range [2]int64{job.StdoutBytes, job.StderrBytes} {
			id := logStream{job.ID, stream}
			parts = append(parts, logPart{id, max(shown[id], end-guestproto.OutputBuffer), end})
		}
	}
	return parts, done, err
}

// readPart passes on as much of a part as the guest still has.
func (v *vm) readPart(ctx context.Context, part logPart, take func(offset int64, data []byte) error) error {
	const never = math.MaxInt64 / 2
	for part.from < part.to {
		read := guestproto.Read{ID: part.job, Offsets: [2]int64{never, never}}
		read.Offsets[part.stream] = part.from
		out, pieces, err := v.readOutput(ctx, read)
		if refused, ok := errors.AsType[*guestproto.Error](err); ok && refused.Code == guestproto.CodeNoJob {
			return nil
		}
		offset, data := out.Offsets[part.stream], pieces[part.stream]
		if err != nil || len(data) == 0 || offset >= part.to {
			return err
		}
		if err := take(offset, data[:min(int64(len(data)), part.to-offset)]); err != nil {
			return err
		}
		part.from = offset + int64(len(data))
	}
	return nil
}

// keepLastLines shortens parts to their last lines. The end of a part ends a line.
func (v *vm) keepLastLines(ctx context.Context, parts []logPart, lines int) error {
	for i, part := range slices.Backward(parts) {
		start := part.to
		for end := part.to; end > part.from && lines > 0; end -= guestproto.MaxChunk {
			var chunk []byte
			var first int64 // the offset of chunk
			err := v.readPart(ctx, logPart{part.logStream, max(part.from, end-guestproto.MaxChunk), end}, func(offset int64, data []byte) error {
				chunk, first = append(chunk, data...), offset-int64(len(chunk))
				return nil
			})
			if err != nil {
				return err
			}
			for at := len(chunk) - 1; at >= 0; at-- {
				if chunk[at] == '\n' && first+int64(at) < part.to-1 {
					if lines--; lines == 0 {
						break
					}
				}
				start = first + int64(at)
			}
		}
		if parts[i].from = start; start < part.to && lines > 0 {
			lines-- // the part's first
		}
	}
	return nil
}
