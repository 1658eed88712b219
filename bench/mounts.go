package main

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/moby/sys/mountinfo"

	"wsfs/internal/fuse/device"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

const (
	workspace    = "work"
	addedLatency = 20 * time.Millisecond
)

// newBucket makes a bucket that lasts as long as s, and points every tool at it.
func (s *scope) newBucket() *testenv.Env {
	env := must(s.server.NewEnv(s.ctx))
	s.onExit(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), exitLimit)
		defer cancel()
		return env.Client.RemoveBucketWithOptions(ctx, env.Bucket, minio.RemoveBucketOptions{ForceDelete: true})
	})
	s.use(env)
	return env
}

// viaProxy sends the processes that s starts from now on through a proxy.
func (s *scope) viaProxy(env *testenv.Env, f testenv.Fault) *testenv.Proxy {
	proxy := must(testenv.NewProxy(env))
	s.onExit(func() error {
		proxy.Close()
		return nil
	})
	proxy.Set(f)
	s.use(proxy.Env)
	return proxy
}

// use sets up wsfs, restic, and the remote "minio" of mc and rclone.
func (s *scope) use(env *testenv.Env) {
	cfg := env.Config
	withKeys := must(url.Parse(cfg.Endpoint))
	withKeys.User = url.UserPassword(cfg.Keys.AccessKey, cfg.Keys.SecretKey)
	s.setenv(env.Vars()...)
	s.setenv(
		"BUCKET="+env.Bucket,
		"MC_HOST_minio="+withKeys.String(),
		"RESTIC_REPOSITORY=s3:"+cfg.Endpoint+"/"+env.Bucket+"/restic",
		"RESTIC_PASSWORD="+cfg.Keys.SecretKey,
		"RCLONE_CONFIG_MINIO_TYPE=s3",
		"RCLONE_CONFIG_MINIO_PROVIDER=Minio",
		"RCLONE_CONFIG_MINIO_ENDPOINT="+cfg.Endpoint,
		"RCLONE_CONFIG_MINIO_REGION="+cfg.Region,
		"RCLONE_CONFIG_MINIO_ACCESS_KEY_ID="+cfg.Keys.AccessKey,
		"RCLONE_CONFIG_MINIO_SECRET_ACCESS_KEY="+cfg.Keys.SecretKey,
		"RCLONE_CONFIG_MINIO_NO_CHECK_BUCKET=true",
	)
}

// emptyCache gives later wsfs commands a new state directory.
func (s *scope) emptyCache() string {
	dir := s.mkdir("s")
	s.setenv("WSFS_STATE_DIR=" + dir)
	return dir
}

// A place is a directory to work in: a mount, or one on the local disk.
type place struct {
	*daemon // nil on the local disk
	dir     string
	cache   string
	sync    func() // returns once everything written is durable
	unmount func()
}

// An opener returns a place on a bucket, with an empty cache. Opening the same bucket again in the
// same scope shows what was made durable.
type opener func(*scope, *testenv.Env) *place

func onDisk(s *scope, _ *testenv.Env) *place {
	dir := s.path("disk")
	check(os.MkdirAll(dir, 0o755))
	return &place{dir: dir, sync: func() { s.run("sync", "--file-system", dir) }, unmount: func() {}}
}

// mountpoint returns a directory that is unmounted when s ends. Call it before starting the mount's
// daemon, so that the daemon is killed first.
func (s *scope) mountpoint() string {
	dir := must(filepath.EvalSymlinks(s.mkdir("mnt")))
	s.onExit(func() error {
		if mounted, err := isMounted(dir); !mounted {
			return err
		}
		return device.Unmount(dir, true)
	})
	return dir
}

// isMounted reads the mount table, which works for a dead mount too.
func isMounted(dir string) (bool, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(dir))
	return len(mounts) > 0, err
}

func onWsfs(s *scope, _ *testenv.Env) *place { return s.mountWsfs(workspace) }

// mountWsfs mounts as a new host would.
func (s *scope) mountWsfs(spec string, flags ...string) *place {
	return s.mountWsfsWith(s.emptyCache(), spec, flags...)
}

