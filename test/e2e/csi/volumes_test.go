package csi_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	pb "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

// The controller and the two nodes have only the bucket in common.
func TestVolumes(t *testing.T) {
	env := testenv.MinIO(t)
	controller, a, b := newController(t, env), newNode(t, env), newNode(t, env)
	outside := hosts.New(t, env)
	run := func(name string, test func(*testing.T)) {
		t.Run(name, func(sub *testing.T) {
			controller.t, a.t, b.t = sub, sub, sub
			test(sub)
		})
	}

	run("created, published, written, snapshotted, cloned and read", func(t *testing.T) {
		source := a.mount(controller.create(request("source", 1<<30)))
		data := strings.Repeat("data", 1<<18)
		source.write("big", data)
		source.write("file", "one")
		source.fsync("file")
		taken := must(controller.CreateSnapshot(t.Context(), &pb.CreateSnapshotRequest{Name: "first", SourceVolumeId: "source"})).Snapshot
		expect(t, "the snapshot's size covers its data", taken.SizeBytes >= int64(len(data)), true)
		source.write("file", "two")
		source.fsync("file")
		again := must(controller.CreateSnapshot(t.Context(), &pb.CreateSnapshotRequest{Name: "first", SourceVolumeId: "source"})).Snapshot
		expect(t, "the same call again", again.String(), taken.String())
		expect(t, "the snapshot through wsfs", outside.Run("cat", taken.SnapshotId, "file"), "one")

		clone := b.mount(controller.create(cloning("clone", "source")))
		expect(t, "the clone", clone.read("file"), "two")
		clone.write("file", "three")
		expect(t, "the source", source.read("file"), "two")
		expectCode(t, "deleting a mounted volume", controller.remove("source"), codes.FailedPrecondition)

		source.unmount()
		controller.check(controller.remove("source"))
		outside.Run("gc", "--grace", "0")
		small := restoring("restored", taken.SnapshotId)
		small.CapacityRange.RequiredBytes = 4096
		expectCode(t, "a volume too small for its source", errorOf(controller.CreateVolume(t.Context(), small)), codes.OutOfRange)
		restored := b.mount(controller.create(restoring("restored", taken.SnapshotId)))
		must(controller.DeleteSnapshot(t.Context(), &pb.DeleteSnapshotRequest{SnapshotId: taken.SnapshotId}))
		expect(t, "restored after its volume has gone", restored.read("file"), "one")
		expect(t, "its large file is whole", restored.read("big") == data, true)

		for _, u := range []*use{clone, restored} {
			u.unmount()
			controller.check(controller.remove(u.volume.VolumeId))
		}
		expect(t, "workspaces left", strings.TrimSpace(outside.Run("list", "--json")), "[]")
		expect(t, "records left", len(must(env.Open(t).List(t.Context(), "ns/default/csi/"))), 0)
	})

	run("one node writes, and its pods share", func(t *testing.T) {
		v := controller.create(request("shared", 1<<30))
		u := a.mount(v)
		u.write("file", "text")
		a.check(u.publish("reader", true))
		expect(t, "the second pod", string(must(os.ReadFile(filepath.Join(u.target("reader"), "file")))), "text")
		expect(t, "it is read-only", errors.Is(os.Mkdir(filepath.Join(u.target("reader"), "dir"), 0o755), syscall.EROFS), true)
		expectCode(t, "the same target, writable", u.publish("reader", false), codes.AlreadyExists)

		elsewhere := b.use(v, capability(readWriteOnce))
		err := elsewhere.stage()
		expectCode(t, "a second node", err, codes.FailedPrecondition)
		expect(t, "the holder is named", err != nil && strings.Contains(err.Error(), u.staging), true)
		expectCode(t, "publishing what is not staged", elsewhere.publish("pod", false), codes.FailedPrecondition)

		a.check(u.unpublish("reader"))
		expectCode(t, "unstaging under a pod", u.unstage(), codes.FailedPrecondition)
		u.write("file", "never synced")
		u.unmount()
		u.unmount()
		expect(t, "the target is removed", errors.Is(errorOf(os.Stat(u.target("pod"))), os.ErrNotExist), true)

		elsewhere.capability = capability(readWriteOncePod, "noexec")
		b.check(errors.Join(elsewhere.stage(), elsewhere.publish("pod", false), elsewhere.stage(), elsewhere.publish("pod", false)))
		expect(t, "on the next node", elsewhere.read("file"), "never synced")
		expectCode(t, "a second pod of ReadWriteOncePod", elsewhere.publish("other", false), codes.FailedPrecondition)
		b.check(os.WriteFile(elsewhere.path("script"), []byte("#!/bin/sh\n"), 0o755))
		expect(t, "noexec", errors.Is(b.Program(elsewhere.path("script")).Run(), syscall.EACCES), true)

		reader := a.use(&pb.Volume{VolumeId: v.VolumeId, VolumeContext: map[string]string{"follow": "true"}}, capability(readOnlyMany))
		a.check(errors.Join(reader.stage(), reader.publish("pod", false)))
		expect(t, "a reader beside the writer", reader.read("file"), "never synced")
		expect(t, "it cannot write", errors.Is(os.Remove(reader.path("file")), syscall.EROFS), true)
		elsewhere.write("file", "later")
		testenv.Eventually(t, "it follows", func() bool { return reader.read("file") == "later" })
		reader.unmount()
		elsewhere.unmount()
	})

	run("capacity", func(t *testing.T) {
		u := a.mount(controller.create(request("small", 1<<20)))
		u.write("half", strings.Repeat("x", 1<<19))
		usage := must(a.NodeGetVolumeStats(t.Context(), &pb.NodeGetVolumeStatsRequest{VolumeId: "small", VolumePath: u.target("pod")})).Usage
		expect(t, "bytes", [3]int64{usage[0].Total, usage[0].Used, usage[0].Available}, [3]int64{1 << 20, 1 << 19, 1 << 19})
		expect(t, "inodes", usage[1].Used, 2)
		expect(t, "past the capacity", errors.Is(os.WriteFile(u.path("more"), make([]byte, 1<<20), 0o644), syscall.ENOSPC), true)

		grow := &pb.ControllerExpandVolumeRequest{VolumeId: "small", CapacityRange: &pb.CapacityRange{RequiredBytes: 4 << 20}}
		expectCode(t, "growing while mounted", errorOf(controller.ControllerExpandVolume(t.Context(), grow)), codes.FailedPrecondition)
		u.unmount()
		expect(t, "grown", must(controller.ControllerExpandVolume(t.Context(), grow)).CapacityBytes, 4<<20)
		u = a.mount(u.volume)
		u.write("more", strings.Repeat("x", 1<<20))
		u.unmount()
	})

	run("owners", func(t *testing.T) {
		as := func(u *use, who syscall.Credential) error {
			cmd := a.Program("touch", u.path("new"))
			cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &who}
			return cmd.Run()
		}
		pod := syscall.Credential{Uid: 1000, Gid: 1000, Groups: []uint32{2000}}
		u := a.mount(controller.create(request("grouped", 0)))
		expect(t, "a new volume is root's", as(u, pod) != nil, true)
		// This is what the kubelet does for fsGroup.
		a.check(errors.Join(os.Chown(u.path(""), -1, 2000), os.Chmod(u.path(""), 0o775|os.ModeSetgid)))
		a.check(as(u, pod))
		expect(t, "a new file's group", must(os.Stat(u.path("new"))).Sys().(*syscall.Stat_t).Gid, 2000)
		u.unmount()

		req := request("owned", 0)
		req.Parameters = map[string]string{"owner": "1000:1000", "fsync": "local", "csi.storage.k8s.io/pvc/name": "ignored"}
		u = a.mount(controller.create(req))
		a.check(as(u, pod))
		u.unmount()
	})

	run("workspaces that the driver did not make", func(t *testing.T) {
		m := outside.Mount("mine")
		a.check(os.WriteFile(m.Path("file"), []byte("then"), 0o644))
		outside.Run("snapshot", "mine", "csi")
		a.check(os.WriteFile(m.Path("file"), []byte("now"), 0o644))
		m.Unmount()

		u := a.mount(&pb.Volume{VolumeId: "mine", VolumeContext: map[string]string{"quota": "1M"}})
		expect(t, "a static volume", u.read("file"), "now")
		expect(t, "its quota", errors.Is(os.WriteFile(u.path("more"), make([]byte, 2<<20), 0o644), syscall.ENOSPC), true)
		u.unmount()
		u = a.mount(&pb.Volume{VolumeId: "mine@csi"})
		expect(t, "a snapshot as a volume", u.read("file"), "then")
		u.unmount()
		listed := must(controller.ListSnapshots(t.Context(), &pb.ListSnapshotsRequest{SnapshotId: "mine@csi"})).Entries
		expect(t, "a static snapshot is ready", len(listed) == 1 && listed[0].Snapshot.ReadyToUse, true)
		controller.create(restoring("from-mine", "mine@csi"))
		expect(t, "restored from it", outside.Run("cat", "from-mine", "file"), "then")

		expectCode(t, "a volume of its name", errorOf(controller.CreateVolume(t.Context(), request("mine", 0))), codes.AlreadyExists)
		controller.check(controller.remove("mine"))
		must(controller.DeleteSnapshot(t.Context(), &pb.DeleteSnapshotRequest{SnapshotId: "mine@csi"}))
		expect(t, "neither is deleted", outside.Run("cat", "mine@csi", "file"), "then")

		outside.Run("rm", "from-mine")
		expectCode(t, "staging a volume that has gone", a.use(&pb.Volume{VolumeId: "from-mine"}, capability(readWriteOnce)).stage(), codes.NotFound)
		outside.Run("fork", "mine@csi", "from-mine")
		controller.check(controller.remove("from-mine"))
		expect(t, "nor is one made again under a volume's name", outside.Run("cat", "from-mine", "file"), "then")
	})

	run("names", func(t *testing.T) {
		ids := map[string]bool{}
		for _, name := range []string{"a b", "a/b", "../a", "-a", "_gc.lease", "a@b", "é\x00", strings.Repeat("a", 127) + "1", strings.Repeat("a", 127) + "2"} {
			id := controller.create(request(name, 0)).VolumeId
			expect(t, "the same call again", controller.create(request(name, 0)).VolumeId, id)
			expect(t, id+" is new", ids[id], false)
			ids[id] = true
			expectCode(t, "another name for that workspace", errorOf(controller.CreateVolume(t.Context(), request(id, 0))), codes.AlreadyExists)
		}
	})

	run("calls that race", func(t *testing.T) {
		// The nodes serve as further controllers.
		drivers := make(chan *driver, 4)
		for _, d := range []*driver{controller, controller, a, b} {
			drivers <- d
		}
		together(cap(drivers), func() { _, _ = (<-drivers).CreateVolume(t.Context(), cloning("raced", "mine")) })
		testenv.Eventually(t, "a call to succeed", func() bool { return errorOf(controller.CreateVolume(t.Context(), cloning("raced", "mine"))) == nil })
		expect(t, "the volume", outside.Run("cat", "raced", "file"), "now")
		controller.check(controller.remove("raced"))
		expect(t, "it is known as the driver's", outside.Try("ls", "raced").Code, 1)
	})

	run("a record from a later release", func(t *testing.T) {
		controller.create(request("later", 0))
		must(env.Open(t).Put(t.Context(), "ns/default/csi/volumes/later", []byte(`{"format": 2}`), objstore.Condition{}))
		err := controller.remove("later")
		expectCode(t, "deleting its volume", err, codes.FailedPrecondition)
		expect(t, "the way out is named", err != nil && strings.Contains(err.Error(), "upgrade"), true)
		outside.Run("ls", "later")
	})

	run("bad requests", func(t *testing.T) {
		const secret = "password=hunter2"
		for want, change := range map[string]func(*pb.CreateVolumeRequest){
			"ReadWriteOnce": func(r *pb.CreateVolumeRequest) {
				r.VolumeCapabilities[0].AccessMode.Mode = pb.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
			},
			"block device": func(r *pb.CreateVolumeRequest) {
				r.VolumeCapabilities[0].AccessType = &pb.VolumeCapability_Block{Block: &pb.VolumeCapability_BlockVolume{}}
			},
			"fsType":              func(r *pb.CreateVolumeRequest) { r.VolumeCapabilities[0].GetMount().FsType = "ext4" },
			"mount option":        func(r *pb.CreateVolumeRequest) { r.VolumeCapabilities[0].GetMount().MountFlags = []string{secret} },
			"it is unknown":       func(r *pb.CreateVolumeRequest) { r.Parameters = map[string]string{"store": "/etc"} },
			"such as 1000:1000":   func(r *pb.CreateVolumeRequest) { r.Parameters = map[string]string{"owner": "me"} },
			"give store or local": func(r *pb.CreateVolumeRequest) { r.Parameters = map[string]string{"fsync": "never"} },
			"for static volumes":  func(r *pb.CreateVolumeRequest) { r.Parameters = map[string]string{"quota": "1G"} },
			"no capacity":         func(r *pb.CreateVolumeRequest) { r.CapacityRange.LimitBytes = 1 },
		} {
			req := request("bad", 2)
			req.Secrets = map[string]string{"key": secret}
			change(req)
			err := errorOf(controller.CreateVolume(t.Context(), req))
			expectCode(t, want, err, codes.InvalidArgument)
			expect(t, "the error and the log say "+want, err != nil && strings.Contains(err.Error(), want) && strings.Contains(controller.log(), want), true)
		}
		expect(t, "the log has the secret", strings.Contains(controller.log(), secret), false)
		expectCode(t, "an ID like a flag", a.use(&pb.Volume{VolumeId: "--take-over"}, capability(readWriteOnce)).stage(), codes.NotFound)

		u := a.use(&pb.Volume{VolumeId: "mine"}, capability(readWriteOnce))
		must(0, os.Mkdir(u.target("pod"), 0o755))
		u.write("file", "not the driver's")
		expectCode(t, "unpublishing a directory with files", u.unpublish("pod"), codes.Internal)
		expect(t, "they stay", u.read("file"), "not the driver's")

		second := a.Finish(a.Program(testenv.Binary(t, "wsfs-csi"), "--socket", a.socket))
		expect(t, "a second driver on the socket", second.Code == 1 && strings.Contains(second.Stderr, "in use"), true)
		expect(t, "no socket", a.Finish(a.Program(testenv.Binary(t, "wsfs-csi"))).Code, 2)
	})
}
