package sandbox

import (
	"context"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/joblist"
)

// jobOutput is the end of what a reader has had of a job's streams.
type jobOutput struct {
	tails [2][]byte
	ends  [2]int64
}

// readTail is more than is kept, so that a secret which reaches into the kept part is found.
const readTail = 2 * joblist.MaxTail

func (o *jobOutput) add(out proto.Output, pieces [2][]byte) {
	for stream, piece := range pieces {
		tail := o.tails[stream]
		if len(piece) == 0 {
			continue
		} else if out.Offsets[stream] != o.ends[stream] {
			tail = tail[:0]
		}
		if extra := len(tail) + len(piece) - readTail; extra > 0 {
			tail = tail[:copy(tail, tail[min(extra, len(tail)):])]
		}
		o.tails[stream], o.ends[stream] = append(tail, piece...), out.Offsets[stream]+int64(len(piece))
	}
}

// withOutput returns an entry with a job's state and last output. It asks the guest for the
// output that is not in had yet. Output that cannot be read, or checked for secrets, counts as dropped.
func (k *jobKeeper) withOutput(ctx context.Context, e joblist.Entry, job proto.Job, had jobOutput) joblist.Entry {
	e.Job, e.Output = job, [2][]byte{}
	written := joblist.Written(job)
	if written == [2]int64{} || e.Login {
		return e
	}
	// The guest's ring buffer may wrap around, which takes a second call.
	for try := 0; try < 2 && (had.ends[0] < written[0] || had.ends[1] < written[1]); try++ {
		read := proto.Read{ID: job.ID, Offsets: [2]int64{max(had.ends[0], written[0]-readTail), max(had.ends[1], written[1]-readTail)}}
		err := k.guest.Call(ctx, func(ctx context.Context) error {
			out, pieces, err := k.guest.Agent.Read(ctx, read)
			had.add(out, pieces)
			return err
		})
		if err != nil {
			break
		}
	}
	for stream, tail := range had.tails {
		// What the job left in the background may have written more meanwhile.
		if extra := had.ends[stream] - written[stream]; extra >= 0 && extra < int64(len(tail)) {
			if secrets, known := k.secretsIn(tail); known {
				e.Output[stream] = mask(tail, secrets)[:int64(len(tail))-extra]
			}
		}
	}
	return e
}
