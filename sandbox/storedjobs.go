package sandbox

import (
	"context"
	"errors"
	"os"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/joblist"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// atRest returns the record of a sandbox that is paused or stopped, for a call that the store may be
// able to answer. It reports false for any other, and for one that is moving to another daemon.
func (l *lifecycle) atRest(ctx context.Context, name string) (r record.Record, ok bool, err error) {
	for {
		v, change := l.registry.lookup(name)
		if v != nil && (change == nil || v.activity.current() != idlePausing) {
			return r, false, nil
		} else if change == nil {
			break
		} else if err := await(ctx, change); err != nil {
			return r, false, err
		}
	}
	if r, err = l.records.Existing(ctx, name); err != nil {
		return r, false, err
	}
	if r.State != model.Paused && r.State != model.Stopped {
		return r, false, l.records.HeldElsewhere(r)
	}
	return r, !r.Moving && !r.NeverRan() && checkComplete(r) == nil, nil
}

// storedJobs is the jobSource of a sandbox that is paused or stopped.
type storedJobs struct {
	joblist.List
	wakes bool // a call to its guest resumes it
}

// readJobs reports false for a sandbox that the last release has paused: only its memory has its jobs.
func (l *lifecycle) readJobs(ctx context.Context, r record.Record) (jobs storedJobs, found bool, err error) {
	jobs = storedJobs{List: joblist.New(r), wakes: r.State == model.Paused && r.WakesForCalls()}
	text, err := l.saved.ReadJobs(ctx, r)
	if errors.Is(err, os.ErrNotExist) {
		return jobs, r.State == model.Stopped, nil
	} else if err == nil {
		jobs.List, err = joblist.Decode(text, r)
	}
	if r.State == model.Stopped {
		jobs.CutAll()
	}
	return jobs, err == nil, err
}

// isSettled reports whether the guest has nothing to add about a job. That holds for an unknown one.
func (s storedJobs) isSettled(id string) bool {
	e, ok := s.Find(id)
	return !ok || e.Done
}

// canRead reports whether a read of a job's output should do without the guest. That may have more of it.
func (s storedJobs) canRead(id string, offsets [2]int64) bool {
	out, _ := s.entry(id).Read(offsets)
	return s.isSettled(id) && (!s.wakes || out.Offsets == offsets)
}

func (s storedJobs) list(context.Context) (jobs []proto.ListedJob, _ error) {
	for _, e := range s.Entries {
		jobs = append(jobs, e.ListedJob)
	}
	return jobs, nil
}

func (s storedJobs) find(id string) (joblist.Entry, error) {
	e, ok := s.Find(id)
	if !ok {
		return e, proto.Errorf(proto.CodeNoJob, "there is no job %q among the last %d", id, proto.MaxJobs)
	}
	return e, nil
}

func (s storedJobs) wait(_ context.Context, id string, _ time.Duration) (proto.Job, error) {
	e, err := s.find(id)
	return e.Job, err
}

func (s storedJobs) readOutput(_ context.Context, read proto.Read) (proto.Output, [2][]byte, error) {
	e, err := s.find(read.ID)
	out, pieces := e.Read(read.Offsets)
	return out, pieces, err
}

func (s storedJobs) entry(id string) joblist.Entry {
	e, _ := s.Find(id)
	return e
}

func (storedJobs) endedByDaemon(bool) error { return nil }
