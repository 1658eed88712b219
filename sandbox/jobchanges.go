package sandbox

import (
	"context"
	"errors"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/joblist"
	"wsfs/snapshot"
)

// A sandbox that tracks its jobs has a snapshot of its workspace at the start and at the end of each.
// Jobs share one for as long as nothing changes, and it goes once no listed job needs it.

// maxReason bounds the text that says why a job's changes were not recorded.
const maxReason = 512

// snapshot returns the name of a snapshot of the workspace as it is now, or else why there is none.
// It returns neither if the VM has ended meanwhile.
func (k *jobKeeper) snapshot(ctx context.Context, collect bool) (name, failure string) {
	limited, cancel := context.WithTimeoutCause(ctx, k.opts.GuestTimeout, errors.New("the guest or the store did not answer in time"))
	defer cancel()
	var err error
	if collect {
		err = k.mounts.Workspace.Collect(limited)
	}
	if err == nil {
		name, err = k.mounts.Workspace.SnapshotForJob(limited, k.lastSnapshot, k.list.List().Uses)
	}
	switch {
	case collect && k.guest.Err() != nil:
		return "", ""
	case err != nil:
		return "", link.Printable(err.Error(), maxReason)
	}
	k.lastSnapshot = name
	return name, ""
}

// snapshotEnded gives a snapshot to the jobs that could not get one when they ended.
func (k *jobKeeper) snapshotEnded(ctx context.Context, collect bool) {
	var name, failure string
	for _, e := range k.list.List().Entries {
		if !e.Done || !e.LacksAfter() {
			continue
		} else if name == "" && failure == "" {
			name, failure = k.snapshot(ctx, collect)
		}
		e.After, e.NotRecorded = name, failure
		k.list.Put(e)
		k.tellNotRecorded(e)
	}
}

func (k *jobKeeper) tellNotRecorded(e joblist.Entry) {
	if e.NotRecorded != "" {
		k.claim.Notify("the changes of a job were not recorded, and `snapd jobs %s` marks it: %s", k.name, e.NotRecorded)
	}
}

// JobChange is a change that was made while a job ran.
type JobChange struct {
	snapshot.Change
	// OverlappedWith names up to 16 jobs that ran at the same time, and may have made it instead.
	OverlappedWith []string
}

// DiffJob is Diff from the start of a tracked job to its end, or until now if it still runs.
func (h History) DiffJob(ctx context.Context, id string, opts snapshot.DiffOptions, fn func(JobChange) error) error {
	job, err := h.trackedJob(ctx, h.name, id, true)
	if err != nil {
		return err
	}
	between := DiffOptions{From: job.Before, DiffOptions: opts}
	if job.After != "" {
		between.To = h.name + "@" + job.After
	}
	return h.Diff(ctx, between, func(c snapshot.Change) error { return fn(JobChange{c, job.Overlaps}) })
}

// snapshotAt returns the snapshot that a job's point stands for. It returns any other point as it is.
func (h History) snapshotAt(ctx context.Context, sandbox, point string) (string, error) {
	if id, ok := strings.CutPrefix(point, BeforeJob); ok {
		job, err := h.trackedJob(ctx, sandbox, id, false)
		return job.Before, err
	} else if id, ok := strings.CutPrefix(point, AfterJob); ok {
		job, err := h.trackedJob(ctx, sandbox, id, true)
		if err == nil && job.After == "" {
			err = errcode.Errorf(errcode.NotFound, "the end of job %s is not recorded yet; its changes so far are in the files as they are now", id)
		}
		return job.After, err
	}
	return point, nil
}

// trackedJob returns the entry of a job whose start was recorded, and with toEnd all that has followed.
func (h History) trackedJob(ctx context.Context, sandbox, id string, toEnd bool) (job joblist.Entry, err error) {
	r, err := h.find(ctx, sandbox)
	if err != nil {
		return job, err
	} else if !r.TrackJobs {
		return job, errcode.Errorf(errcode.Invalid, "sandbox %s does not record the changes of its jobs; create or fork one with --track-jobs", r.Name)
	}
	err = Jobs{h.lifecycle, sandbox}.look(ctx, func(jobs jobReader) error {
		_, err := jobs.wait(ctx, id, 0) // which records an end that has only just come
		job = jobs.entry(id)
		return err
	})
	switch {
	case err != nil:
		return job, err
	case job.NotRecorded != "" && (toEnd || job.Before == ""):
		return job, errcode.Errorf(errcode.NotFound, "the changes of job %s were not recorded: %s", id, job.NotRecorded)
	case job.Before == "":
		return job, errcode.Errorf(errcode.NotFound, "job %s began in the sandbox that %s is a copy of, and its snapshots were not copied", id, r.Name)
	}
	all, err := h.workspaces.Snapshots(ctx, r.WorkspaceName())
	has := func(name string) bool {
		return slices.ContainsFunc(all, func(s volume.Snapshot) bool { return s.Name == name })
	}
	if err == nil && (!has(job.Before) || toEnd && job.After != "" && !has(job.After)) {
		err = errcode.Errorf(errcode.NotFound, "the snapshots of job %s are no longer kept", id)
	}
	return job, err
}
