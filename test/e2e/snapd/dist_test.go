package snapd_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/base/version"
	"wsfs/internal/testenv"
)

// This packs the programs that the other tests use. `make test-long` does the
// same with a release's own build, and with `go install`.
func TestArchiveRunsTheDemoOutsideTheCheckout(t *testing.T) {
	t.Parallel()
	testenv.RequireVM(t)
	root, programs, outside, temp := must(testenv.Root()), t.TempDir(), t.TempDir(), t.TempDir()
	s := newShell(t, testenv.Dir(t), "TMPDIR="+temp)
	run := func(program string, args ...string) string {
		t.Helper()
		cmd := s.command("snapd", args...)
		cmd.Path, cmd.Args[0], cmd.Dir = must(exec.LookPath(program)), program, outside
		var stderr strings.Builder
		cmd.Stderr = &stderr
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("%s %q: %v\n%s%s", program, args, err, out, &stderr)
		}
		return string(out)
	}
	names := []string{"wsfs", "snapd", "snapd-guest"}
	for _, name := range names {
		must(0, os.Symlink(testenv.Binary(t, name), filepath.Join(programs, name)))
	}
	run(root+"/scripts/pack.sh", "release.tar.gz", programs, programs)
	contains(t, run("tar", "-xvf", "release.tar.gz"), "release/README.md", "release/docs/operations.md", "wsfs-snapd.service",
		"release/completions/bash/snapd", "release/completions/zsh/_wsfs", "release/completions/fish/wsfs.fish")

	bin := outside + "/release/bin/"
	for _, name := range names {
		info := decode[version.Info](run(bin+name, "--version", "--json"))
		equal(t, "the program, and whether it has formats", info.Program == name && len(info.Formats) > 0, true)
	}
	contains(t, run(bin+"snapd", "--version"), "sandbox_record 2", "store 1")
	contains(t, run(bin+"snapd", "demo"), "paused", "identical")
	equal(t, "files left by the demo", len(must(filepath.Glob(temp+"/*"))), 0)
}

// `go install` turns cgo on, and an agent that then links a C library cannot be
// a guest's init.
func TestAgentUsesNoCgo(t *testing.T) {
	list := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{if .CgoFiles}}{{.ImportPath}}{{end}}", "wsfs/cmd/snapd-guest")
	list.Env = append(os.Environ(), "CGO_ENABLED=1")
	equal(t, "packages with cgo", string(must(list.Output())), "")
}
