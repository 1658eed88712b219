package snapd_test

import (
	"bytes"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

const boxRecord = "ns/default/sandboxes/box"

// vmFiles returns the files of that name in the directories of the host's VMs.
func (s *shell) vmFiles(name string) []string {
	return must(filepath.Glob(s.stateDir + "/vms/*/*/*/" + name))
}

// restartHost kills the daemon and its VMs, and makes their files look like those of
// an earlier boot.
func (d *daemon) restartHost() {
	d.crashHost()
	for _, path := range d.vmFiles("run") {
		_, rest, _ := strings.Cut(string(must(os.ReadFile(path))), " ")
		must(0, os.WriteFile(path, []byte("earlier "+rest), 0o600))
	}
}

func TestTheNewestDiskIsNeverThrownAway(t *testing.T) {
	testenv.Long(t) // package sandbox checks this on fake VMs
	t.Parallel()
	env := testenv.S3(t)
	proxy, proxyOfB := env.Proxy(t), env.Proxy(t)
	// Host a has a whole disk that the store lacks, and host b only the last writes to a served one.
	a, b := newDaemon(t, proxy.Env, "--host-name", "a", "--whole-files"), newDaemon(t, proxyOfB.Env, "--host-name", "b", "--lease", "6s")
	start := func(through *daemon, name string) client.Sandbox {
		t.Helper()
		return decode[client.Sandbox](through.snapd("start", "--json", name))
	}
	reboot := func(d *daemon, line string) {
		t.Helper()
		d.fails(1, "exec", "box", "--", "sh", "-c", "echo "+line+" >> /root/log; sync; reboot -f; sleep 100")
		d.reaches("box", client.Lost)
	}
	a.create("box", "--workspace", "work", "--workspace-mode", "bridge")
	withholdDisks := testenv.Fault{Method: http.MethodPut, Path: "heads/_vm.", Status: http.StatusForbidden}
	proxy.Set(withholdDisks)

	a.sh("box", "echo host >> /root/log; echo bridged > file; sync")
	a.restartHost()
	a = a.serve("--host-name", "a", "--whole-files")
	start(a, "box")
	equal(t, "after a restart of the host", a.sh("box", "cat /root/log file"), "host\nbridged\n")

	must(0, os.WriteFile(a.vmFiles("run")[0], nil, 0o600))
	reboot(a, "guest")
	equal(t, "where it starts while only its host has the disk", start(b, "box").Host, "a")

	proxy.Set()
	reboot(a, "stored")
	testenv.Eventually(t, "its host has stored the disk", func() bool { return len(a.vmFiles("*")) == 0 })
	s := start(b, "box")
	equal(t, "where it then starts, and with what notices", fmt.Sprint(s.Host, s.Notices), "b[]")
	proxyOfB.Set(withholdDisks)
	equal(t, "on the other host", b.sh("box", "cat /root/log; echo gone >> /root/log; echo late > file; sync"), "host\nguest\nstored\n")

	b.restartHost()
	testenv.Eventually(t, "it is lost", func() bool { return a.state("box") == client.Lost })
	notices := strings.Join(start(a, "box").Notices, "\n")
	contains(t, notices, "the root disk that was stored at "+time.Now().UTC().Format("2006-"), "s ago", `only on host "b"`)
	equal(t, "on the older disk", a.sh("box", "cat /root/log"), "host\nguest\nstored\n")

	recovered := regexp.MustCompile(`box-recovered-\w+`).FindString(notices)
	proxyOfB.Set()
	b = b.serve("--host-name", "b")
	b.reaches(recovered, client.Stopped)
	contains(t, strings.Join(start(b, recovered).Notices, "\n"), "that sandbox box left")
	equal(t, "what the host has brought back", b.sh(recovered, "cat /root/log file"), "host\nguest\nstored\ngone\nlate\n")
	equal(t, "the workspace of the source", b.wsfs("cat", "work", "file"), "bridged\n")
}

func TestNoTroubleOfADaemonEndsItsVM(t *testing.T) {
	t.Parallel()
	proxy := testenv.S3(t).Proxy(t)
	d := newDaemon(t, proxy.Env)
	d.create("box", "--workspace", "work")
	d.sh("box", "echo kept > /dev/shm/memory")
	monitors := fmt.Sprint(d.monitors())
	runsOn := func(after string) {
		t.Helper()
		equal(t, "monitors after "+after, fmt.Sprint(d.monitors()), monitors)
		equal(t, "the guest after "+after, d.sh("box", "cat /dev/shm/memory"), "kept\n")
	}

	if testenv.IsLong() { // the pause gives the store a minute
		proxy.Set(testenv.Fault{Method: http.MethodPut, Path: "heads/_vm.", Status: http.StatusForbidden})
		equal(t, "the daemon's exit status", d.signal(syscall.SIGTERM), 1)
		contains(t, d.log.String(), "wait for the next `snapd serve` on this state directory: box")
		proxy.Set()
		d = d.serve()
		runsOn("a shutdown that the store refused")
	}

	proxy.ResetCounts()
	proxy.Set(testenv.Fault{Path: "heads/_vm.", Down: true})
	must(0, d.process.Process.Signal(syscall.SIGTERM))
	testenv.Eventually(t, "the pause waits for the store", func() bool {
		return strings.Contains(d.log.String(), "pausing all sandboxes") && proxy.Count("", "heads/_vm.") > 0
	})
	equal(t, "the daemon's exit status", d.signal(syscall.SIGTERM), 1)
	proxy.Set()
	d = d.serve()
	runsOn("a shutdown that was given up")

	path := d.vmFiles("run")[0]
	mark := must(os.ReadFile(path))
	for _, damaged := range [][]byte{nil, mark[:len(mark)-3]} {
		d.signal(syscall.SIGKILL)
		must(0, os.WriteFile(path, damaged, 0o600))
		d = d.serve()
		runsOn(fmt.Sprintf("a run file of %q", damaged))
	}

	d.signal(syscall.SIGKILL)
	objects := proxy.Env.Open(t)
	record, _, err := objects.Get(t.Context(), boxRecord, objstore.Range{})
	must(objects.Put(t.Context(), boxRecord, must(record, err)[:len(record)/2], objstore.Condition{}))
	d = d.serve()
	equal(t, "in a listing", d.state("box"), client.Unreadable)
	must(objects.Put(t.Context(), boxRecord, bytes.Replace(record, []byte(`"driver":"`), []byte(`"driver":"not-`), 1), objstore.Condition{}))
	testenv.Eventually(t, "a VM of another driver is left alone", func() bool { return strings.Contains(d.fails(1, "start", "box"), "--driver not-") })
	must(objects.Put(t.Context(), boxRecord, record, objstore.Condition{}))
	d.reaches("box", client.Running)
	runsOn("a damaged record")
}

func TestALiveLeaseIsRespectedInEveryState(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t))
	objects := d.env.Open(t)
	for state, commands := range map[client.State][]string{
		client.Lost: {"start", "rm"}, client.Stopped: {"start", "stop", "rm"},
		client.Paused: {"resume", "resume --cold", "resume --check", "stop", "kill", "rm"},
	} {
		record := fmt.Sprintf(`{"format":1,"name":"box","id":"0123456789abcdef","image":"busybox:host","state":%q,"saved":"s",`+
			`"lease":{"host":"other","home":"other","expires":%q}}`, state, time.Now().Add(time.Hour).Format(time.RFC3339))
		must(objects.Put(t.Context(), boxRecord, []byte(record), objstore.Condition{}))
		for _, command := range commands {
			contains(t, d.fails(1, append(strings.Fields(command), "box")...), `on host "other"`)
			now, _, err := objects.Get(t.Context(), boxRecord, objstore.Range{})
			equal(t, "the record after "+command, string(must(now, err)), record)
		}
	}
}

