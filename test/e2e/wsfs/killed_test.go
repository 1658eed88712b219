package wsfs_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

// thirdPackHangs stops a persist in the middle of a file of 40 MiB.
var thirdPackHangs = testenv.Fault{Method: "GET", Path: "-00000002", Latency: hosts.Deadline}

// awaitFileIn returns once a running command has a file of dir open, with a name
// or without.
func awaitFileIn(t *testing.T, cmd *exec.Cmd, dir string) {
	t.Helper()
	testenv.Eventually(t, "an unfinished file", func() bool {
		descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", cmd.Process.Pid))
		for _, descriptor := range descriptors {
			if path, _ := os.Readlink(descriptor); strings.HasPrefix(path, dir+"/") {
				return true
			}
		}
		return false
	})
}

func TestKilledPersistLeavesNoFile(t *testing.T) {
	env := testenv.S3(t)
	proxy, dir := env.Proxy(t), t.TempDir()
	h, archive := hosts.New(t, env), filepath.Join(dir, "a.tar")
	h.Run("hydrate", "ws", tarOf(t, "f", noise(1, 40<<20)))
	check(t, os.WriteFile(archive, []byte("old"), 0o600))
	proxy.Set(thirdPackHangs)
	cmd := hosts.New(t, proxy.Env).Command("persist", "ws", archive)
	check(t, cmd.Start())
	awaitFileIn(t, cmd, dir)
	check(t, cmd.Process.Kill())
	expectIn(t, fmt.Sprint(cmd.Wait()), "killed")
	expect(t, "what is left", h.Shell(dir, "ls -A; cat a.tar"), "a.tar\nold")
}

// A bucket mount has no nameless files, so there the archive starts under another name.
func TestPersistIntoEachKindOfDirectory(t *testing.T) {
	env := testenv.S3(t)
	h := hosts.New(t, env)
	h.Run("hydrate", "ws", tarOf(t, "f", "text"))
	plain := t.TempDir()
	for _, dir := range []string{plain, h.Mount("archives").Dir, h.Mount(env.URL("archives")).Dir} {
		expect(t, dir, h.Shell(dir, "umask 027; wsfs persist ws a.tar >/dev/null; ls -A; tar -xOf a.tar"), "a.tar\ntext")
	}
	expect(t, "the mode", h.Shell(plain, "stat -c %a a.tar"), "640\n")
}
