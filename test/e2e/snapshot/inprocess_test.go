package snapshot_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"wsfs/fs"
	"wsfs/internal/testenv"
	"wsfs/snapshot"
)

func TestProgramThatMountsReachesItsWorkspaceWithoutASocket(t *testing.T) {
	testenv.RequireMount(t)
	ctx, stateDir, dir := t.Context(), t.TempDir(), t.TempDir()
	s, err := fs.Open(ctx, fs.Config{Store: t.TempDir(), StateDir: stateDir})
	noError(t, err)
	defer s.Close()
	m, err := s.Mount(ctx, "ws", dir, fs.MountOptions{})
	noError(t, err)
	defer func() { noError(t, m.Unmount(context.WithoutCancel(ctx), true)) }()
	noError(t, os.RemoveAll(filepath.Join(stateDir, "run")))
	// A process must not use its own mount.
	shell := func(script string) string {
		out, err := exec.CommandContext(ctx, "sh", "-c", script, "sh", dir).Output()
		noError(t, err)
		return string(out)
	}

	shell(`printf first >"$1/file"`)
	_, err = snapshot.Create(ctx, s, "ws", "one", nil)
	noError(t, err)
	shell(`printf second >"$1/file"`)
	if changes, err := snapshot.Diff(ctx, s, "ws@one", "ws"); err != nil || len(changes) != 1 {
		t.Errorf("the changes are %+v, %v", changes, err)
	}
	_, err = snapshot.Restore(ctx, s, "ws@one")
	noError(t, err)
	if got := shell(`cat "$1/file"`); got != "first" {
		t.Errorf("after the restore the file has %q", got)
	}
}
