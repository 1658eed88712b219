package sandbox

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"wsfs/internal/base/keylock"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/joblist"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/model"
)

// endPoll is how long the agent may delay its answer to the wait for a job that nobody follows.
const endPoll = 5 * time.Minute

// jobKeeper learns of the start and the end of each job of a VM. It keeps their list and, if the
// sandbox tracks its jobs, takes the snapshots around them.
type jobKeeper struct {
	*vm
	tracks bool
	list   *joblist.File // nil until the VM is recorded as running

	listed atomic.Pointer[joblist.File] // list, for those who may come before it is set

	// ending is held while a job's end is recorded, and through the start of a tracked job. It
	// guards the fields below, and the entries of the list.
	ending       keylock.Mutex
	lastSnapshot string
	closed       bool
}

// read returns the list in the VM's directory. It reports false if there is none, as after a pause
// by the last release.
func (k *jobKeeper) read() (list joblist.List, found bool) {
	list, err := k.readFile()
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		k.claim.Notify("the records of its earlier jobs are lost: %v", err)
	}
	return list, err == nil
}

func (k *jobKeeper) readFile() (joblist.List, error) {
	r := k.claim.Record()
	text, err := os.ReadFile(filepath.Join(k.path, statedir.JobsFile))
	if err != nil {
		return joblist.New(r), err
	}
	return joblist.Decode(text, r)
}

func (k *jobKeeper) open(list joblist.List) {
	for _, e := range list.Entries {
		k.lastSnapshot = cmp.Or(e.After, e.Before, k.lastSnapshot)
	}
	k.lastSnapshot, list.AtPause = cmp.Or(list.AtPause, k.lastSnapshot), ""
	k.list = joblist.NewFile(filepath.Join(k.path, statedir.JobsFile), list, k.log)
	k.listed.Store(k.list)
}

// openAfterBoot comes before a VM that has booted takes calls. No earlier job runs any more.
func (k *jobKeeper) openAfterBoot(ctx context.Context) {
	list, _ := k.read()
	cut := list.CutAll()
	k.open(list)
	k.ending.Lock()
	defer k.ending.Unlock()
	k.snapshotEnded(ctx, false)
	k.events.jobEnded(k.claim.Record(), cut...)
}

// openAndWatch comes before a VM that was resumed or adopted takes calls.
func (k *jobKeeper) openAndWatch(ctx context.Context, adopted bool) {
	list, found := k.read()
	k.open(list)
	for _, e := range list.Entries {
		if !e.Done {
			k.watch(e.ID)
		}
	}
	if found && !adopted {
		return
	}
	if err := k.catchUp(ctx, true); err != nil {
		k.log.Warn("cannot list the jobs of a sandbox", "error", err)
	}
}

// start starts a job that is given secrets. The caller holds the guest's NewCalls, and sees to it that the job's end is learnt.
func (k *jobKeeper) start(ctx context.Context, start proto.Start, secrets []string) (proto.Job, error) {
	e := joblist.Entry{Login: start.Login}
	if start.Process != nil {
		e.Tag = start.Process.Tag
	}
	if k.tracks {
		if err := k.ending.LockContext(ctx); err != nil {
			return proto.Job{}, err
		}
		defer k.ending.Unlock()
		e.Before, e.NotRecorded = k.snapshot(k.guest.Context(), true)
	}
	if err := ctx.Err(); err != nil {
		return proto.Job{}, err
	}
	ctx, cancel := k.guest.Deadline(context.WithoutCancel(ctx), 0)
	defer cancel()
	e.Prints = k.list.AddPrints(secrets)
	job, err := k.guest.Agent.Start(ctx, start)
	if err != nil {
		return job, err
	}
	k.add(e, job)
	return job, nil
}

// add puts a job into the list as running, and without output.
func (k *jobKeeper) add(e joblist.Entry, job proto.Job) {
	e.Job = proto.Job{ID: job.ID, Command: job.Command, PID: job.PID, Started: job.Started, Service: job.Service, Terminal: job.Terminal}
	if k.tracks {
		for _, other := range k.list.List().Entries {
			if !other.Done {
				k.list.Put(other.Overlapping(e.ID))
				e = e.Overlapping(other.ID)
			}
		}
	}
	k.list.Put(e)
	k.tellNotRecorded(e)
	k.events.report(k.claim.Record(), model.SandboxEvent{Type: model.EventJobStart, Job: e.ID})
}

// isRunning reports whether a job's end has yet to be recorded.
func (k *jobKeeper) isRunning(id string) bool {
	e, ok := k.list.Find(id)
	return ok && !e.Done
}

// watch waits in the background for the end of a job that nobody follows.
func (k *jobKeeper) watch(id string) {
	k.tasks.others.Go(func() {
		life := k.guest.Context()
		for life.Err() == nil && k.isRunning(id) {
			asked := time.Now()
			job, err := k.askFor(life, id, endPoll)
			if job.Done && err == nil || isNoJob(err) {
				k.guest.NewCalls.Lock()
				defer k.guest.NewCalls.Unlock()
				k.recordEnd(job, jobOutput{})
				return
			}
			select { // a guest that does not wait must not make the host spin
			case <-time.After(time.Second - time.Since(asked)):
			case <-life.Done():
			}
		}
	})
}

