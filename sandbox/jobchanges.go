package sandbox

import (
	"context"
	"errors"

	"wsfs/internal/guest/link"
	"wsfs/sandbox/internal/joblist"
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
