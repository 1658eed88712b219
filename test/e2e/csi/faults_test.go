package csi_test

import (
	"context"
	"errors"
	"os"
	"syscall"
	"testing"
	"time"

	pb "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"wsfs/internal/fuse/device"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

func mountsOn(path string) int {
	return len(must(mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != path, false })))
}

func TestNodeRestarts(t *testing.T) {
	env := testenv.S3(t)
	proxy := env.Proxy(t)
	node, outside := newNode(t, proxy.Env), hosts.New(t, env)
	u := node.mount(node.create(request("v", 1<<20)))
	node.check(u.publish("reader", true))
	stored := func(name string) string { return outside.Try("cat", "v", name).Stdout }
	// The file is then in the journal and nowhere else.
	writeAndDie := func(name string) {
		proxy.Set(testenv.Fault{Down: true})
		u.write(name, "text")
		node.kill()
		proxy.Set()
		expect(t, "the mount has died", device.Dead(u.target("pod")), true)
		expect(t, "the store before the restart", stored(name), "")
	}
	repaired := func() {
		testenv.Eventually(t, "the repair", func() bool {
			return !device.Dead(u.target("pod")) && !device.Dead(u.target("reader"))
		})
		expect(t, "the reader stays one", unix.Mkdir(u.target("reader")+"/dir", 0o755), error(unix.EROFS))
		expect(t, "and so does the writer", errors.Join(os.Mkdir(u.path("dir"), 0o755), os.Remove(u.path("dir"))), nil)
	}

	t.Log("a crash of the driver's process does not touch pods")
	open := must(os.Create(u.path("open")))
	pid := node.await(0)
	node.check(syscall.Kill(pid, syscall.SIGKILL))
	node.await(pid)
	must(open.WriteString("te"))

	t.Log("nor does a crash of the mount's serving process")
	socket := make([]byte, unix.PathMax)
	server := listener(string(socket[:must(unix.Getxattr(u.staging, dispatch.ControlXattr, socket))]))
	expect(t, "the server is found", server > 0, true)
	if server > 0 {
		node.check(syscall.Kill(server, syscall.SIGKILL))
	}
	must(open.WriteString("xt"))
	node.check(open.Close())
	expect(t, "the file that was open", u.read("open"), "text")

	t.Log("after the container's death, the mounts come back as they were")
	writeAndDie("killed")
	node.start("first")
	repaired()
	expect(t, "the file from the journal", u.read("killed"), "text")
	expect(t, "the mounts on the target", mountsOn(u.target("pod")), 1)
	usage := must(node.NodeGetVolumeStats(t.Context(), &pb.NodeGetVolumeStatsRequest{VolumeId: "v", VolumePath: u.target("pod")})).Usage
	expect(t, "the capacity", usage[0].Total, 1<<20)

	t.Log("SIGTERM stores everything")
	u.write("stopped", "text")
	node.check(node.container.Process.Signal(syscall.SIGTERM))
	node.check(node.container.Wait())
	expect(t, "the store", stored("stopped"), "text")
	node.start("first")
	repaired()
	node.check(u.unpublish("reader"))

	t.Log("after a reboot the journal is stored, and the volume is free")
	writeAndDie("rebooted")
	node.check(unix.Unmount(u.target("pod"), unix.MNT_DETACH))
	node.check(unix.Unmount(u.staging, unix.MNT_DETACH))
	node.start("first")
	testenv.Eventually(t, "the journal to be stored", func() bool { return stored("rebooted") == "text" })
	expect(t, "it is mounted", must(device.IsMount(u.staging)), false)
	node.check(u.publish("pod", false))
	expect(t, "a pod gets the volume, not the bare staging path", u.read("rebooted"), "text")

	t.Log("unstage does not succeed while the store takes nothing")
	proxy.Set(testenv.Fault{Method: "PUT", Down: true})
	u.write("away", "text")
	node.check(u.unpublish("pod"))
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	expectCode(t, "unstage", u.unstageWithin(ctx), codes.DeadlineExceeded)
	proxy.Set()
	node.check(u.unstage())
	expect(t, "the store", stored("away"), "text")

	t.Log("nor while a host with a new name must wait for its own lease")
	u = node.mount(u.volume)
	writeAndDie("renamed")
	node.start("second")
	node.check(u.unpublish("pod"))
	if err := u.unstage(); stored("renamed") != "text" { // unless this machine took the lease's 30 s to get here
		expectCode(t, "unstage", err, codes.Unavailable)
	}
	node.kill()
	node.start("first")
	node.check(u.unstage())
	expect(t, "the store", stored("renamed"), "text")
}

// The controller dies at each of the writes of a call in turn, and the next one
// is given the same call.
func TestCallsCutShort(t *testing.T) {
	env := testenv.S3(t)
	proxy := env.Proxy(t)
	controller, outside := newController(t, proxy.Env), hosts.New(t, env)
	controller.create(request("source", 0))
	for name, call := range map[string]func(context.Context) error{
		"create": func(ctx context.Context) error { return errorOf(controller.CreateVolume(ctx, request("made", 1))) },
		"clone": func(ctx context.Context) error {
			return errorOf(controller.CreateVolume(ctx, cloning("made", "source")))
		},
		"snapshot": func(ctx context.Context) error {
			return errorOf(controller.CreateSnapshot(ctx, &pb.CreateSnapshotRequest{Name: "made", SourceVolumeId: "source"}))
		},
	} {
		for step := 0; ; step++ {
			proxy.Set(testenv.Fault{Method: "PUT", Skip: step, Down: true})
			proxy.ResetCounts()
			ctx, cancel := context.WithCancel(t.Context())
			ended := make(chan error, 1)
			go func() { ended <- call(ctx) }()
			testenv.Eventually(t, "the call to end or stall", func() bool { return len(ended) > 0 || proxy.Count("PUT", "") > step })
			cut := proxy.Count("PUT", "") > step
			controller.kill()
			cancel()
			<-ended
			proxy.Set()
			controller.start("first")
			if err := controller.patiently(call); err != nil {
				t.Fatalf("%s, cut at write %d: %v", name, step, err)
			}
			if name == "snapshot" {
				outside.Run("ls", "made@csi")
				must(controller.DeleteSnapshot(t.Context(), &pb.DeleteSnapshotRequest{SnapshotId: "made@csi"}))
			} else {
				outside.Run("ls", "made")
				controller.check(controller.remove("made"))
			}
			expect(t, name+" is known as the driver's, and so removed", outside.Try("ls", "made").Code, 1)
			if !cut {
				expect(t, name+" has several writes", step > 2, true)
				break
			}
		}
	}
}
