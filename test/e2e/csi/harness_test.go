package csi_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	pb "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func expectCode(t *testing.T, what string, err error, want codes.Code) {
	t.Helper()
	if status.Code(err) != want {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func errorOf[T any](_ T, err error) error { return err }

// driver is the real program as the manifests run it, under wsfs-init. A PID
// namespace and a UTS namespace stand in for its container.
type driver struct {
	pb.ControllerClient
	pb.NodeClient
	*hosts.Host
	t           *testing.T
	dir, socket string
	flags       []string
	container   *exec.Cmd
}

func newController(t *testing.T, env *testenv.Env) *driver { return newDriver(t, env) }

func newNode(t *testing.T, env *testenv.Env) *driver { return newDriver(t, env, "--node-id=node") }

func newDriver(t *testing.T, env *testenv.Env, flags ...string) *driver {
	testenv.RequireMount(t)
	testenv.RequireRoot(t)
	// The path is short, for a socket, and open to all, for pods that are not root.
	d := &driver{Host: hosts.New(t, env), t: t, dir: must(os.MkdirTemp("", "csi-")), flags: flags}
	must(0, os.Chmod(d.dir, 0o755))
	// Mounts propagate here, as in the kubelet's directory.
	must(0, unix.Mount(d.dir, d.dir, "", unix.MS_BIND, ""))
	must(0, unix.Mount("", d.dir, "", unix.MS_PRIVATE, ""))
	must(0, unix.Mount("", d.dir, "", unix.MS_SHARED, ""))
	d.socket = filepath.Join(d.dir, "csi.sock")
	t.Cleanup(func() {
		d.kill()
		must(0, unix.Unmount(d.dir, unix.MNT_DETACH)) // with all that is beneath
		if t.Failed() {
			t.Logf("log of the driver %q:\n%s", flags, d.log())
		}
		must(0, os.RemoveAll(d.dir))
	})
	conn := must(grpc.NewClient("unix://"+d.socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1, MaxDelay: time.Second}, MinConnectTimeout: time.Minute}),
		grpc.WithUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, call grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
			defer cancel()
			return call(ctx, method, req, reply, cc, opts...)
		})))
	t.Cleanup(func() { _ = conn.Close() })
	d.ControllerClient, d.NodeClient = pb.NewControllerClient(conn), pb.NewNodeClient(conn)
	d.start("first")
	return d
}

func (d *driver) log() string { return string(must(os.ReadFile(filepath.Join(d.dir, "log")))) }

func (d *driver) start(hostName string) {
	testenv.Binary(d.t, "wsfs")
	init := filepath.Join(must(testenv.Root()), "deploy", "wsfs-init")
	d.container = d.Program("sh", append([]string{"-c", `hostname "$0" && exec "$@"`, hostName, init, testenv.Binary(d.t, "wsfs-csi"), "--socket", d.socket}, d.flags...)...)
	d.container.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS}
	log := must(os.OpenFile(filepath.Join(d.dir, "log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
	defer log.Close()
	d.container.Stderr = log
	must(0, d.container.Start())
	d.await(0)
}

// listener returns the process behind a socket, whose path may be long, or zero.
func listener(socket string) (pid int) {
	dir := must(os.Open(filepath.Dir(socket)))
	defer dir.Close()
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(socket))})
	if err != nil {
		return 0
	}
	defer conn.Close()
	must(0, must(conn.SyscallConn()).Control(func(fd uintptr) {
		pid = int(must(unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)).Pid)
	}))
	return pid
}

// await returns the process that listens, once that is not the former one, and
// the client has left any connection to that.
func (d *driver) await(former int) (pid int) {
	testenv.Eventually(d.t, "the driver to listen", func() bool {
		pid = listener(d.socket)
		return pid != 0 && pid != former && errorOf(d.ControllerGetCapabilities(d.t.Context(), &pb.ControllerGetCapabilitiesRequest{})) == nil
	})
	return pid
}

// kill ends the container, and so all its processes.
func (d *driver) kill() {
	if d.container != nil {
		_, _ = d.container.Process.Kill(), d.container.Wait() // it may have ended
	}
}

const (
	readWriteOnce    = pb.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
	readWriteOncePod = pb.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	readOnlyMany     = pb.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
)

func capability(mode pb.VolumeCapability_AccessMode_Mode, options ...string) *pb.VolumeCapability {
	return &pb.VolumeCapability{
		AccessMode: &pb.VolumeCapability_AccessMode{Mode: mode},
		AccessType: &pb.VolumeCapability_Mount{Mount: &pb.VolumeCapability_MountVolume{MountFlags: options}},
	}
}

func request(name string, bytes int64) *pb.CreateVolumeRequest {
	return &pb.CreateVolumeRequest{
		Name: name, CapacityRange: &pb.CapacityRange{RequiredBytes: bytes}, VolumeCapabilities: []*pb.VolumeCapability{capability(readWriteOnce)},
	}
}

