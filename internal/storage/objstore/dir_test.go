package objstore_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

const (
	childStoreVar   = "STORE_TEST_CHILD"
	childIncrements = 20
)

// runAsChild turns the test binary into one of TestDirAcrossProcesses' writers.
func runAsChild() {
	dir := os.Getenv(childStoreVar)
	if dir == "" {
		return
	}
	s, err := objstore.Open(context.Background(), objstore.Config{URL: dir})
	for i := 0; i < childIncrements && err == nil; i++ {
		err = increment(context.Background(), s, "n")
	}
	if err != nil {
		log.Fatal(err)
	}
	os.Exit(0)
}

func TestDirAcrossProcesses(t *testing.T) {
	env := testenv.Dir(t)
	s := env.Open(t)
	put(t, s, "n", "0000")
	var wg sync.WaitGroup
	for range 3 {
		wg.Go(func() {
			cmd := exec.Command(os.Args[0])
			cmd.Env = append(os.Environ(), childStoreVar+"="+env.Config.URL)
			if out, err := cmd.CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, out)
			}
		})
	}
	wg.Wait()
	if got, want := get(t, s, "n"), fmt.Sprintf("%04d", 3*childIncrements); got != want {
		t.Errorf("counted to %s, want %s", got, want)
	}
}

func TestDirPutRacesWithPruning(t *testing.T) {
	s := testenv.Dir(t).Open(t)
	var wg sync.WaitGroup
	for i := range 3 {
		wg.Go(func() {
			key := fmt.Sprint("a/b/", i)
			for range 30 {
				if _, err := s.Put(t.Context(), key, nil, objstore.Condition{Absent: true}); err != nil {
					t.Error(err)
				}
				if err := s.Delete(t.Context(), key); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	wantKeys(t, s, "a")
}

func TestDirETagSurvivesClockStepBack(t *testing.T) {
	env := testenv.Dir(t)
	s := env.Open(t)
	put(t, s, "k", "one")
	future := time.Now().Add(time.Hour)
	must(t, os.Chtimes(filepath.Join(env.Config.URL, "k"), future, future))
	put(t, s, "k", "two")
	_, info, err := s.Get(t.Context(), "k", objstore.Range{})
	must(t, err)
	if !info.Modified.After(future) {
		t.Errorf("the time went back to %v, so an old ETag could return", info.Modified)
	}
}

func lockPath(t *testing.T, path string) {
	t.Helper()
	f, err := os.Open(path)
	must(t, err)
	t.Cleanup(func() { must(t, f.Close()) })
	must(t, unix.Flock(int(f.Fd()), unix.LOCK_EX))
}

func TestDirSweepsOnlyAbandonedFiles(t *testing.T) {
	env := testenv.Dir(t)
	wantKeys(t, env.Open(t), "", objstore.MarkerKey)
	path := func(name string) string { return filepath.Join(env.Config.URL, ".wsfs-tmp-"+name) }
	kept := map[string]bool{"dead": false, "held": true, "young": true}
	for name := range kept {
		must(t, os.WriteFile(path(name), nil, 0o600))
	}
	old := time.Now().Add(-time.Hour)
	must(t, os.Chtimes(path("dead"), old, old))
	must(t, os.Chtimes(path("held"), old, old))
	lockPath(t, path("held"))

	wantKeys(t, env.Open(t), "", objstore.MarkerKey)
	for name, want := range kept {
		if _, err := os.Stat(path(name)); (err == nil) != want {
			t.Errorf("%s: %v, want kept = %v", name, err, want)
		}
	}
}

func TestDirLockWaitEndsWithContext(t *testing.T) {
	env := testenv.Dir(t)
	s := env.Open(t)
	lockPath(t, env.Config.URL)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := s.Put(ctx, "k", nil, objstore.Condition{})
	wantErr(t, err, context.DeadlineExceeded)
	if entries, err := os.ReadDir(env.Config.URL); err != nil || len(entries) != 1 {
		t.Errorf("left %v, %v", entries, err)
	}
}

func TestDirListingIsNeverPartial(t *testing.T) {
	env := testenv.Dir(t)
	s := env.Open(t)
	must(t, os.Symlink(t.TempDir(), filepath.Join(env.Config.URL, "packs")))
	_, err := s.List(t.Context(), "")
	wantErr(t, err, objstore.ErrForeign)
	_, err = s.List(t.Context(), "../")
	wantErr(t, err, objstore.ErrInvalidKey)
	must(t, os.RemoveAll(env.Config.URL))
	_, err = s.List(t.Context(), "packs/")
	wantErr(t, err, os.ErrNotExist)
}
