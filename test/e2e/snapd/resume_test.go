package snapd_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/vmimage/boot"
	"wsfs/internal/workspace/vfs"
)

// killDuring kills the daemon and its VMs once a command has made a request that then hangs,
// and starts another on its state directory.
func (d *daemon) killDuring(proxy *testenv.Proxy, at testenv.Fault, args ...string) *daemon {
	d.t.Helper()
	before := proxy.Count(at.Method, at.Path) + at.Skip
	at.Latency, at.Down = time.Hour, true
	proxy.Set(at)
	cmd := d.command("snapd", args...)
	must(0, cmd.Start())
	testenv.Eventually(d.t, "the request has come", func() bool { return proxy.Count(at.Method, at.Path) > before })
	d.crashHost()
	_ = cmd.Wait()
	proxy.Set()
	return d.serve()
}

func TestADaemonIsKilledHalfway(t *testing.T) {
	testenv.Long(t) // package sandbox checks this on fake VMs
	t.Parallel()
	proxy := testenv.S3(t).Proxy(t)
	d := newDaemon(t, proxy.Env)
	d.create("box", "--workspace", "work")
	job := d.detach("box", counter)
	d.snapd("pause", "box")

	d = d.killDuring(proxy, testenv.Fault{Method: http.MethodGet, Path: "heads/_vm."}, "resume", "box")
	equal(t, "state after a resume was cut short", d.state("box"), client.Paused)
	d.snapd("resume", "box")
	d.sh("box", "echo second > /dev/shm/pause")

	d = d.killDuring(proxy, testenv.Fault{Method: http.MethodPut, Path: "heads/_vm."}, "pause", "box")
	equal(t, "state after a pause was cut short", d.state("box"), client.Paused)
	d.nothingRemains()
	d.snapd("resume", "box")
	equal(t, "the pause that it resumed from", d.sh("box", "cat /dev/shm/pause"), "second\n")
	d.finishCounter("box", job)

	// A pause that was undone must not be taken up later, and neither must the one before.
	proxy.Set(testenv.Fault{Path: "heads/_vm.", Status: http.StatusForbidden})
	d.fails(1, "pause", "box")
	proxy.Set()
	d.sh("box", "echo later > file")
	d.crashHost()
	d = d.serve()
	contains(t, d.fails(1, "resume", "box"), "is lost", "snapd start box")
	equal(t, "its last write", d.wsfs("cat", "work", "file"), "later\n")
}

// editSaved changes one of the stored files of a paused sandbox.
func (d *daemon) editSaved(name, file, old, replacement string) {
	ctx, path := d.t.Context(), filepath.Join(d.t.TempDir(), file)
	files := must(vfs.Open(ctx, d.openStore(), volume.InternalName("vm", must(d.api.Sandbox(ctx, name)).ID), vfs.Options{}))
	var others []string
	for _, entry := range must(files.ReadDir(ctx, vfs.RootIno, 0, 100, false)) {
		if entry.Name != file {
			others = append(others, entry.Name)
		}
	}
	must(0, files.LoadFile(ctx, file, path))
	text := string(must(os.ReadFile(path)))
	contains(d.t, text, old)
	text = strings.Replace(text, old, replacement, 1)
	base, release := files.Writer().Pin()
	defer release()
	change := vfs.NewContent(file, strings.NewReader(text), uint64(len(text)))
	must(0, files.EditFiles(ctx, base, vfs.FilesEdit{Changes: []vfs.FileChange{change}, Unchanged: others}))
	// Without a snapshot, the current tree is the one that a resume takes.
	must(0, files.Writer().RemoveSnapshots(ctx, func(all []volume.Snapshot) (names []string, _ error) {
		for _, s := range all {
			names = append(names, s.Name)
		}
		return names, nil
	}))
	must(0, files.Close(ctx))
}

func TestResumeIsCheckedOrCold(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t))
	d.create("box", "--workspace", "work")
	d.sh("box", "echo disk > /root/note; echo workspace > note; touch /dev/shm/memory")
	d.snapd("pause", "box")
	health, platform := must(d.api.Health(t.Context())), must(d.api.Sandbox(t.Context(), "box")).Platform
	equal(t, "the platform", platform.Driver == health.Driver && platform.Version == health.Version && platform.CPU != "", true)
	equal(t, "output", d.snapd("resume", "--check", "box"), "box can be resumed here\n")
	d.fails(2, "resume", "--check", "--cold", "box")

	d.onHost("work", "true", func() {
		for _, args := range [][]string{{"resume", "--check"}, {"resume", "--cold"}, {"resume"}, {"rm"}} {
			contains(t, d.fails(1, append(args, "box")...), "is held by process", "mount ")
			equal(t, "state", d.state("box"), client.Paused)
		}
	})

	d.editSaved("box", "devices", "QEVM", "junk")
	contains(t, d.fails(1, "resume", "box"), "stays paused", "restore the VM", "snapd resume --cold box")

	d.editSaved("box", "vm.json", `"driver":"`+health.Driver, `"driver":"another`)
	contains(t, d.fails(1, "resume", "--check", "box"), `"another"`, "snapd resume --cold box")
	contains(t, d.fails(1, "resume", "box"), "stays paused", `"another"`, "snapd resume --cold box")
	d.nothingRemains()
	d.snapd("resume", "--cold", "box")
	equal(t, "after the cold boot", d.sh("box", "cat /root/note note; ls /dev/shm"), "disk\nworkspace\n")
	equal(t, "snapshots left", len(must(d.api.Snapshots(t.Context(), "work"))), 0)
}

func TestAKernelWithoutFUSEGetsTheBridge(t *testing.T) {
	testenv.Long(t)
	testenv.RequireVM(t)
	t.Parallel()
	guest := t.TempDir()
	must(0, os.CopyFS(guest, os.DirFS(must(boot.DefaultDir()))))
	manifest := filepath.Join(guest, "kernel", "manifest.json")
	text := string(must(os.ReadFile(manifest)))
	contains(t, text, `,"fuse.ko"`)
	must(0, os.WriteFile(manifest, []byte(strings.Replace(text, `,"fuse.ko"`, "", 1)), 0o600))
	d := newShell(t, testenv.Dir(t), "SNAPD_GUEST_DIR="+guest).serve()
	d.snapd("create", "box", "--memory", "256", "--workspace", "work")
	equal(t, "the mode", must(d.api.Sandbox(t.Context(), "box")).WorkspaceMode, client.Bridge)
	d.sh("box", "! grep -q fuse /proc/filesystems && echo bridged > file")
	d.snapd("pause", "box")
	equal(t, "in the workspace", d.wsfs("cat", "work", "file"), "bridged\n")
	contains(t, d.fails(1, "create", "other", "--memory", "256", "--workspace-mode", "fuse"), "has no FUSE")
}