func restoring(name, snapshot string) *pb.CreateVolumeRequest {
	req := request(name, 1<<30)
	req.VolumeContentSource = &pb.VolumeContentSource{Type: &pb.VolumeContentSource_Snapshot{Snapshot: &pb.VolumeContentSource_SnapshotSource{SnapshotId: snapshot}}}
	return req
}

func cloning(name, volume string) *pb.CreateVolumeRequest {
	req := request(name, 1<<30)
	req.VolumeContentSource = &pb.VolumeContentSource{Type: &pb.VolumeContentSource_Volume{Volume: &pb.VolumeContentSource_VolumeSource{VolumeId: volume}}}
	return req
}

func (d *driver) create(req *pb.CreateVolumeRequest) *pb.Volume {
	d.t.Helper()
	reply, err := d.CreateVolume(d.t.Context(), req)
	d.check(err)
	return reply.Volume
}

func (d *driver) remove(id string) error {
	return errorOf(d.DeleteVolume(d.t.Context(), &pb.DeleteVolumeRequest{VolumeId: id}))
}

func (d *driver) check(err error) {
	d.t.Helper()
	if err != nil {
		d.t.Fatal(err)
	}
}

// use is a volume on a node. Its methods are the kubelet's calls.
type use struct {
	*driver
	volume     *pb.Volume
	capability *pb.VolumeCapability
	staging    string
}

func (d *driver) use(v *pb.Volume, c *pb.VolumeCapability) *use {
	u := &use{d, v, c, filepath.Join(d.dir, "staging", v.VolumeId)}
	must(0, os.MkdirAll(u.staging, 0o750))
	return u
}

// mount stages a volume, and publishes it to the pod "pod".
func (d *driver) mount(v *pb.Volume) *use {
	d.t.Helper()
	u := d.use(v, capability(readWriteOnce))
	d.check(u.stage())
	d.check(u.publish("pod", false))
	return u
}

// patiently repeats a call that was aborted, as by the driver's own repairs.
func (d *driver) patiently(call func(context.Context) error) (err error) {
	testenv.Eventually(d.t, "a call not to be aborted", func() bool {
		err = call(d.t.Context())
		return status.Code(err) != codes.Aborted
	})
	return err
}

func (u *use) target(pod string) string { return filepath.Join(u.dir, pod+"-"+u.volume.VolumeId) }

func (u *use) stage() error {
	return u.patiently(func(ctx context.Context) error {
		return errorOf(u.NodeStageVolume(ctx, &pb.NodeStageVolumeRequest{
			VolumeId: u.volume.VolumeId, VolumeContext: u.volume.VolumeContext, VolumeCapability: u.capability, StagingTargetPath: u.staging,
		}))
	})
}

func (u *use) publish(pod string, readOnly bool) error {
	return u.patiently(func(ctx context.Context) error {
		return errorOf(u.NodePublishVolume(ctx, &pb.NodePublishVolumeRequest{
			VolumeId: u.volume.VolumeId, VolumeContext: u.volume.VolumeContext, VolumeCapability: u.capability,
			StagingTargetPath: u.staging, TargetPath: u.target(pod), Readonly: readOnly,
		}))
	})
}

func (u *use) unpublish(pod string) error {
	return u.patiently(func(ctx context.Context) error {
		return errorOf(u.NodeUnpublishVolume(ctx, &pb.NodeUnpublishVolumeRequest{VolumeId: u.volume.VolumeId, TargetPath: u.target(pod)}))
	})
}

func (u *use) unstage() error { return u.patiently(u.unstageWithin) }

func (u *use) unstageWithin(ctx context.Context) error {
	return errorOf(u.NodeUnstageVolume(ctx, &pb.NodeUnstageVolumeRequest{VolumeId: u.volume.VolumeId, StagingTargetPath: u.staging}))
}

func (u *use) unmount() {
	u.t.Helper()
	u.check(u.unpublish("pod"))
	u.check(u.unstage())
}

func (u *use) path(name string) string { return filepath.Join(u.target("pod"), name) }

func (u *use) write(name, text string) {
	u.t.Helper()
	u.check(os.WriteFile(u.path(name), []byte(text), 0o644))
}

func (u *use) fsync(name string) {
	f := must(os.Open(u.path(name)))
	defer f.Close()
	u.check(f.Sync())
}

// read returns a file's content, or the error.
func (u *use) read(name string) string {
	text, err := os.ReadFile(u.path(name))
	if err != nil {
		return err.Error()
	}
	return string(text)
}

// together runs n calls at once.
func together(n int, call func()) {
	var calls sync.WaitGroup
	for range n {
		calls.Go(call)
	}
	calls.Wait()
}
