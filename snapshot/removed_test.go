package snapshot_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/storage/wire"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/workspace/control"
	"wsfs/snapshot"
)

func hostOn(t *testing.T, objects objstore.Store) *fs.Store {
	s, err := volume.NewStore(objects, "id", volume.Config{StateDir: t.TempDir()})
	noError(t, err)
	t.Cleanup(s.Close)
	return (*fs.Store)(s)
}

// withTombstones gives a store one workspace, and 1,000 that were removed.
func withTombstones(t *testing.T, s *fs.Store) {
	hydrateMembers(t, s, "live", false, archives.File("f", "text"))
	for n := range 1000 {
		name := fmt.Sprint("gone", n)
		noError(t, snapshot.Fork(t.Context(), s, "live", name))
		noError(t, (*volume.Store)(s).Drop(t.Context(), name))
	}
}

// expectFewRequests runs each command on a new host. requests returns their count so far.
func expectFewRequests(t *testing.T, limit int64, host func() *fs.Store, requests func() int64) {
	ctx := t.Context()
	makeGarbage(t, host())
	commands := map[string]func(*fs.Store) error{
		"list": func(s *fs.Store) error { _, err := s.List(ctx); return err },
		"gc": func(s *fs.Store) error {
			_, err := snapshot.GC(ctx, s, snapshot.GCOptions{Grace: snapshot.DefaultGrace})
			return err
		},
		"gc --grace 0": func(s *fs.Store) error {
			_, err := snapshot.GC(ctx, s, snapshot.GCOptions{})
			return err
		},
		"fsck": func(s *fs.Store) error { _, err := snapshot.Check(ctx, s, snapshot.CheckOptions{}); return err },
	}
	for _, name := range []string{"list", "fsck", "gc --grace 0", "gc"} {
		before := requests()
		noError(t, commands[name](host()))
		cost := requests() - before
		if t.Logf("%s made %d requests", name, cost); cost >= limit {
			t.Fail()
		}
	}
}

func TestRemovedWorkspacesCostNoRequests(t *testing.T) {
	objects := objstore.Count(testenv.NewMemory())
	withTombstones(t, hostOn(t, objects))
	// On S3, a command also reads the store's marker, gc asks about versions, and each listing of
	// these heads has a second page.
	const moreOnS3 = 6
	expectFewRequests(t, 30-moreOnS3, func() *fs.Store { return hostOn(t, objects) }, func() int64 { return objects.Stats().Requests() })
}

func TestRemovedWorkspacesCostNoRequestsOnS3(t *testing.T) {
	testenv.Long(t)
	ctx, memory, proxy := t.Context(), testenv.NewMemory(), testenv.S3(t).Proxy(t)
	withTombstones(t, hostOn(t, memory))
	all, err := memory.List(ctx, "")
	noError(t, err)
	bucket := proxy.Env.Open(t)
	for _, o := range all {
		data, _, err := memory.Get(ctx, o.Key, objstore.Range{})
		noError(t, err)
		_, err = bucket.Put(ctx, o.Key, data, objstore.Condition{})
		noError(t, err)
	}
	// A host tests conditional writes only before its first write.
	stateDir := t.TempDir()
	host := func() *fs.Store {
		s, err := volume.OpenStore(ctx, volume.Config{Store: proxy.Env.Config, StateDir: stateDir})
		noError(t, err)
		t.Cleanup(s.Close)
		return (*fs.Store)(s)
	}
	(*volume.Store)(host()).PrepareToWrite(ctx)
	expectFewRequests(t, 30, host, func() int64 { return int64(proxy.Count("", "")) })
}

