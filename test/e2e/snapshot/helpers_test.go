package snapshot_test

import (
	"bytes"
	"testing"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/snapshot"
)

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newHost opens a store with an empty state directory.
func newHost(t *testing.T, env *testenv.Env) *fs.Store {
	t.Helper()
	s, err := volume.OpenStore(t.Context(), volume.Config{Store: env.Config, StateDir: t.TempDir()})
	noError(t, err)
	t.Cleanup(s.Close)
	return (*fs.Store)(s)
}

func hydrateMembers(t *testing.T, s *fs.Store, workspace string, merge bool, members ...archives.Member) snapshot.Hydrated {
	t.Helper()
	result, err := snapshot.Hydrate(t.Context(), s, workspace, bytes.NewReader(archives.Tar(members...)), snapshot.HydrateOptions{Merge: merge})
	noError(t, err)
	return result
}

func archiveOf(t *testing.T, s *fs.Store, spec string, opts snapshot.PersistOptions) []byte {
	t.Helper()
	var out bytes.Buffer
	_, err := snapshot.Persist(t.Context(), s, spec, &out, opts)
	noError(t, err)
	return out.Bytes()
}