// mountWsfsWith mounts in the foreground, which makes the keeper our own child.
func (s *scope) mountWsfsWith(stateDir, spec string, flags ...string) *place {
	s.setenv("WSFS_STATE_DIR=" + stateDir)
	p := &place{dir: s.mountpoint(), cache: stateDir}
	p.daemon = s.start(append([]string{"wsfs", "mount", "--foreground", "--json", spec, p.dir}, flags...)...)
	var mounted struct{ PID int }
	p.ready(&mounted)
	p.server = mounted.PID
	p.sync = func() { s.run("wsfs", "sync", "--state-dir", p.cache, p.dir) }
	p.unmount = func() {
		s.run("wsfs", "unmount", "--state-dir", p.cache, p.dir)
		check(p.wait())
	}
	return p
}

// requests returns how many store requests a wsfs mount has made.
func (s *scope) requests(p *place) float64 { return float64(s.storeStats(p).Requests()) }

// uploadedBy returns how many bytes a wsfs mount uploads for some work, up to the commit of all of it.
func (s *scope) uploadedBy(p *place, work func()) float64 {
	committed := func(snapshot string) int64 {
		s.run("wsfs", "snapshot", "--state-dir", p.cache, workspace, snapshot)
		return s.storeStats(p).BytesUp
	}
	before := committed("before")
	work()
	return float64(committed("after") - before)
}

func (s *scope) storeStats(p *place) objstore.Stats {
	var status struct{ Requests objstore.Stats }
	check(json.Unmarshal([]byte(s.run("wsfs", "status", "--json", "--state-dir", p.cache, p.dir)), &status))
	if status.Requests.Requests() == 0 {
		failf("wsfs status reports no store requests")
	}
	return status.Requests
}

func (s *scope) mountPeer(p *place, args ...string) {
	p.daemon = s.start(args...)
	p.await("mounted", startLimit, func() bool { return must(isMounted(p.dir)) })
	p.unmount = func() {
		check(device.Unmount(p.dir, false))
		check(p.wait())
	}
}

// onS3fs has nothing to wait for in sync, because s3fs uploads within close.
func onS3fs(s *scope, env *testenv.Env) *place {
	p := &place{dir: s.mountpoint(), cache: s.mkdir("cache"), sync: func() {}}
	keys := s.path("s3fs-keys")
	check(os.WriteFile(keys, []byte(env.Config.Keys.AccessKey+":"+env.Config.Keys.SecretKey+"\n"), 0o600))
	s.mountPeer(p, "s3fs", env.Bucket, p.dir, "-f", "-o", strings.Join([]string{
		"url=" + env.Config.Endpoint, "endpoint=" + env.Config.Region, "use_path_request_style",
		"passwd_file=" + keys, "use_cache=" + p.cache,
	}, ","))
	return p
}

// onRclone mounts with the full cache, and four times the default number of
// uploads at once. Its sync waits until the upload queue is empty.
func onRclone(flags ...string) opener {
	return func(s *scope, env *testenv.Env) *place {
		p := &place{dir: s.mountpoint(), cache: s.mkdir("cache")}
		socket := filepath.Join(s.mkdir("rc"), "socket")
		s.mountPeer(p, append([]string{
			"rclone", "mount", "minio:" + env.Bucket + "/files", p.dir,
			"--vfs-cache-mode", "full", "--cache-dir", p.cache, "--transfers", "16",
			"--rc", "--rc-addr", "unix://" + socket,
		}, flags...)...)
		p.sync = func() {
			p.await("done uploading", commandLimit, func() bool { return rcloneUploads(socket) == 0 })
		}
		return p
	}
}

// rcloneUploads returns how many files are queued or on their way.
func rcloneUploads(socket string) int {
	client := http.Client{Timeout: time.Minute, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}}
	reply, err := client.Post("http://localhost/vfs/stats", "application/json", strings.NewReader("{}"))
	check(err)
	defer reply.Body.Close()
	var stats struct {
		DiskCache *struct{ UploadsInProgress, UploadsQueued int }
	}
	check(json.NewDecoder(reply.Body).Decode(&stats))
	if stats.DiskCache == nil {
		failf("rclone did not report on its cache: %s", reply.Status)
	}
	return stats.DiskCache.UploadsInProgress + stats.DiskCache.UploadsQueued
}
