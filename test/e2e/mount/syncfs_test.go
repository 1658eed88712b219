package mount_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/device"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

// slowStore keeps a change from reaching the store before a test has looked.
var slowStore = testenv.Fault{Method: "PUT", Latency: 200 * time.Millisecond}

// withLoopDevices starts a script for isolated. Its mounts have no copies in the
// namespaces of other tests, which would keep an umount from being the last.
const withLoopDevices = `
	mknod /dev/fuse c 10 229; mknod /dev/loop-control c 10 237
	elsewhere() { WSFS_STATE_DIR=$PWD/elsewhere wsfs "$@"; }
	pid() { wsfs status --json "$1" | grep -o '"pid": *[0-9]*' | head -1 | tr -dc 0-9; }
	`

// requireSyncfs skips a test on a kernel that passes syncfs to no FUSE server.
func requireSyncfs(t *testing.T) {
	t.Helper()
	requireLoopDevices(t)
	var system unix.Utsname
	var major, minor int
	must(t, unix.Uname(&system))
	_, err := fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	if must(t, err); major < 6 || major == 6 && minor < 18 {
		t.Skip("needs Linux 6.18")
	}
}

func requireLoopDevices(t *testing.T) {
	t.Helper()
	testenv.RequireRoot(t)
	testenv.Require(t, unix.Access("/dev/loop-control", unix.W_OK))
}

// loopDevices returns the directories in /sys of those that belong to mounts beneath dir.
func loopDevices(dir string) (found []string) {
	files, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, file := range files {
		if name, _ := os.ReadFile(file); strings.Contains(string(name), dir) {
			found = append(found, filepath.Dir(filepath.Dir(file)))
		}
	}
	return found
}

func awaitNoLoopDevice(t *testing.T, dir string) {
	t.Helper()
	testenv.Eventually(t, "the loop devices to go", func() bool { return len(loopDevices(dir)) == 0 })
}

func TestUmountWaitsForTheStore(t *testing.T) {
	t.Parallel()
	requireLoopDevices(t)
	s, dir := newProxiedSite(t), t.TempDir()
	s.Run("list") // makes the store
	s.proxy.Set(slowStore)
	got := isolated(t, s.Host, dir, withLoopDevices+`
		wsfs mount work mnt >/dev/null; findmnt -no SOURCE mnt
		server=$(pid mnt); echo one >mnt/file; kill -9 $server; echo two >>mnt/file
		umount mnt
		elsewhere cat work file; elsewhere status work | grep holder | tr -s ' '`)
	if want := "work\none\ntwo\nholder none\n"; got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
	awaitNoLoopDevice(t, dir)
}

func TestUmountOutlivesTheServerThatWasAnsweringIt(t *testing.T) {
	t.Parallel()
	requireLoopDevices(t)
	s, dir := newProxiedSite(t), t.TempDir()
	s.Run("list")
	s.proxy.Set(slowStore)
	for _, command := range []string{"umount mnt", "kill $server"} {
		got := isolated(t, s.Host, dir, withLoopDevices+`
			wsfs mount work mnt >/dev/null; server=$(pid mnt); keeper=$(grep PPid /proc/$server/status | cut -f 2)
			echo '`+command+`' >mnt/file
			`+command+` &
			while grep -q " $PWD/mnt " /proc/mounts; do sleep 0.01; done
			kill -9 $server || true; wait
			while grep -qs '^State:.[^Z]' /proc/$keeper/status; do sleep 0.01; done
			elsewhere cat work file`)
		if got != command+"\n" {
			t.Errorf("after %s the store has %q", command, got)
		}
	}
	awaitNoLoopDevice(t, dir)
}

func TestSyncfsWaitsForTheStore(t *testing.T) {
	t.Parallel()
	requireSyncfs(t)
	s := newProxiedSite(t)
	m := s.Mount(workspace, "--fsync=local", "--sync-timeout=1h")
	s.proxy.Set(slowStore)
	s.Shell(m.Dir, "echo text >file; sync -f .")
	if left := s.status(m).UncommittedChanges; left != 0 {
		t.Errorf("%d changes are not in the store", left)
	}
	s.wantStored("file", []byte("text\n"))

	s.proxy.Set(testenv.Fault{Down: true})
	defer s.proxy.Set()
	writeFile(t, m.Path("file"), []byte("more"))
	// With no end to the outage or the wait, only the signal lets sync return.
	s.Shell(m.Dir, "timeout 0.2 sync -f . && exit 1; [ $? = 124 ]")
}

func TestSyncfsAndUmountGiveUpAtTheTimeout(t *testing.T) {
	t.Parallel()
	requireSyncfs(t)
	s := newProxiedSite(t)
	m := s.Mount(workspace, "--sync-timeout=300ms")
	s.proxy.Set(testenv.Fault{Down: true})
	wantText(t, s.Shell(m.Dir, "echo text >file; ! LC_ALL=C sync -f . 2>&1"), "Input/output error")
	s.Shell("/", "umount "+m.Dir)
	m.Wait()
	s.proxy.Set()
	s.Run("status", workspace)
	s.wantStored("file", []byte("text\n"))
}

