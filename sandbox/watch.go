package sandbox

import (
	"context"
	"errors"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/watch"
	"wsfs/sandbox/model"
)

const (
	// maxStreams bounds the calls of Watch and Events that are under way.
	maxStreams = 512

	// watchPoll is how often a watch reads the store while its sandbox does not run here.
	watchPoll = time.Second
)

// UntilStop returns a context that also ends when the daemon begins to stop, with the reason as its cause.
func (m *Manager) UntilStop(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	forget := context.AfterFunc(m.tasks.untilStop, func() { cancel(errShutdown) })
	return ctx, func() {
		forget()
		cancel(nil)
	}
}

// stream runs a call that may last for ever. A shutdown ends it, and does not wait for it.
func (m *Manager) stream(ctx context.Context, run func(context.Context) error) error {
	if !m.streams.TryAcquire(1) {
		return errcode.Errorf(errcode.Limit, "this daemon has %d streams of events and changes open; close some", maxStreams)
	}
	defer m.streams.Release(1)
	ctx, cancel := m.UntilStop(ctx)
	defer cancel()
	err := run(ctx)
	switch {
	case err != nil && m.tasks.untilStop.Err() != nil: // ctx hears of it only a moment later
		return errShutdown
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	}
	return err
}

// Watch emits the changes of a sandbox's workspace, whoever makes them, until ctx ends or the sandbox
// is removed. A model.EventPosition says that it has caught up. It neither wakes the sandbox nor counts as use.
//
// The changes are the differences between successive commits, in the order of their paths. So nothing
// waits for emit, and a slow caller gets several changes of a file as one. A cursor holds on any
// daemon, until the collector frees the tree that it names.
func (m *Manager) Watch(ctx context.Context, name string, opts model.WatchOptions, emit func(model.FileChange) error) error {
	return m.stream(ctx, func(ctx context.Context) error {
		r, err := m.lifecycle.recordOf(ctx, name)
		if err != nil {
			return err
		} else if r.State == record.Removed {
			return m.records.NotFound(r)
		}
		w, err := watch.New(m.store, r, opts, emit)
		for wait := false; err == nil; wait = true {
			var tree volume.Root
			if tree, err = m.nextTree(ctx, r, w, wait, opts.HandOver); err == nil {
				err = w.MoveTo(ctx, tree)
			} else if errors.Is(err, errNoTreeYet) {
				err = nil
			}
		}
		return err
	})
}

var errNoTreeYet = errors.New("the workspace is being made or removed")

// nextTree returns the stored tree of a sandbox's workspace. With wait, it first gives that a moment to change.
func (m *Manager) nextTree(ctx context.Context, of record.Record, w *watch.Watch, wait bool, handOver func() bool) (volume.Root, error) {
	if v := m.registry.vm(of.Name); v != nil && v.sandboxID == of.ID {
		var tree volume.Root
		var err error
		if wait {
			tree, err = v.mounts.Workspace.AwaitNewTree(ctx, w.Tree(), watchPoll)
		} else {
			tree, err = v.mounts.Workspace.CommittedTree(ctx)
		}
		if err == nil {
			return tree, nil
		}
		// The VM is leaving, or the store fails. The store tells which.
	}
	if wait {
		select {
		case <-time.After(watchPoll):
		case <-ctx.Done():
			return volume.Root{}, context.Cause(ctx)
		}
	}
	r, err := m.records.Existing(ctx, of.Name)
	if err != nil {
		return volume.Root{}, err
	} else if r.ID != of.ID {
		return volume.Root{}, errcode.Errorf(errcode.NotFound, "sandbox %s was removed, and another has its name now", r.Name)
	} else if holder := m.records.HeldElsewhere(r); holder != nil && r.State == model.Running && handOver != nil && handOver() {
		return volume.Root{}, holder
	}
	head, err := m.store.LiveHead(ctx, r.WorkspaceName())
	if errors.Is(err, volume.ErrNotFound) && (r.State == model.Starting || r.State == model.Removing) {
		return volume.Root{}, errNoTreeYet
	} else if err != nil {
		return volume.Root{}, err
	}
	return head.Root, nil
}
