package snapd_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/testenv"
)

func TestWriteRestrictions(t *testing.T) {
	t.Parallel()
	dir, env := t.TempDir(), testenv.S3(t)
	config, program, seed := filepath.Join(dir, "snapd.yaml"), filepath.Join(dir, "trywrites"), filepath.Join(dir, "seed")
	must(0, os.WriteFile(config, []byte(`
audit_log: audit.jsonl
namespaces:
  default:
    buckets: [{url: "`+env.URL("data")+`"}]
    read_only_paths: [absent/inner]
    caps: {workspace: 8M}
`), 0o600))
	build := exec.CommandContext(t.Context(), "sh", "-ec", `CGO_ENABLED=0 go build -buildvcs=false -ldflags=-s -o "$0" ./testdata/trywrites
		mkdir "$1"; cd "$1"; mv "$0" .; mkdir -p top/locked spare real; echo kept >top/locked/file; ln top/locked/file twin
		echo free >free; ln -s /workspace/real link; tar cf ../seed.tar .`, program, seed)
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	shared := newDaemon(t, env, "--config", config)
	shared.snapd("hydrate", "--workspace", "work", seed+".tar")
	shared.create("box", "--workspace", "work", "--read-only-path", "/workspace/top/locked", "--read-only-path", "link",
		"--mount", env.URL("data")+":/workspace/real/point:ro")
	run := shared.step
	// denials returns those that are new since its last call.
	seen := 0
	denials := func() (entries []audit.Entry) {
		for line := range strings.Lines(string(must(os.ReadFile(filepath.Join(dir, "audit.jsonl"))))) {
			if e := decode[audit.Entry](line); e.Actor == "guest" && e.Action == "write" && e.Outcome == audit.Denied {
				entries = append(entries, e)
			}
		}
		entries, seen = entries[seen:], len(entries)
		return entries
	}
	refused := func(d *daemon, sandbox, script, target string, code client.Code, reason ...string) {
		d.t.Helper()
		d.fails(1, "exec", sandbox, "--", "sh", "-c", script)
		all := denials()
		equal(d.t, "there is a denial", len(all) > 0, true)
		equal(d.t, "the denial", all[0].Sandbox+" "+all[0].Target+" "+all[0].Code, sandbox+" "+target+" "+string(code))
		contains(d.t, all[0].Reason, reason...)
	}

	run("root tries each way round", func(t *testing.T, d *daemon) {
		d.wsfs("snapshot", "work", "before")
		tries := strings.Split(strings.TrimSpace(d.sh("box", "./trywrites")), "\n")
		logged := denials()
		for _, line := range tries {
			fields := strings.Split(line, "\t")
			equal(t, fields[0], fields[2], "read-only file system")
			equal(t, fields[0]+" is logged", len(logged) > 0, true)
			equal(t, fields[0]+" in the log", logged[0].Target+" "+logged[0].Code, fields[1]+" forbidden")
			if strings.HasPrefix(fields[1], "absent") {
				contains(t, logged[0].Reason, "namespaces.default.read_only_paths", `"absent/inner"`)
			} else {
				contains(t, logged[0].Reason, "--read-only-path", `"top/locked"`)
			}
			logged = logged[1+slices.IndexFunc(logged, func(e audit.Entry) bool { return e.Target == "top/locked/next" }):]
		}
		equal(t, "other denials", len(logged), 0)
		equal(t, "in the guest", d.sh("box", "cat top/locked/* top/copy"), "kept\nkept\n")
		d.try(nil, "wsfs", "snapshot", "work", "flushed") // it reports the mapped page that was lost
		if diff := d.wsfs("diff", "work@before", "work"); strings.Contains(diff, "locked") || !strings.Contains(diff, "top/copy") {
			t.Fatal(diff)
		}
	})

	run("a symlink is followed", func(_ *testing.T, d *daemon) {
		refused(d, "box", "touch real/new", "real/new", client.CodeForbidden, `"link"`)
		refused(d, "box", "rm link", "link", client.CodeForbidden, `"link"`)
	})

	run("the quota", func(_ *testing.T, d *daemon) {
		refused(d, "box", "dd if=/dev/zero of=big bs=1M count=9", "big", client.CodeLimit, "--workspace-quota", "caps.workspace")
		d.sh("box", "rm big trywrites")
	})

	run("a descriptor from before a restore", func(t *testing.T, d *daemon) {
		// In the snapshot, the file that the job has open lies within the protected path.
		d.snapd("pause", "box")
		work := newShell(t, env)
		mount := filepath.Join(t.TempDir(), "mount")
		work.wsfs("mount", "work", mount)
		t.Cleanup(func() { work.try(nil, "wsfs", "unmount", "--force", mount) })
		must(0, os.Rename(mount+"/free", mount+"/top/locked/moved"))
		work.wsfs("snapshot", "work", "moved")
		must(0, os.Rename(mount+"/top/locked/moved", mount+"/free"))
		work.wsfs("unmount", mount)
		d.snapd("resume", "box")
		refused(d, "box", "touch top/locked/new", "top/locked/new", client.CodeForbidden)

		job := d.detach("box", `exec 3>>free; echo first >&3; truncate -s 5 free; touch /tmp/ready
			until [ -e /tmp/go ]; do sleep 0.1; done; echo second >&3`)
		d.await("box", "[ -e /tmp/ready ]")
		d.wsfs("restore", "work@moved")
		d.sh("box", "touch /tmp/go")
		contains(t, d.fails(1, "attach", "box", job), "Read-only")
		equal(t, "the denial", denials()[0].Target, "top/locked/moved")
		equal(t, "the file", d.wsfs("cat", "work", "top/locked/moved"), "free\n")
	})

	run("a fork", func(_ *testing.T, d *daemon) {
		d.snapd("fork", "box", "copy")
		refused(d, "copy", "echo x >twin", "top/locked/file", client.CodeForbidden, "--read-only-path")
		d.sh("copy", "echo x >top/beside")
	})
}
