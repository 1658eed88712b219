package snapd_test

import (
	"context"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"wsfs/internal/testenv"
)

// The steps are in console/test/browser.test.mjs. With SCREENSHOTS=DIR it also pictures every view.
func TestTheConsoleInABrowser(t *testing.T) {
	t.Parallel()
	d := newShell(t, testenv.S3(t), "SNAPD_API_KEY=open-sesame").serve("--host-name", "host-1")
	keyless := newDaemon(t, testenv.Dir(t))
	d.plantTemplate()

	ctx, cancel := context.WithTimeout(t.Context(), 8*patience)
	defer cancel()
	run := func(program string, args ...string) {
		cmd := exec.CommandContext(ctx, program, args...)
		cmd.Dir, cmd.SysProcAttr = filepath.Join(must(testenv.Root()), "console"), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		cmd.Env = append(d.vars, "SNAPD="+testenv.Binary(t, "snapd"), "CHROMIUM="+testenv.Tool(t, "chromium"), "KEYLESS_URL="+keyless.url, "TMPDIR="+t.TempDir())
		cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
		if err := cmd.Run(); err != nil {
			t.Fatal(err)
		}
	}
	run("../scripts/node-env.sh", "console")
	run(testenv.Tool(t, "node"), "test/browser.test.mjs")
}
