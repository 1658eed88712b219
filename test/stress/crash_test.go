package stress

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

// Each run takes a workspace through several lives of a writer, each with faults
// and most ending badly. After each life the store alone must hold a prefix of
// the history that includes everything synced, the journal must add all that was
// acknowledged, and fsck must be clean.
func TestCrashesLoseNothing(t *testing.T) {
	var seen sync.Map
	eachSeed(t, testenv.Scale(12, 200), func(t *testing.T, seed uint64) {
		r := &run{t: t, ctx: deadline(t), dice: newDice(seed, 1), faults: newDice(seed, 2), real: testenv.NewMemory(), disk: newDisk(t), model: newModel(), seen: &seen}
		r.history = []string{r.model.String()}
		f := r.open(newLink(r.real, r.faults), r.disk.dir, false)
		must(t, f.Close(r.ctx))
		for range 3 {
			r.life()
		}
	})
	// What a run comes to depends on timing too, so only many seeds are sure to meet everything.
	if !testenv.IsLong() || os.Getenv("WSFS_RUNS") != "" || t.Failed() {
		return
	}
	for _, event := range []string{"store behind", "torn tail", "killed in replay", "recovered", "restored", "sync failed", "clean close", "paged", "log in blobs"} {
		if _, ok := seen.Load(event); !ok {
			t.Errorf("no run came to %q", event)
		}
	}
}

type run struct {
	t            *testing.T
	ctx          context.Context
	dice, faults *dice
	real         *testenv.Memory
	disk         disk
	seen         *sync.Map

	model     model
	snapshots []kept
	history   []string // states since the last that the store must have; the last is acknowledged
	inDoubt   model    // the result of a restore that failed, and may have happened
}

type kept struct {
	name  string
	model model
}

func (r *run) note(event string) { r.seen.Store(event, true) }

func (r *run) options(takeOver bool) vfs.Options {
	return vfs.Options{Options: volume.Options{
		Create: true, TakeOver: takeOver, SyncTimeout: time.Minute,
		CommitInterval: pick(r.dice, []time.Duration{time.Millisecond, 5 * time.Millisecond, time.Hour}),
	}}
}

func (r *run) open(l *link, stateDir string, takeOver bool) *vfs.FS {
	r.t.Helper()
	f, err := vfs.Open(r.ctx, process(r.t, l, stateDir), "w", r.options(takeOver))
	must(r.t, err)
	r.t.Cleanup(f.Writer().Abandon)
	return f
}

func (r *run) read(f *vfs.FS) model {
	r.t.Helper()
	m, err := load(r.ctx, f)
	must(r.t, err)
	return m
}

// stored returns a workspace as the store alone has it.
func (r *run) stored(name string) model {
	r.t.Helper()
	s := process(r.t, r.real.Clone(), r.t.TempDir())
	if h, err := s.ReadHead(r.ctx, name); err == nil && len(h.LogBlobs) > 0 {
		r.note("log in blobs")
	}
	reader, err := s.Read(r.ctx, volume.Spec{Workspace: name})
	must(r.t, err)
	defer reader.Close()
	if reader.Point().Root.Paged {
		r.note("paged")
	}
	return r.read(vfs.New(reader))
}

func (r *run) expect(what string, got model, allowed ...string) {
	r.t.Helper()
	if r.inDoubt != nil {
		allowed = append(slices.Clone(allowed), r.inDoubt.String())
	}
	if !slices.Contains(allowed, got.String()) {
		r.t.Fatalf("%s holds\n%s\nbut should hold one of\n%s", what, got, strings.Join(allowed, "\n"))
	}
}

func (r *run) acknowledged() string { return r.history[len(r.history)-1] }

func (r *run) durable() { r.history = r.history[len(r.history)-1:] }

// goOnFrom takes what a new writer found as the truth.
func (r *run) goOnFrom(m model) { r.model, r.history, r.inDoubt = m, []string{m.String()}, nil }

func (r *run) life() {
	l := newLink(r.real, r.faults)
	f := r.open(l, r.disk.dir, false)
	r.expect("a new writer", r.read(f), r.acknowledged())
	l.set(func() { l.rate, l.fuse = pick(r.dice, []int{0, 4, 10}), 1+r.dice.n(40) })
	for steps := 5 + r.dice.n(60); steps > 0 && r.inDoubt == nil && (!l.isCut() || !r.dice.oneIn(4)); steps-- {
		r.step(f)
	}
	r.disk.free()

	switch ending := r.dice.n(6); {
	case ending == 0 && r.inDoubt == nil:
		l.set(func() { l.fuse, l.cut, l.rate = 0, false, 10 })
		must(r.t, f.Close(r.ctx))
		r.durable()
		r.note("clean close")
	case ending <= 2:
		l.sever()
		r.takeOver(l, f)
	default:
		l.sever()
		r.kill(l, f)
	}
	l.deliver()
	r.expect("the store, after everything was committed,", r.stored("w"), r.acknowledged())
	fsck(r.t, r.real)
}