func TestLogsGoWithTheirWorkspace(t *testing.T) {
	ctx, objects := t.Context(), testenv.NewMemory()
	here, there := hostOn(t, objects), hostOn(t, objects)
	stateDir := (*volume.Store)(here).Config().StateDir
	logs := filepath.Join(stateDir, "logs")
	noError(t, os.Mkdir(logs, 0o700))
	for _, file := range []string{"default.a.log", "default.a.log.old", "default.a@s.log", "default.a.b.log", "default.b.log", "default.c.log", "default.d.log", "other.a.log"} {
		noError(t, os.WriteFile(filepath.Join(logs, file), nil, 0o600))
	}
	inUse, err := os.Open(control.LogPath(stateDir, "default.d"))
	noError(t, err)
	defer inUse.Close()
	noError(t, syscall.Flock(int(inUse.Fd()), syscall.LOCK_SH))
	for _, name := range []string{"a", "a.b", "b", "c", "d"} {
		hydrateMembers(t, here, name, false, archives.File("f", "text"))
	}
	expect := func(want ...string) {
		t.Helper()
		if left, _ := filepath.Glob(logs + "/*"); !slices.EqualFunc(left, want, func(path, name string) bool { return filepath.Base(path) == name+".log" }) {
			t.Errorf("left: %q, want %q", left, want)
		}
	}
	noError(t, snapshot.Remove(ctx, here, "a"))
	expect("default.a.b", "default.b", "default.c", "default.d", "other.a")
	noError(t, snapshot.Remove(ctx, there, "b"))
	_, err = here.List(ctx)
	noError(t, err)
	expect("default.a.b", "default.c", "default.d", "other.a")
	noError(t, snapshot.Remove(ctx, there, "c"))
	noError(t, snapshot.Remove(ctx, there, "d"))
	collect(t, here, snapshot.GCOptions{DryRun: true})
	expect("default.a.b", "default.c", "default.d", "other.a")
	collect(t, here, snapshot.GCOptions{})
	expect("default.a.b", "default.d", "other.a")
}

// pagedHeads lists the heads "a" and "b" at different moments, as two pages of a listing would.
type pagedHeads struct {
	objstore.Store
	before func(name string)
}

func (p pagedHeads) List(ctx context.Context, prefix string) (all []objstore.Info, err error) {
	if !strings.HasSuffix(prefix, "heads/") {
		return p.Store.List(ctx, prefix)
	}
	for _, name := range []string{"a", "b"} {
		p.before(name)
		page, err := p.Store.List(ctx, prefix+name)
		if err != nil {
			return nil, err
		}
		all = append(all, page...)
	}
	return all, nil
}

// The data is always under the other name, so the collector sees nothing but two tombstones.
func TestCollectorFinishesOnAStoreThatIsNeverQuiet(t *testing.T) {
	ctx := t.Context()
	for how, copyTo := range map[string]func(s *fs.Store, from, to string){
		"fork": func(s *fs.Store, from, to string) { noError(t, snapshot.Fork(ctx, s, from, to)) },
		"borrowing": func(s *fs.Store, from, to string) {
			w, err := (*volume.Store)(s).Open(ctx, to, volume.Options{Create: true})
			noError(t, err)
			root, release, err := w.Borrow(ctx, volume.Spec{Workspace: from})
			noError(t, err)
			noError(t, w.Replace(ctx, nil, func(volume.Root) (volume.Root, error) { return root, nil }))
			release()
			noError(t, w.Close(ctx))
		},
	} {
		objects := testenv.NewMemory()
		other := hostOn(t, objects)
		hydrateMembers(t, other, "a", false, archives.File("f", "text"))
		makeGarbage(t, other)
		paged := pagedHeads{objects, func(name string) {
			copyTo(other, name, map[string]string{"a": "b", "b": "a"}[name])
			noError(t, (*volume.Store)(other).Drop(ctx, name))
		}}
		if r := collect(t, hostOn(t, paged), snapshot.GCOptions{}); r.FreedBytes < garbageBytes || r.LiveBytes == 0 {
			t.Errorf("by %s: %+v", how, r)
		}
		if pins, err := (*volume.Store)(other).Pins(ctx); err != nil || len(pins) > 0 {
			t.Errorf("by %s: the pins %v are left: %v", how, pins, err)
		}
		expectSound(t, other)
	}
}