func TestSyncfsAndUmountWaitForABucket(t *testing.T) {
	t.Parallel()
	requireSyncfs(t)
	env, dir := testenv.S3(t), t.TempDir()
	proxy := env.Proxy(t)
	h := hosts.New(t, proxy.Env)
	h.Vars = append(h.Vars, "URL="+env.URL("data/"))
	// Each close uploads, so the test and not a shell holds the file open.
	m := h.Mount(env.URL("data/"))
	f, err := os.Create(m.Path("open"))
	must(t, err)
	defer f.Close()
	_, err = f.WriteString("half")
	must(t, err)
	must(t, unix.Syncfs(int(f.Fd())))
	if proxy.Count("PUT", "data/open") == 0 {
		t.Error("syncfs returned before the open file was uploaded")
	}

	// The upload at the close is refused, and the next try is not due for a while.
	proxy.Set(testenv.Fault{Method: "PUT", Path: "data/late", Status: 403, Times: 3}, slowStore)
	got := isolated(t, h, dir, withLoopDevices+`
		wsfs mount $URL mnt >/dev/null; wsfs mount $URL view --read-only --refresh 1ms >/dev/null
		echo text >mnt/late; umount mnt; cat view/late`)
	if got != "text\n" {
		t.Errorf("after umount the object has %q", got)
	}
	awaitNoLoopDevice(t, dir)
}

// A server in a PID namespace cannot see what this test calls, and must take it for
// a sync(1) of the whole machine, which the test cannot run beside others.
func TestSyncOfTheMachineLeavesOpenFilesOfABucketAlone(t *testing.T) {
	t.Parallel()
	requireSyncfs(t)
	s, dir := &bucketSite{site: newProxiedSite(t)}, t.TempDir()
	s.m = &hosts.Mount{Dir: dir}
	s.put("file", []byte("good"))
	cmd := s.Program("unshare", "--pid", "--kill-child", testenv.Binary(t, "wsfs"), "mount", s.env.URL("data"), dir, "--foreground")
	done := start(t, cmd)
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // it may have ended
		<-done
		must(t, device.Unmount(dir, true))
	})
	testenv.Eventually(t, "the mount", func() bool { return unix.Access(dir+"/file", unix.F_OK) == nil })
	s.halfWrite("file")
	s.Shell("/", "sync -f "+dir)
	s.wantObject("file", "good")
}

func TestSyncfsReportsALostWriteAndRestoreLeavesTheReport(t *testing.T) {
	t.Parallel()
	requireSyncfs(t)
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	data := noise(1, mib)
	writeFile(t, m.Path("victim"), data)
	s.Run("snapshot", workspace, "before")
	m.Unmount()
	s.damage(data[500*kib:][:32])

	h := s.elsewhere()
	m = h.Mount(workspace)
	h.Shell(m.Dir, "printf new | dd of=victim bs=1K seek=500 conv=notrunc")
	testenv.Eventually(t, "the commit", func() bool { return strings.Contains(m.Log(), "a write is lost") })
	wantText(t, h.Shell(m.Dir, "! LC_ALL=C sync -f . 2>&1"), "Input/output error")
	wantText(t, h.Try("restore", workspace+"@before").Stderr+h.Try("sync", m.Dir).Stderr, "a write is lost")
}

// The last process of a namespace unmounts as it exits. If that is the server or
// its keeper, it must not wait for its own answer.
func TestLoopDeviceGoesHoweverAMountEnds(t *testing.T) {
	t.Parallel()
	requireLoopDevices(t)
	s, dir := newSite(t), t.TempDir()
	// No signal would end that wait, and it would hold up every sync on this machine.
	rescue := time.AfterFunc(time.Minute, func() {
		t.Error("the namespace does not end")
		for _, loop := range loopDevices(dir) {
			s.Finish(s.Program("unshare", "--mount", "sh", "-c",
				`IFS=: read major minor <$0/dev; mount -t fusectl none $1; echo 1 >$1/$((major << 20 | minor))/abort`, loop, t.TempDir()))
		}
	})
	defer rescue.Stop()
	isolated(t, s.Host, dir, withLoopDevices+`wsfs mount work mnt; echo text >mnt/file`)
	awaitNoLoopDevice(t, dir)

	m := s.MountOn(dir+"/killed", workspace)
	wantFile(t, m.Path("file"), []byte("text\n"))
	if count := len(loopDevices(dir)); count != 1 {
		t.Errorf("the mount has %d loop devices", count)
	}
	m.Kill()
	s.Run("unmount", m.Dir)
	awaitNoLoopDevice(t, dir)

	// This fails after the loop device is made: FUSE takes no such descriptor.
	wantText(t, isolated(t, s.Host, dir, `
		mknod /dev/fuse c 1 3; mknod /dev/loop-control c 10 237
		! wsfs mount work mnt 2>&1`), "invalid argument")
	awaitNoLoopDevice(t, dir)
}

// Releases before loop devices mounted in this way too.
func TestRootMountsWithoutLoopDevices(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	got := isolated(t, s.Host, t.TempDir(), `
		mknod /dev/fuse c 10 229
		server=$(wsfs mount work mnt --json 2>warning | grep -o '"pid": *[0-9]*' | tr -dc 0-9)
		findmnt -no FSTYPE mnt; grep -o /dev/loop-control warning; echo text >mnt/file
		kill -9 $(grep PPid /proc/$server/status | cut -f 2); while stat -f mnt >/dev/null 2>&1; do sleep 0.01; done
		wsfs unmount mnt`)
	if want := "fuse.wsfs\n/dev/loop-control\n"; got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
	s.wantStored("file", []byte("text\n"))
}