func (r *run) step(f *vfs.FS) {
	// A call that waits for a store that is gone has to be given up.
	ctx, cancel := context.WithTimeout(r.ctx, 40*time.Millisecond)
	defer cancel()
	w := f.Writer()
	var err error
	switch op := r.dice.n(40); {
	case op < 5:
		if err = pick(r.dice, []func(context.Context) error{w.Sync, w.Sync, w.Commit})(ctx); err == nil {
			r.durable()
		} else if _, ok := errors.AsType[*volume.NotDurableError](err); ok {
			r.note("sync failed")
		} else {
			r.t.Fatalf("sync: %v", err)
		}
	case op == 5:
		name := fmt.Sprint("s", r.dice.n(1<<30))
		if _, err = w.Snapshot(ctx, volume.Snapshot{Name: name}); err == nil {
			r.snapshots = append(r.snapshots, kept{name, r.model.clone()})
			r.durable()
		}
	case op == 6 && len(r.snapshots) > 0:
		r.restore(ctx, w, pick(r.dice, r.snapshots))
	case op == 7:
		r.disk.damageCache(r.faults)
	case op == 8:
		pick(r.dice, []func(){r.disk.free, func() { r.disk.fill(r.t) }})()
	case op == 9:
		if m, err := load(ctx, f); err == nil {
			r.expect("the writer", m, r.acknowledged())
		}
	case op <= 12:
		for n := 2 + r.dice.n(6); n > 0 && err == nil; n-- {
			var written bool
			if written, err = r.model.writeSynced(ctx, r.dice, f); written {
				r.history = append(r.history, r.model.String())
			}
			if written && err == nil {
				r.durable()
			}
		}
	default:
		if err = r.model.step(ctx, r.dice, f); err == nil {
			r.history = append(r.history, r.model.String())
		} else if _, refused := err.(syscall.Errno); refused { //nolint:errorlint // a bare number is a verdict
			r.t.Fatalf("a valid change was refused: %v", err)
		}
	}
}

func (r *run) restore(ctx context.Context, w *volume.Writer, to kept) {
	err := w.Replace(ctx, nil, func(volume.Root) (volume.Root, error) {
		s, err := w.FindSnapshot(ctx, to.name)
		return s.Root, err
	})
	if errors.Is(err, volume.ErrNotFound) {
		r.t.Fatalf("an acknowledged snapshot is gone: %v", err)
	} else if err != nil {
		return
	}
	if w.Sync(ctx) != nil {
		r.inDoubt = to.model.clone()
		return
	}
	r.goOnFrom(to.model.clone())
	r.note("restored")
}

// kill ends the writer, perhaps in the middle of a record, and then perhaps kills
// those who replay its journal.
func (r *run) kill(l *link, f *vfs.FS) {
	name, size := r.disk.journalEnd()
	torn := r.inDoubt == nil && r.dice.oneIn(2)
	if torn {
		ctx, cancel := context.WithTimeout(r.ctx, 40*time.Millisecond)
		defer cancel()
		torn = f.SetXattr(ctx, vfs.RootIno, xattrName, "never acknowledged", 0) == nil
	}
	f.Writer().Abandon()
	if after, grown := r.disk.journalEnd(); torn {
		if after != name {
			size = 0
		}
		at := size + int64(r.dice.n(int(grown-size)))
		must(r.t, os.Truncate(after, at))
		if at+20 < grown && r.dice.oneIn(2) { // the length reached the disk, but not the bytes
			must(r.t, os.Truncate(after, grown))
		}
		r.note("torn tail")
	}
	if r.dice.oneIn(2) {
		l.deliver()
	}
	stored := r.stored("w")
	if r.expect("the store alone", stored, r.history...); stored.String() != r.acknowledged() {
		r.note("store behind")
	}
	fsck(r.t, r.real)

	for r.dice.oneIn(2) {
		doomed := newLink(r.real, r.faults)
		doomed.fuse = 1 + r.dice.n(6)
		ctx, cancel := context.WithTimeout(r.ctx, 30*time.Millisecond)
		if process(r.t, doomed, r.disk.dir).Replay(ctx, "w") != nil {
			r.note("killed in replay")
		}
		cancel()
		r.expect("the store alone, after a replay was killed,", r.stored("w"), r.history...)
	}
	must(r.t, process(r.t, r.real, r.disk.dir).Replay(r.ctx, "w"))
	stored = r.stored("w")
	r.expect("the store with the journal", stored, r.acknowledged())
	r.goOnFrom(stored)
}

// takeOver has another host replace the stopped writer, which then wakes or dies.
func (r *run) takeOver(l *link, old *vfs.FS) {
	f := r.open(newLink(r.real, r.faults), r.t.TempDir(), true)
	found, before := r.read(f), r.recoveries()
	r.expect("the new writer", found, r.history...)
	lost := found.String() != r.acknowledged() && (r.inDoubt == nil || found.String() != r.inDoubt.String())
	acknowledged := r.acknowledged()
	r.goOnFrom(found)
	for range 5 {
		must(r.t, r.model.step(r.ctx, r.dice, f))
	}
	r.history = []string{r.model.String()}

	if l.deliver(); r.dice.oneIn(2) {
		l.set(func() { l.fuse, l.cut, l.rate = 0, false, 4 })
		ctx, cancel := context.WithTimeout(r.ctx, 200*time.Millisecond)
		defer cancel()
		if err := old.Close(ctx); err == nil && lost {
			r.t.Fatal("a writer that was replaced reported that its changes were stored")
		}
	}
	old.Writer().Abandon()
	must(r.t, f.Close(r.ctx))
	must(r.t, process(r.t, r.real, r.disk.dir).ReplayAll(r.ctx))
	l.deliver()

	made := slices.DeleteFunc(r.recoveries(), func(name string) bool { return slices.Contains(before, name) })
	if len(made) > 1 || lost && len(made) == 0 {
		r.t.Fatalf("recovery workspaces: %q, though changes were lost: %v", made, lost)
	} else if len(made) == 1 {
		r.expect("the recovery workspace", r.stored(made[0]), acknowledged)
		r.note("recovered")
	}
}

func (r *run) recoveries() (names []string) {
	heads, err := process(r.t, r.real, r.t.TempDir()).Heads(r.ctx, nil)
	must(r.t, err)
	for _, h := range heads {
		if h.Recovered {
			names = append(names, h.Name)
		}
	}
	return names
}
