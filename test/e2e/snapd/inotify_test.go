package snapd_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"wsfs/internal/testenv"
)

func TestAWatcherInAGuestHearsOfChangesFromOutside(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"fuse", "bridge"} {
		t.Run(mode, func(t *testing.T) {
			if mode == "bridge" {
				testenv.Long(t)
			}
			checkWatcherHears(t, newDaemon(t, testenv.S3(t)), mode)
		})
	}
}

func checkWatcherHears(t *testing.T, d *daemon, mode string) {
	d.create("box", "--workspace", "work", "--workspace-mode", mode)
	d.run([]byte(guestProgram(t, "watchfiles")), "snapd", "exec", "-i", "box", "--", "sh", "-ec", "cat >/tmp/watchfiles; chmod +x /tmp/watchfiles")
	d.sh("box", "mkdir app; echo old >app/page.py; echo old >app/lost.py")
	d.wsfs("snapshot", "work", "old")
	d.sh("box", "echo new >app/page.py; rm app/lost.py; echo new >app/added.py")
	d.detach("box", "exec /tmp/watchfiles . app >>/tmp/events")
	d.await("box", "grep -qs watching /tmp/events")

	// Beside the files, it may hear of directories, of a name that ends like an editor's backup, and of a file with no name.
	expected := regexp.MustCompile(`^watching$|^\w+ (\.|app)$|^\w+ app/((page|lost|added)\.py|\.snapd-part-\w+~|#\d+)( |$)`)
	heard := func(patterns ...string) {
		t.Helper()
		all := "grep -Eq '" + strings.Join(patterns, "' /tmp/events && grep -Eq '") + "' /tmp/events"
		events := d.sh("box", "for i in $(seq 100); do "+all+" && break; sleep 0.1; done; cat /tmp/events; : >/tmp/events")
		for _, pattern := range patterns {
			if !regexp.MustCompile(pattern).MatchString(events) {
				t.Fatalf("the watcher did not hear %q, but only:\n%s", pattern, events)
			}
		}
		for line := range strings.Lines(events) {
			if !expected.MatchString(strings.TrimSpace(line)) {
				t.Errorf("the watcher heard %q", line)
			}
		}
	}
	d.wsfs("restore", "work@old")
	heard("modify app/page.py", "close app/page.py old", "close app/lost.py old", "(delete|from) app/added.py")
	equal(t, "what the events changed", d.wsfs("diff", "work@old", "work"), "")

	d.snapd("pause", "box")
	d.run(tarOf(map[string]string{"app/page.py": "paused"}), "wsfs", "hydrate", "work", "-", "--merge")
	d.snapd("resume", "box")
	heard("close app/page.py paused")

	local := filepath.Join(t.TempDir(), "app")
	must(0, os.Mkdir(local, 0o755))
	must(0, os.WriteFile(local+"/page.py", []byte("copied"), 0o644))
	d.snapd("cp", local, "box:/workspace")
	heard(map[string]string{"fuse": "close app/page.py copied", "bridge": "to app/page.py"}[mode])
	d.snapd("cp", local+"/page.py", "box:/workspace/app/added.py")
	heard("to app/added.py")
}
