package snapshot_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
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
	for name, run := range map[string]func(*fs.Store) error{
		"list": func(s *fs.Store) error { _, err := s.List(ctx); return err },
		"gc": func(s *fs.Store) error {
			_, err := snapshot.GC(ctx, s, snapshot.GCOptions{Grace: snapshot.DefaultGrace})
			return err
		},
		"fsck": func(s *fs.Store) error { _, err := snapshot.Check(ctx, s, snapshot.CheckOptions{}); return err },
	} {
		before := requests()
		noError(t, run(host()))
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
	const moreOnS3 = 5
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
func TestCollectorTellsOneTombstoneOfANameFromTheNext(t *testing.T) {
	ctx, objects := t.Context(), testenv.NewMemory()
	other := hostOn(t, objects)
	hydrateMembers(t, other, "a", false, archives.File("f", "text"))
	paged := pagedHeads{objects, func(name string) {
		noError(t, snapshot.Fork(ctx, other, name, map[string]string{"a": "b", "b": "a"}[name]))
		noError(t, (*volume.Store)(other).Drop(ctx, name))
	}}
	if r, err := snapshot.GC(ctx, hostOn(t, paged), snapshot.GCOptions{}); err == nil || !strings.Contains(err.Error(), "come and go too fast") {
		t.Errorf("%+v, %v", r, err)
	}
	expectSound(t, other)
}
