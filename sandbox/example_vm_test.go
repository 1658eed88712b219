package sandbox_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"wsfs/fs"
	"wsfs/internal/testenv"
	"wsfs/snapshot"
)

func TestTheExampleRunsOnARealVM(t *testing.T) {
	testenv.RequireVM(t)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	t.Setenv("PATH", filepath.Dir(testenv.Binary(t, "snapd-guest"))+":"+os.Getenv("PATH"))
	config := fs.Config{Store: t.TempDir(), StateDir: t.TempDir()}
	stopWatching, err := testenv.WatchMonitors(config.StateDir)
	if err != nil {
		t.Fatal(err)
	}
	defer stopWatching()
	if err := pauseInMidTask(ctx, config); err != nil {
		t.Fatal(err)
	}

	store, err := fs.Open(ctx, config)
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	var answer strings.Builder
	if err := snapshot.ReadFile(ctx, store, "work", "answer", &answer); err != nil || answer.String() != "42\n" {
		t.Fatalf("the task wrote %q: %v", &answer, err)
	}
}
