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

func TestRemovedWorkspacesCostNoRequests(t *testing.T) {
	ctx, objects := t.Context(), objstore.Count(testenv.NewMemory())
	s := hostOn(t, objects)
	hydrateMembers(t, s, "live", false, archives.File("f", "text"))
	for n := range 1000 {
		name := fmt.Sprint("gone", n)
		noError(t, snapshot.Fork(ctx, s, "live", name))
		noError(t, (*volume.Store)(s).Drop(ctx, name))
	}
	for name, run := range map[string]func(*fs.Store) error{
		"list": func(s *fs.Store) error { _, err := s.List(ctx); return err },
		"gc": func(s *fs.Store) error {
			_, err := snapshot.GC(ctx, s, snapshot.GCOptions{Grace: snapshot.DefaultGrace})
			return err
		},
		"fsck": func(s *fs.Store) error { _, err := snapshot.Check(ctx, s, snapshot.CheckOptions{}); return err },
	} {
		// On S3, a command also reads the store's marker, gc asks about versions, and each listing of
		// these heads has a second page.
		const moreOnS3 = 6
		before := objects.Stats()
		noError(t, run(hostOn(t, objects)))
		if cost := objects.Stats().Sub(before); cost.Requests()+moreOnS3 >= 30 {
			t.Errorf("%s cost %+v", name, cost)
		} else {
			t.Logf("%s cost %+v", name, cost)
		}
	}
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