func (k *jobKeeper) askFor(ctx context.Context, id string, maxWait time.Duration) (job proto.Job, err error) {
	err = k.guest.CallAcrossSaves(ctx, maxWait, func(ctx context.Context) (err error) {
		job, err = k.guest.Agent.Wait(ctx, id, maxWait)
		return err
	})
	return job, err
}

func isNoJob(err error) bool {
	refused, ok := errors.AsType[*proto.Error](err)
	return ok && refused.Code == proto.CodeNoJob
}

// saw is told of each state of a job that a caller gets. For a tracked job that is done, it returns
// once the end is recorded. Any other caller does not wait for a pause or stop, which records the end
// by itself, or else leaves that to the job's watcher.
func (k *jobKeeper) saw(job proto.Job, output jobOutput) {
	if !job.Done || !k.isRunning(job.ID) {
		return
	}
	if k.tracks {
		k.guest.NewCalls.Lock()
	} else if !k.guest.NewCalls.TryLock() {
		return
	}
	defer k.guest.NewCalls.Unlock()
	k.recordEnd(job, output)
}

// recordEnd needs the guest's NewCalls. A job that is not done is one that the guest has forgotten.
func (k *jobKeeper) recordEnd(job proto.Job, output jobOutput) {
	k.ending.Lock()
	defer k.ending.Unlock()
	e, ok := k.list.Find(job.ID)
	if !ok || e.Done || k.closed {
		return
	}
	ctx := k.guest.Context()
	if job.Done {
		e = k.withOutput(ctx, e, job, output)
	} else {
		e = e.Cut()
	}
	k.finish(ctx, e, true)
}

// finish records the entry of a job that is done.
func (k *jobKeeper) finish(ctx context.Context, e joblist.Entry, collect bool) {
	if e.LacksAfter() {
		e.After, e.NotRecorded = k.snapshot(ctx, collect)
		k.tellNotRecorded(e)
	}
	k.list.Put(e)
	k.events.jobEnded(k.claim.Record(), e)
}

// catchUp brings the list up to date with the guest. No call can begin meanwhile. Without collect,
// the workspace has all that the jobs have written.
func (k *jobKeeper) catchUp(ctx context.Context, collect bool) error {
	k.ending.Lock()
	defer k.ending.Unlock()
	var jobs []proto.ListedJob
	err := k.guest.Call(ctx, func(ctx context.Context) (err error) {
		jobs, err = k.guest.Agent.NumberedJobs(ctx)
		return err
	})
	known := k.list.List()
	isKnown := func(job proto.ListedJob) bool {
		_, ok := known.Find(job.ID)
		return ok
	}
	for i, job := range jobs {
		// A finished job before one that the list has was dropped from the list.
		if !isKnown(job) && (!job.Done || !slices.ContainsFunc(jobs[i:], isKnown)) {
			k.addUnknown(job.Job)
		}
		switch e, ok := k.list.Find(job.ID); {
		case !ok:
		case job.Done && !e.Done:
			k.finish(ctx, k.withOutput(ctx, e, job.Job, jobOutput{}), collect)
		case job.Done == e.Done && joblist.Written(job.Job) != joblist.Written(e.Job):
			k.list.Put(k.withOutput(ctx, e, job.Job, jobOutput{}))
		}
	}
	k.snapshotEnded(ctx, collect)
	return err
}

// addUnknown adds a job whose start was never confirmed, or was before there was a list.
func (k *jobKeeper) addUnknown(job proto.Job) {
	var e joblist.Entry
	if k.tracks {
		e.NotRecorded = "no daemon saw it start"
	}
	k.add(e, job)
	if !job.Done {
		k.watch(job.ID)
	}
}

// save returns the list for a VM whose jobs are frozen, and whose workspace has their writes. A
// final save notes the workspace for the tracked jobs that run, which may never go on.
func (k *jobKeeper) save(ctx context.Context, final bool) []byte {
	k.ending.Lock()
	defer k.ending.Unlock()
	list := k.list.List()
	if final && slices.ContainsFunc(list.Entries, joblist.Entry.LacksAfter) {
		list.AtPause, _ = k.snapshot(ctx, false) // or else the next start takes one
	}
	return list.Encode()
}

// cutAll records that the jobs have ended with the VM. With collected, the workspace has their writes.
// Otherwise the next start takes their snapshot.
func (k *jobKeeper) cutAll(ctx context.Context, collected bool) {
	if k.list == nil {
		return
	}
	k.ending.Lock()
	defer k.ending.Unlock()
	if k.closed {
		return
	}
	list := k.list.List()
	cut := list.CutAll()
	for _, e := range cut {
		k.list.Put(e)
	}
	if collected {
		k.snapshotEnded(ctx, false)
	}
	k.events.jobEnded(k.claim.Record(), cut...)
}

// close leaves the jobs that still run to whoever has the VM next.
func (k *jobKeeper) close() {
	if k.list == nil {
		return
	}
	k.ending.Lock()
	defer k.ending.Unlock()
	k.closed = true
	k.list.Close()
}