// onSmallDisk returns a daemon whose state directory is a disk of 400 MiB.
func onSmallDisk(t *testing.T, flags ...string) *daemon {
	testenv.RequireVM(t)
	testenv.RequireRoot(t) // to mount the disk
	small := t.TempDir()
	must(0, syscall.Mount("small", small, "tmpfs", 0, "size=400m"))
	t.Cleanup(func() { _ = syscall.Unmount(small, syscall.MNT_DETACH) })
	s := newShell(t, testenv.Dir(t), "WSFS_STATE_DIR="+small)
	s.stateDir = small
	t.Cleanup(must(testenv.WatchMonitors(small)))
	return s.serve(flags...)
}

// fillDisk takes what is free of the state directory's disk, until free is called. It first waits
// for the daemon to have nothing that it would give back, in a cache or a journal.
func (d *daemon) fillDisk() (free func()) {
	d.sh("box", "sync") // or the guest would wait for room for what its start wrote
	file := must(os.Create(d.stateDir + "/filler"))
	defer file.Close()
	var filled int64
	testenv.Eventually(d.t, "a disk that stays full", func() bool {
		_ = os.RemoveAll(d.stateDir + "/cache") // the daemon may be adding to it
		if d.journalBytes() > 1<<20 {
			return false
		}
		before := filled
		for step := int64(1 << 20); step >= 4096; step /= 16 {
			for syscall.Fallocate(int(file.Fd()), 0, filled, step) == nil {
				filled += step
			}
		}
		return filled == before
	})
	return func() { must(0, os.Remove(file.Name())) }
}

// journalBytes returns the size of the journals in the state directory.
func (d *daemon) journalBytes() (bytes int64) {
	_ = filepath.WalkDir(d.stateDir, func(path string, e fs.DirEntry, err error) error {
		if err == nil && strings.Contains(path, "/journal-") {
			if info, err := e.Info(); err == nil {
				bytes += info.Size()
			}
		}
		return nil
	})
	return bytes
}

