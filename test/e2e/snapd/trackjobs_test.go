package snapd_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/testenv"
)

func TestTrackedJobsAndAPausedSandbox(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	config := filepath.Join(dir, "snapd.yaml")
	must(0, os.WriteFile(config, []byte("audit_log: audit.jsonl\n"), 0o600))
	d := newDaemon(t, testenv.Dir(t), "--config", config)
	d.create("box", "--workspace", "work", "--track-jobs", "--user", "1000:1000")
	first := d.detach("box", "mkdir src; echo one > src/a; ln -s /workspace/src link; echo built; exit 3")
	equal(t, "its status", d.try(nil, "snapd", "wait", "box", first).status, 3)
	d.snapd("exec", "box", "-u", "root", "-c", "echo mine > private; chmod 600 private")
	server := d.detach("box", "echo serving; sleep 1000")
	second := decode[client.Job](d.snapd("exec", "box", "--json", "-c", "echo two > src/a")).ID

	diff := d.try(nil, "snapd", "diff", "box", "--job", second, "--patch")
	contains(t, diff.stdout, "-one\n+two\n")
	contains(t, diff.stderr, "overlapped with "+server)
	undo := decode[map[string]string](d.snapd("restore", "box", "--before-job", second, "--json"))["kept"]
	equal(t, "restored", d.sh("box", "cat src/a"), "one\n")
	d.wsfs("snapshot", "work", "one")
	d.wsfs("restore", "work@one")
	d.wsfs("fork", "work@"+undo, "side")
	d.wsfs("merge", "side", "work", "--base", "work@one")
	d.wsfs("merge", "side", "work") // which brings nothing
	events := d.snapd("events", "box")
	contains(t, events, "box snapshot one", "box restore one", "box merge side")
	equal(t, "merges", strings.Count(events, "box merge"), 1)
	contains(t, d.fails(2, "diff", "box@"+undo, "--job", second), "without a snapshot")

	d.snapd("pause", "box")
	contains(t, d.snapd("jobs", "box"), "exit 3, changed files", "running, overlapped", "exit 0, changed files, overlapped")
	equal(t, "the log", d.snapd("logs", "box"), "built\nserving\none\n")
	equal(t, "a file", d.snapd("cp", "box:link/a", "-"), "two\n")
	d.snapd("cp", "box:src", dir)
	equal(t, "a tree", string(must(os.ReadFile(dir+"/src/a"))), "two\n")
	contains(t, d.fails(1, "cp", "box:private", "-"), "permission denied")
	contains(t, d.fails(1, "cp", "box:/etc/hostname", "-"), "snapd resume box")
	equal(t, "state", d.state("box"), client.Paused)

	var audited []string
	for line := range strings.Lines(string(must(os.ReadFile(filepath.Join(dir, "audit.jsonl"))))) {
		if e := decode[audit.Entry](line); e.Actor == "wsfs" {
			audited = append(audited, e.Action+" "+e.Target)
		} else if e.Job == first && e.ExitCode != nil {
			audited = append(audited, fmt.Sprint(e.Action, " ", *e.ExitCode))
		} else if e.Job == first {
			audited = append(audited, e.Action)
		}
	}
	equal(t, "the audit log", strings.Join(audited, ", "), "start-job, job-end 3, snapshot one, restore one, merge side")
}

func TestTrackedJobsOnABridge(t *testing.T) {
	testenv.Long(t) // package sandbox checks this on fake VMs
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t))
	d.create("box", "--workspace", "work", "--workspace-mode", "bridge", "--track-jobs")
	run := func(script string) client.Job {
		return decode[client.Job](d.snapd("exec", "box", "--json", "-c", script))
	}
	first, idle, second := run("mkdir src; echo one > src/a"), run("test -e src/a"), run("echo two > src/a; ln -s src link")
	equal(t, "which changed files", fmt.Sprint(first.Changed, idle.Changed, second.Changed), "true false true")
	contains(t, d.snapd("diff", "box", "--job", second.ID, "--patch"), "-one\n+two\n", "+++ b/link\n")
	d.snapd("restore", "box", "--before-job", second.ID)
	equal(t, "restored", d.sh("box", "ls; cat src/a"), "src\none\n")

	last := d.detach("box", "echo three > src/a; touch /tmp/written; sleep 1000")
	d.await("box", "[ -e /tmp/written ]")
	d.snapd("pause", "box")
	equal(t, "a file", d.snapd("cp", "box:src/a", "-"), "three\n")
	d.snapd("stop", "box")
	contains(t, d.snapd("diff", "box", "--job", last, "--patch"), "-one\n+three\n")
}
