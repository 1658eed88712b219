package sandbox

import (
	"context"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/model"
)

const (
	// terminalPace is how long a terminal waits for a viewer that is a whole
	// buffer behind, or has gone.
	terminalPace = 10 * time.Second

	// emptyGap keeps a guest that does not wait for output from making the host spin.
	emptyGap = 50 * time.Millisecond
)

var streamNames = [2]string{"stdout", "stderr"}

// Attach emits a job's events from the given offsets of stdout and stderr,
// until it ends.
func (j Jobs) Attach(ctx context.Context, id string, offsets [2]int64, emit func(model.Event) error) error {
	return j.attach(ctx, id, proto.Read{Offsets: offsets}, emit)
}

// AttachTerminal is Attach for a job on a terminal. The job slows down for a viewer that falls behind.
func (j Jobs) AttachTerminal(ctx context.Context, id string, offset int64, emit func(model.Event) error) error {
	return j.attach(ctx, id, proto.Read{Offsets: [2]int64{offset}, Pace: terminalPace}, emit)
}

func (j Jobs) attach(ctx context.Context, id string, read proto.Read, emit func(model.Event) error) error {
	enough := func(stored storedJobs) bool { return stored.canRead(id, read.Offsets) }
	return j.read(ctx, enough, func(run jobReader) error {
		job, err := run.wait(ctx, id, 0)
		if err != nil {
			return err
		}
		if read.Pace > 0 && !job.Terminal {
			return errcode.Errorf(errcode.Invalid, "job %s has no terminal; read its output, or start it with one", id)
		}
		return run.follow(ctx, job, read, emit)
	})
}

// ReadOutput returns what a job has written from the given offsets. It waits up
// to maxWait for any output, or for the job's end.
func (j Jobs) ReadOutput(ctx context.Context, id string, offsets [2]int64, maxWait time.Duration) (model.Output, error) {
	return j.ReadPaced(ctx, id, offsets, maxWait, 0)
}

// ReadPaced is ReadOutput for a reader that is to miss nothing. For the time pace, the job waits
// rather than drop output that has not been read.
func (j Jobs) ReadPaced(ctx context.Context, id string, offsets [2]int64, maxWait, pace time.Duration) (model.Output, error) {
	var data [2][]byte
	var result model.Output
	read := proto.Read{ID: id, Offsets: offsets, MaxWait: maxWait, Pace: pace}
	enough := func(stored storedJobs) bool { return stored.canRead(id, offsets) }
	err := j.read(ctx, enough, func(run jobReader) error {
		// A full buffer takes one more round, since the guest's ring buffer wraps around.
		for round := range proto.OutputBuffer/proto.MaxChunk + 1 {
			out, pieces, err := run.readOutput(ctx, read)
			if err != nil || round > 0 && out.Offsets != read.Offsets {
				return err // a gap comes only at the start of a reply
			}
			if err := run.endedByDaemon(out.End); err != nil {
				return err
			}
			for stream, piece := range pieces {
				result.Dropped += out.Offsets[stream] - read.Offsets[stream]
				data[stream], read.Offsets[stream] = append(data[stream], piece...), out.Offsets[stream]+int64(len(piece))
			}
			result.Job, result.End, read.MaxWait = run.describe(out.Job), out.End, 0
			if read.Offsets[0] >= out.Job.StdoutBytes && read.Offsets[1] >= out.Job.StderrBytes {
				break
			}
		}
		return nil
	})
	result.Stdout, result.Stderr = append([]byte{}, data[0]...), append([]byte{}, data[1]...)
	result.StdoutOffset, result.StderrOffset = read.Offsets[0], read.Offsets[1]
	return result, err
}

func (run jobReader) follow(ctx context.Context, job proto.Job, read proto.Read, emit func(model.Event) error) error {
	if err := emit(model.Event{Job: new(run.describe(job))}); err != nil {
		return err
	}
	read.ID, read.MaxWait = job.ID, longPoll
	for {
		asked := time.Now()
		out, pieces, err := run.readOutput(ctx, read)
		if err != nil {
			return err
		}
		for stream, data := range pieces {
			dropped := out.Offsets[stream] - read.Offsets[stream]
			read.Offsets[stream] = out.Offsets[stream] + int64(len(data))
			if len(data) == 0 && dropped == 0 {
				continue
			}
			if err := emit(model.Event{Stream: streamNames[stream], Offset: out.Offsets[stream], Data: data, Dropped: dropped}); err != nil {
				return err
			}
		}
		if err := run.endedByDaemon(out.End); err != nil {
			return err
		}
		if out.End {
			return emit(model.Event{Job: new(run.describe(out.Job))})
		}
		if out.Sizes == [2]int{} {
			time.Sleep(emptyGap - time.Since(asked))
		}
	}
}
