package sandbox

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// Watch emits the changes in a directory as the guest's kernel sees them, until ctx ends or the VM leaves.
// It calls ready once none can be missed. Rather than lose a change, it fails.
func (f RootFiles) Watch(ctx context.Context, dir string, opts model.DirWatchOptions, ready func() error, emit func(model.DirEvent) error) error {
	return f.withWatch(ctx, dir, opts, true, func(w dirWatch) error {
		err := ready()
		for err == nil {
			asked := time.Now()
			var size int
			if size, _, err = w.read(ctx, longPoll, emit); err == nil && size == 0 {
				time.Sleep(emptyGap - time.Since(asked))
			}
		}
		return err
	})
}

// StartWatch is Watch for a caller who polls, and returns the watch's ID. The guest keeps the changes, also
// through a pause, until StopWatch or for an hour after the last PollWatch.
func (f RootFiles) StartWatch(ctx context.Context, dir string, opts model.DirWatchOptions) (id string, err error) {
	err = f.withWatch(ctx, dir, opts, false, func(w dirWatch) error {
		id = w.id
		return ctx.Err()
	})
	return id, err
}

// PollWatch emits the changes since the last call. If the watch has failed since, the next call says so.
func (f RootFiles) PollWatch(ctx context.Context, id string, emit func(model.DirEvent) error) error {
	return f.files.lifecycle.withGuest(ctx, f.files.sandbox, func(v *vm) error {
		for total := 0; total < proto.WatchBuffer; {
			size, more, err := dirWatch{v.guest, id}.read(ctx, 0, emit)
			if err != nil || !more || size == 0 {
				return err
			}
			total += size
		}
		return nil
	})
}

// StopWatch ends a watch from StartWatch.
func (f RootFiles) StopWatch(ctx context.Context, id string) error {
	return f.files.lifecycle.withGuest(ctx, f.files.sandbox, func(v *vm) error { return dirWatch{v.guest, id}.close(ctx) })
}

// withWatch opens a watch for use, and closes it if that fails.
func (f RootFiles) withWatch(ctx context.Context, dir string, opts model.DirWatchOptions, attached bool, use func(dirWatch) error) error {
	if err := f.files.check(dir, link.FileCall{}); err != nil {
		return err
	}
	return f.files.lifecycle.withGuest(ctx, f.files.sandbox, func(v *vm) error {
		r, w := v.claim.Record(), dirWatch{v.guest, record.NewID()}
		spec := proto.Watch{
			ID: w.id, Path: []byte(dir), User: cmp.Or(f.files.user, r.JobUser()),
			Recursive: opts.Recursive, Entries: opts.Entries, Attached: attached,
		}
		err := v.guest.CallAcrossSaves(ctx, 0, func(ctx context.Context) error { return v.guest.Agent.OpenWatch(ctx, spec) })
		if err == nil {
			err = use(w)
		}
		if err != nil {
			_ = w.close(context.WithoutCancel(ctx)) // otherwise a resume ends it, or its time does
		}
		return err
	})
}

// dirWatch is a watch in a guest.
type dirWatch struct {
	guest *guest.Guest
	id    string
}

var changeKinds = []proto.ChangeKind{proto.Created, proto.Written, proto.Modified, proto.Removed, proto.Renamed}

// read emits one batch of changes, and returns its size.
func (w dirWatch) read(ctx context.Context, maxWait time.Duration, emit func(model.DirEvent) error) (size int, more bool, err error) {
	var state proto.WatchState
	var batch []byte
	read := proto.WatchRead{ID: w.id, Token: rand.Uint64(), MaxWait: maxWait}
	err = w.guest.CallAcrossSaves(ctx, maxWait, func(ctx context.Context) (err error) {
		state, batch, err = w.guest.Agent.ReadWatch(ctx, read)
		return err
	})
	if err != nil {
		return 0, false, err
	}
	lines := lineWriter[proto.Change]{take: func(c proto.Change) error {
		e := model.DirEvent{Name: string(c.Name), Kind: string(c.Kind)}
		if !slices.Contains(changeKinds, c.Kind) {
			return errBadListing
		} else if c.Entry != nil {
			e.Entry = new(fileEntry(*c.Entry))
		}
		return emit(e)
	}}
	_, err = lines.Write(batch)
	return len(batch), state.More, cmp.Or(err, lines.end())
}

func (w dirWatch) close(ctx context.Context) error {
	return w.guest.CallAcrossSaves(ctx, 0, func(ctx context.Context) error { return w.guest.Agent.CloseWatch(ctx, w.id) })
}
