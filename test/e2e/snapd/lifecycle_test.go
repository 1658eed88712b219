package snapd_test

import (
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

// liveWorkspaces counts the workspaces in the store, internal ones too, apart
// from what sandboxes share.
func (s *shell) liveWorkspaces() (live int) {
	for _, head := range must(s.openStore().Heads(s.t.Context(), nil)) {
		purpose, _, _ := strings.Cut(head.Name, ".")
		if head.State == volume.Live && purpose != "_template" && purpose != "_image" && purpose != "_modules" {
			live++
		}
	}
	return live
}

func TestStopCrashAndRemove(t *testing.T) {
	t.Parallel()
	env := testenv.MinIO(t)
	d := newDaemon(t, env)
	d.create("box", "--label", "team=a", "--env", "TOKEN=hush")
	contains(t, d.fails(1, "create", "box"), "exists")
	listing := d.snapd("list", "--json")
	equal(t, "label", decode[[]client.Sandbox](listing)[0].Labels["team"], "a")
	equal(t, "the listing shows the environment", strings.Contains(listing, "hush"), false)
	equal(t, "workspaces that a user sees", len(must(d.api.Workspaces(t.Context()))), 0)

	d.sh("box", "echo stopped > /root/a")
	d.detach("box", "trap 'echo farewell > last; exit' TERM; touch ready; while true; do sleep 0.1 || true; done")
	d.await("box", "[ -e ready ]")
	d.snapd("stop", "box")
	d.snapd("stop", "box")
	d.nothingRemains()
	contains(t, d.fails(1, "resume", "box"), "snapd start box")
	equal(t, "persisted while stopped", filesOf(d.snapd("persist", "box", "-", "--compression", "none"))["last"], "farewell\n")

	host := newShell(t, env)
	d = host.serve()
	d.snapd("start", "box")
	equal(t, "after a start elsewhere", d.sh("box", "cat /root/a last; echo $TOKEN"), "stopped\nfarewell\nhush\n")
	contains(t, host.fails(1, "serve", "--listen", "127.0.0.1:0"), "another snapd")

	d.sh("box", "echo crashed > /root/b; sync /root/b /root; echo acknowledged > unsynced")
	d.crashHost()
	d = host.serve()
	equal(t, "state after a crash", d.state("box"), client.Lost)
	d.snapd("start", "box")
	equal(t, "after the crash", d.sh("box", "cat /root/a /root/b unsynced"), "stopped\ncrashed\nacknowledged\n")

	contains(t, d.fails(1, "exec", "box", "--", "sh", "-c", "echo 1 > /proc/sys/kernel/sysrq; echo c > /proc/sysrq-trigger"), "Kernel panic")
	testenv.Eventually(t, "a guest that panicked is lost", func() bool { return d.state("box") == client.Lost })

	d.snapd("rm", "box")
	d.nothingRemains()
	equal(t, "state after rm", d.state("box"), "")
	equal(t, "workspaces after rm", d.liveWorkspaces(), 0)
	contains(t, d.fails(1, "rm", "box"), "no sandbox box")
}

func TestRunCleansUpAndKeepsANamedWorkspace(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.MinIO(t))
	d.plantTemplate()
	got := d.try(nil, "snapd", "run", "--memory", "256", "--workspace", "kept", "--", "sh", "-c", "echo made | tee file; exit 6")
	equal(t, "outcome", got, outcome{"made\n", "", 6})
	equal(t, "sandboxes", d.snapd("list", "--json"), "[]\n")
	d.nothingRemains()
	equal(t, "the file", d.wsfs("cat", "kept", "file"), "made\n")
}

func TestRefusedCreatesLeaveNothing(t *testing.T) {
	d := newDaemon(t, testenv.MinIO(t))
	for want, spec := range map[string]client.Spec{
		"a name is":          {Name: "../x"},
		"workspace name":     {Name: "x", Workspace: "_vm.0"},
		"not a path":         {Name: "x", Image: "/etc/passwd"},
		"memory must":        {Name: "x", MemoryMiB: 1},
		"WORKSPACE@SNAPSHOT": {Name: "x", ReadOnly: true},
		"not found":          {Name: "x", Workspace: "absent@v1"},
	} {
		_, err := d.api.Create(t.Context(), spec)
		if code := client.CodeOf(err); code != client.CodeInvalid && code != client.CodeNotFound {
			t.Fatalf("%+v: got %v", spec, err)
		}
		contains(t, err.Error(), want)
	}
	equal(t, "sandboxes", len(must(d.api.Sandboxes(t.Context()))), 0)
	equal(t, "workspaces", d.liveWorkspaces(), 0)

	must(d.env.Open(t).Put(t.Context(), "ns/default/sandboxes/future", []byte(`{"format":3,"state":7}`), objstore.Condition{}))
	contains(t, d.fails(1, "rm", "future"), "format 3", "upgrade")
}

func TestWrongUsageExitsWithTwo(t *testing.T) {
	s := newDaemon(t, testenv.Dir(t))
	for _, args := range [][]string{
		{"frobnicate"}, {"pause", "a/b"}, {"pause"}, {"exec", "box"}, {"exec", "box", "--detach", "-i", "--", "cat"},
		{"create", "box", "--env", "novalue"}, {"create", "box", "--disk", "big"}, {"serve", "--accel", "warp"},
	} {
		s.fails(2, args...)
	}
}

func TestDoctor(t *testing.T) {
	testenv.RequireVM(t)
	t.Parallel()
	contains(t, newShell(t, testenv.Dir(t)).snapd("doctor"), "kernel", "QEMU", "accelerator")

	bare := newShell(t, testenv.Dir(t), "SNAPD_GUEST_DIR="+t.TempDir())
	o := bare.try(nil, "snapd", "doctor")
	equal(t, "doctor's status without a kernel", o.status, 1)
	contains(t, o.stdout, "snapd setup")
	contains(t, bare.fails(1, "serve", "--listen", "127.0.0.1:0"), "snapd setup")
}
