package snapd_test

import (
	"crypto/rand"
	"os"
	"testing"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

// released runs the last release's wsfs, and returns all that it prints.
func (s *shell) released(status int, args ...string) string {
	s.t.Helper()
	cmd := s.command("wsfs", args...)
	cmd.Path = testenv.ReleasedWsfs(s.t)
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != status {
		s.t.Fatalf("the release's wsfs %q: %v, want status %d: %.1000s", args, err, status, out)
	}
	return string(out)
}

// appender adds to "file" in the workspace "w", as a writer in this process.
type appender struct {
	*vfs.FS
	t       *testing.T
	content string
}

func newAppender(s *shell) *appender {
	t := s.t
	testenv.ReleasedWsfs(t) // before any deadline starts
	s.run(tarOf(map[string]string{"file": ""}), "wsfs", "hydrate", "w", "-")
	store := must(volume.OpenStore(t.Context(), volume.Config{Store: s.env.Config, StateDir: s.stateDir}))
	t.Cleanup(store.Close)
	f := must(vfs.Open(t.Context(), store, "w", vfs.Options{Options: volume.Options{HoldBack: true, Lease: time.Hour}}))
	t.Cleanup(f.Writer().Abandon)
	return &appender{FS: f, t: t}
}

func (a *appender) add(local bool) {
	ctx, data := a.t.Context(), make([]byte, 4096)
	must(rand.Read(data))
	must(a.Write(ctx, must(a.Resolve(ctx, "file")).Ino, uint64(len(a.content)), data, 0))
	must(0, a.Writer().Fsync(ctx, local))
	a.content += string(data)
}

func TestTheReleaseLeavesALogInBlobsAlone(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	env := testenv.Dir(t)
	a, other := newAppender(newShell(t, env)), newShell(t, env)
	testenv.Eventually(t, "the log is in blobs", func() bool {
		a.add(false)
		return len(must(a.Store().ReadHead(t.Context(), "w")).LogBlobs) > 0
	})
	for _, args := range [][]string{{"cat", "w", "file"}, {"gc", "--grace", "0"}, {"fork", "w", "copy"}, {"snapshot", "w", "s"}, {"fsck"}} {
		contains(t, other.released(1, args...), "upgrade this one")
	}
	equal(t, "the file", other.wsfs("cat", "w", "file") == a.content, true)

	must(0, a.Writer().Commit(t.Context()))
	other.released(0, "gc", "--grace", "0")
	other.released(0, "fsck", "--data")
	equal(t, "the file after its commit", other.released(0, "cat", "w", "file") == a.content, true)
}

func TestTheReleaseReplaysAJournalThatEndsWithZeros(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	s := newShell(t, testenv.Dir(t))
	a := newAppender(s)
	for range 20 {
		a.add(true)
	}
	a.Writer().Abandon()
	segment := must(os.ReadFile(must(a.Store().UnstoredFiles(t.Context(), "w"))[0]))
	equal(t, "zeros at the end", [64]byte(segment[len(segment)-64:]) == [64]byte{}, true)
	equal(t, "the file", s.released(0, "cat", "w", "file") == a.content, true)
	s.wsfs("fsck", "--data")
}

func TestTheReleaseUnderstandsShortTombstones(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	s := newShell(t, testenv.Dir(t))
	size := func(name string) int { return len(must(os.ReadFile(s.env.Config.URL + "/ns/default/heads/" + name))) }
	s.run(tarOf(map[string]string{"file": "text"}), "wsfs", "hydrate", "w", "-")
	s.wsfs("fork", "w", "new")
	s.wsfs("fork", "--unrelated", "w", "old") // ancestors need format 2
	s.wsfs("rm", "new")
	s.released(0, "rm", "old")
	equal(t, "the release's tombstone is longer", size("old") > size("new"), true)
	s.wsfs("gc")
	equal(t, "its size after a gc", size("old"), size("new"))

	contains(t, s.released(1, "ls", "new"), "not found")
	s.released(0, "gc", "--grace", "0")
	s.released(0, "fsck", "--data")
	for _, name := range []string{"new", "old"} {
		s.released(0, "fork", "w", name)
		equal(t, "the file", s.wsfs("cat", name, "file"), "text")
	}
}