// onEachListing calls do before each listing of the heads, and says whether there is a watch.
func onEachListing(t *testing.T, objects objstore.Store, do func(watched bool)) *fs.Store {
	hooked, other := testenv.WithHooks(objects), (*volume.Store)(hostOn(t, objects))
	hooked.Before(func(ctx context.Context, c testenv.Call) error {
		if c.Op != testenv.OpList || !strings.HasSuffix(c.Key, "heads/") {
			return nil
		}
		watch, err := other.ReadHead(ctx, volume.WatchName)
		do(err == nil && watch.State == volume.Pending)
		return err
	})
	return hostOn(t, hooked)
}

func TestCollectorWhoseWatchHasEndedFreesNothing(t *testing.T) {
	ctx, objects := t.Context(), testenv.NewMemory()
	other := hostOn(t, objects)
	hydrateMembers(t, other, "a", false, archives.File("f", "text"))
	makeGarbage(t, other)
	stalled := onEachListing(t, objects, func(watched bool) {
		noError(t, snapshot.Fork(ctx, other, "a", volume.NewToken().String()))
		if watched { // another collector takes its place
			noError(t, (*volume.Store)(other).Drop(ctx, volume.InternalName("gc", "lease")))
			collect(t, other, snapshot.GCOptions{Grace: time.Hour})
		}
	})
	if r, err := snapshot.GC(ctx, stalled, snapshot.GCOptions{}); !errors.Is(err, fs.ErrInUse) || !strings.Contains(err.Error(), "overtaken") || r.Deleted > 0 {
		t.Errorf("%+v, %v", r, err)
	}
	if pins, err := (*volume.Store)(other).Pins(ctx); err != nil || len(pins) > 0 {
		t.Errorf("the pins %v are left: %v", pins, err)
	}
}

func TestWatchIsNotTrustedBesideTheLastRelease(t *testing.T) {
	ctx, objects := t.Context(), testenv.NewMemory()
	makeGarbage(t, hostOn(t, objects))
	s := onEachListing(t, objects, func(bool) {
		id := volume.NewToken()
		head := fmt.Appendf(nil, `{"format":1,"hash":"blake3-256","chunk_size":131072,"state":"deleted","id":"%s","epoch":"%[1]s","seq":3}`+"\n", id)
		_, err := objects.Put(ctx, "ns/default/heads/old", binary.BigEndian.AppendUint32(head, wire.Checksum(0, head)), objstore.Condition{})
		noError(t, err)
	})
	if r, err := snapshot.GC(ctx, s, snapshot.GCOptions{}); err == nil || !strings.Contains(err.Error(), "older release") || r.Deleted > 0 {
		t.Errorf("%+v, %v", r, err)
	}
}

// The fork checks its source during the watch, and its look for a watch is answered only afterwards.
func TestForkThatFindsAWatchJustEndedChecksItsSourceAgain(t *testing.T) {
	ctx, objects := t.Context(), testenv.NewMemory()
	other, hooked := (*volume.Store)(hostOn(t, objects)), testenv.WithHooks(objects)
	hydrateMembers(t, (*fs.Store)(other), "a", false, archives.File("f", "text"))
	watch, err := other.StartWatch(ctx)
	noError(t, err)
	checked := make(chan struct{})
	var reads atomic.Int64
	hooked.After(func(_ context.Context, c testenv.Call) error {
		if strings.HasSuffix(c.Key, "heads/a") && reads.Add(1) == 2 {
			close(checked)
		}
		return c.Err
	})
	hooked.Before(func(_ context.Context, c testenv.Call) error {
		if !strings.HasSuffix(c.Key, volume.WatchName) {
			return nil
		}
		<-checked
		return errors.Join(other.Drop(ctx, "a"), other.DropPending(ctx, watch))
	})
	if err := snapshot.Fork(ctx, hostOn(t, hooked), "a", "b"); !errors.Is(err, fs.ErrNotFound) {
		t.Errorf("fork: %v", err)
	}
}