const touchNewMemory = "dd if=/dev/zero of=/dev/null bs=64M count=1 2>/dev/null; echo lives"

func TestAFullStateDiskKillsNoVM(t *testing.T) {
	t.Parallel()
	d := onSmallDisk(t)
	d.create("box")
	free := d.fillDisk()
	equal(t, "a guest that touches new memory", d.sh("box", touchNewMemory), "lives\n")
	contains(t, d.snapd("status", "box"), "the disk of the state directory "+d.stateDir, "is full")
	contains(t, d.fails(1, "pause", "box"), "runs on", d.stateDir, "is full")

	// A write to the root disk waits for room.
	job := d.detach("box", "sleep 1; data() { for i in 1 2 3 4 5 6; do cat /bin/busybox; done; }; data > /root/file; sync /root/file; "+
		"echo 3 > /proc/sys/vm/drop_caches; [ \"$(data | md5sum)\" = \"$(md5sum < /root/file)\" ] && echo written")
	time.Sleep(4 * time.Second)
	free()
	equal(t, "the file", d.snapd("attach", "box", job), "written\n")
}

func TestAFullStateDiskKillsNoVMOnWholeFiles(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	d := onSmallDisk(t, "--whole-files")
	must(0, os.MkdirAll(d.stateDir+"/cache", 0o700))
	must(0, os.WriteFile(d.stateDir+"/cache/block", make([]byte, 200<<20), 0o600))
	d.create("box") // which fits only without the cache
	contains(t, d.fails(1, "create", "second", "--memory", "256"), d.stateDir, "no room for")
	d.fillDisk()
	equal(t, "a guest that touches new memory", d.sh("box", touchNewMemory), "lives\n")
}

func TestWhatAnEndedVMLeftIsKept(t *testing.T) {
	t.Parallel()
	const id, run = "00000000000000aa", "0123456789abcdef"
	boot := strings.TrimSpace(string(must(os.ReadFile("/proc/sys/kernel/random/boot_id"))))
	running := func(left time.Duration) string {
		return fmt.Sprintf(`"id":%q,"state":"running","run":%q,"lease":{"host":"old","home":"HOME@old","expires":%q}`,
			id, run, time.Now().Add(left).Format(time.RFC3339))
	}
	for name, c := range map[string]struct {
		mark, record string
		diskIn       string // the ID of the sandbox that the store gets the disk for
	}{
		"the host has restarted":   {"earlier box " + run, running(-time.Hour), id},
		"the host has a new name":  {boot + " box " + run, running(time.Hour), id},
		"the mark is damaged":      {"\x00\x00", running(-time.Hour), id},
		"it was started elsewhere": {boot + " box " + run, `"id":"` + id + `","state":"paused","saved":"there"`, run},
		"it was paused here":       {boot + " box " + run, `"id":"` + id + `","state":"paused","saved":"here"`, ""},
		"it was removed":           {boot + " box " + run, `"state":"removed"`, ""},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, s := t.Context(), newShell(t, testenv.S3(t))
			volumes := must(volume.OpenStore(ctx, volume.Config{Store: s.env.Config, StateDir: s.stateDir}))
			defer volumes.Close()
			files := must(vfs.Open(ctx, volumes, "work", vfs.Options{Options: volume.Options{Create: true, CommitInterval: time.Hour}}))
			must(files.Create(ctx, vfs.RootIno, "uncommitted", vfs.Inode{Mode: syscall.S_IFREG | 0o644}))
			files.Writer().Abandon()

			record := `{"format":1,"name":"box","workspace":"work","mounts":[{"source":"s3://no-such-bucket","path":"/data"}],` + c.record + "}"
			must(s.env.Open(t).Put(ctx, boxRecord, []byte(record), objstore.Condition{}))
			dir := filepath.Join(s.stateDir, "vms", volumes.ID(), "default", id)
			must(0, os.MkdirAll(dir+"/mount0", 0o700))
			for name, text := range map[string]string{
				"../daemon": "HOME", "run": c.mark, "disk.ext4": "newest", "image.ext4": "image", "vm.json": `{"id":"here"}`,
				"mount0/1": "half", "mount0/1.url": "s3://no-such-bucket/half",
			} {
				must(0, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
			}

			s.serve()
			newShell(t, s.env).wsfs("cat", "work", "uncommitted")
			testenv.Eventually(t, "the directory is cleared", func() bool { return len(s.vmFiles("*")) == 0 })
			kept := must(filepath.Glob(s.stateDir + "/unpublished/box-*/1"))
			equal(t, "the half-written file is kept, unless the pause has stored it", len(kept) == 1, name != "it was paused here")
			if c.diskIn != "" {
				equal(t, "the stored disk", s.storedFile(volume.InternalName("vm", c.diskIn), "disk.ext4"), "newest")
			} else {
				equal(t, "workspaces", s.liveWorkspaces(), 1)
			}
		})
	}
}
