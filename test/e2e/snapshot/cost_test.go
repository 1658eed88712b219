package snapshot_test

import (
	"bytes"
	"fmt"
	"reflect"
	"testing"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/snapshot"
)

func manyFiles(count int) []archives.Member {
	members := make([]archives.Member, count)
	for i := range members {
		members[i] = archives.File(fmt.Sprintf("d%d/f%d", i/100, i), fmt.Sprint("file ", i))
	}
	return members
}

func TestHistoryCostsTheSameAtAnySize(t *testing.T) {
	steps := []struct {
		name  string
		slack int
		run   func(s *fs.Store) error
	}{
		{"snapshot", 2, func(s *fs.Store) error {
			_, err := snapshot.Create(t.Context(), s, "ws", "two", nil)
			return err
		}},
		{"fork", 2, func(s *fs.Store) error { return snapshot.Fork(t.Context(), s, "ws", "fork") }},
		{"fork of a snapshot", 2, func(s *fs.Store) error { return snapshot.Fork(t.Context(), s, "ws@one", "fork2") }},
		// The larger tree is a few levels deeper, in both versions.
		{"diff", 20, func(s *fs.Store) error {
			changes, err := snapshot.Diff(t.Context(), s, "ws@one", "ws@two")
			want := []snapshot.Change{{Path: "d0/f7", Kind: "modified", Type: "file", Fields: []string{"content"}}}
			if err == nil && !reflect.DeepEqual(changes, want) {
				err = fmt.Errorf("got %+v", changes)
			}
			return err
		}},
		{"restore", 2, func(s *fs.Store) error {
			_, err := snapshot.Restore(t.Context(), s, "ws@one")
			return err
		}},
		{"rm", 2, func(s *fs.Store) error { return snapshot.Remove(t.Context(), s, "ws") }},
	}
	small := map[string]int{}
	for _, files := range []int{100, 100_000} {
		env := testenv.S3(t)
		s, proxy := newHost(t, env), env.Proxy(t)
		hydrateMembers(t, s, "ws", false, manyFiles(files)...)
		_, err := snapshot.Create(t.Context(), s, "ws", "one", nil)
		noError(t, err)
		hydrateMembers(t, s, "ws", true, archives.File("d0/f7", "changed"))
		for _, step := range steps {
			cold := newHost(t, proxy.Env)
			// A host's first conditional write probes the endpoint, which is no cost of the step.
			_, err := (*volume.Store)(cold).Objects().Put(t.Context(), "first/"+step.name, nil, objstore.Condition{Absent: true})
			noError(t, err)
			before := (*volume.Store)(cold).Requests()
			proxy.ResetCounts()
			noError(t, step.run(cold))
			got := proxy.Count("", "")
			t.Logf("%s of %d files: %d requests, %+v", step.name, files, got, (*volume.Store)(cold).Requests().Sub(before))
			if files == 100 {
				small[step.name] = got
			} else if want := small[step.name]; got > want+step.slack || got < want-step.slack {
				t.Errorf("%s: %d requests for 100 files, %d for %d", step.name, want, got, files)
			}
		}
	}
}

func TestColdPersistReadsWholeRunsOfFiles(t *testing.T) {
	env := testenv.S3(t)
	s, proxy := newHost(t, env), env.Proxy(t)
	hydrateMembers(t, s, "ws", false, manyFiles(10_000)...)
	cold := archiveOf(t, newHost(t, proxy.Env), "ws", snapshot.PersistOptions{})
	if !bytes.Equal(cold, archiveOf(t, s, "ws", snapshot.PersistOptions{})) {
		t.Error("two hosts wrote different archives")
	}
	if got := proxy.Count("", ""); got > 100 {
		t.Errorf("%d requests for 10,000 small files", got)
	}
}
