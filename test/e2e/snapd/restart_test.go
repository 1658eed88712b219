package snapd_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

// restart kills the daemon, and starts another on its state directory.
func (d *daemon) restart(flags ...string) *daemon {
	d.t.Helper()
	d.signal(syscall.SIGKILL)
	return d.serve(flags...)
}

// unpackAgain fails on any call that ran twice or not at all: tar -k and mkdir on
// a name that exists, mv and rm on one that is gone. It holds a file without a
// name open, and another that is half written to a bucket.
const unpackAgain = `
echo unlinked > open; exec 3< open; rm open
{ echo begun; until [ -e /tmp/stop ]; do
	rm -rf tree; mkdir new; tar -kxf /tmp/tree.tar -C new; mv new tree; echo x >> rounds
done; echo ended; } | tee bucket/half >/dev/null
echo 3 > /proc/sys/vm/drop_caches; cat <&3`

func TestVMsOutliveTheirDaemon(t *testing.T) {
	t.Parallel()
	env, random := testenv.S3(t), rand.New(rand.NewPCG(1, 2))
	tree := map[string]string{}
	for i := range 120 {
		tree[fmt.Sprintf("d%d/f%d", i%9, i)] = strings.Repeat(fmt.Sprintln(i), 1+random.IntN(1+i%4*i*20))
	}
	d := newDaemon(t, env)
	d.create("box", "--workspace", "work", "--mount", env.URL("data")+":/workspace/bucket")
	d.run(tarOf(tree), "snapd", "exec", "-i", "box", "--", "sh", "-c", "cat > /tmp/tree.tar")
	job, monitors := d.detach("box", unpackAgain), fmt.Sprint(d.monitors())

	// changed returns once the daemon that runs now has made or removed a file.
	changed := func() {
		seen := map[int64]bool{}
		testenv.Eventually(t, "the guest writes", func() bool {
			if status := decode[fs.Status](d.wsfs("status", "work", "--json")); status.PID == d.process.Process.Pid {
				seen[status.Inodes] = true
			}
			return len(seen) > 1
		})
	}
	for i := range testenv.Scale(3, 10) {
		changed()
		time.Sleep(time.Duration(random.IntN(200)) * time.Millisecond)
		if d.signal(syscall.SIGKILL); i%4 == 0 {
			d.wsfs("snapshot", "work", fmt.Sprint("s", i)) // which replays the journal
		}
		d = d.serve()
	}
	changed()
	d.sh("box", "touch /tmp/stop")
	o := d.try(nil, "snapd", "attach", "box", job)
	equal(t, "the job", o, outcome{stdout: "unlinked\n"})
	equal(t, "monitors", fmt.Sprint(d.monitors()), monitors)
	equal(t, "the object", object(t, env, "data/half"), "begun\nended\n")
	stored := filesOf(d.wsfs("persist", "work", "-", "--compression", "none"))
	for name, want := range tree {
		equal(t, name, stored["tree/"+name], want)
	}
	equal(t, "files", len(stored), len(tree)+1)

	// The kill comes once the VM is saved, with its jobs frozen and its mounts down.
	proxy := env.Proxy(t)
	d = d.restart("--endpoint", proxy.Env.Config.Endpoint)
	d.sh("box", "echo running > /tmp/memory")
	proxy.Set(testenv.Fault{Method: "PUT", Path: "heads/_vm.", Latency: 2 * time.Second})
	must(0, d.command("snapd", "pause", "box").Start())
	testenv.Eventually(t, "the VM is saved", func() bool { return len(d.vmFiles("vm.json")) > 0 })
	proxy.Set(testenv.Fault{Method: "PUT", Latency: patience})
	d = d.restart()
	equal(t, "after a pause that was cut short", d.sh("box", "cat /tmp/memory bucket/half"), "running\nbegun\nended\n")
	equal(t, "its snapshot is left", strings.Contains(d.wsfs("log", "work"), "pause"), false)

	// Another writer leaves the guest's kernel with caches that are wrong.
	d.sh("box", "echo acknowledged > last")
	d.signal(syscall.SIGKILL)
	d.run(tarOf(map[string]string{"foreign": "x"}), "wsfs", "hydrate", "--merge", "work", "-")
	d = d.serve()
	testenv.Eventually(t, "it is lost", func() bool { return d.state("box") == client.Lost })
	contains(t, d.snapd("status", "box"), "could not be adopted", "another writer")
	equal(t, "monitors", len(d.monitors()), 0)
	equal(t, "its last write", d.wsfs("cat", "work", "last"), "acknowledged\n")
	d.wsfs("fsck", "--data")
}

func TestAnUpgradeKeepsTheVMs(t *testing.T) {
	testenv.RequireVM(t)
	t.Parallel()
	dir := t.TempDir()
	program, config := filepath.Join(dir, "snapd"), filepath.Join(dir, "config.yaml")
	install := func(script string) {
		must(0, os.WriteFile(program+".new", []byte("#!/bin/bash\n"+script), 0o755))
		must(0, os.Rename(program+".new", program))
	}
	release := func(name string) string {
		return fmt.Sprintf(`RELEASE=%s exec -a "$0" %q "$@"`, name, testenv.Binary(t, "snapd"))
	}
	install(release("old"))
	must(0, os.WriteFile(config, []byte("namespaces: {default: {}}"), 0o600))
	s := newShell(t, testenv.Dir(t))
	cmd := s.command("snapd", "serve", "--json", "--listen", "127.0.0.1:0", "--config", config)
	cmd.Path, cmd.Args[0] = program, program
	d := s.start(cmd)
	upgrade := func(to string) {
		install(release(to))
		must(0, d.process.Process.Signal(syscall.SIGUSR2))
		d.awaitURL()
		contains(t, string(must(os.ReadFile(fmt.Sprintf("/proc/%d/environ", d.process.Process.Pid)))), "RELEASE="+to)
	}
	d.create("box", "--workspace", "work", "--workspace-mode", "bridge")
	job := d.detach("box", "echo before > file; until [ -e /tmp/stop ]; do sleep 0.2; done; echo after")
	d.await("box", "[ -s file ]")
	monitor := d.monitors()[0]

	install("exit 3")
	must(0, d.process.Process.Signal(syscall.SIGUSR2))
	testenv.Eventually(t, "a broken program is refused", func() bool { return strings.Contains(d.log.String(), "this daemon goes on") })
	upgrade("new")
	d.sh("box", "touch /tmp/stop")
	equal(t, "the job's output", d.snapd("attach", "box", job), "after\n")
	equal(t, "the workspace", d.wsfs("cat", "work", "file"), "before\n")

	must(0, os.WriteFile(config, []byte("namespaces: {default: {caps: {memory: 128M}}}"), 0o600))
	upgrade("strict")
	testenv.Eventually(t, "what the policy now forbids is paused", func() bool { return d.state("box") == client.Paused })
	testenv.Eventually(t, "its monitor is reaped", func() bool { return syscall.Kill(monitor, 0) != nil })
}

func TestAReaderWaitsForTheDaemonOfABridgedVM(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	s := newShell(t, testenv.Dir(t))
	serve := func() *daemon { return s.start(s.command("snapd", "serve", "--json", "--listen", "127.0.0.1:0")) }
	d := serve()
	d.create("box", "--workspace", "work", "--workspace-mode", "bridge")
	d.sh("box", "echo unpersisted > file")
	d.signal(syscall.SIGKILL)
	contains(t, d.wsfs("status", "work"), "lives on")
	read := make(chan outcome)
	go func() { read <- s.try(nil, "wsfs", "cat", "work", "file") }()
	d = serve()
	equal(t, "the file", (<-read).stdout, "unpersisted\n")
	d.mirrorsRandomWork("box", "work", 1)
	d.snapd("pause", "box")
	equal(t, "the file of a paused sandbox", d.wsfs("cat", "work", "file"), "unpersisted\n")
}

func TestAStopDuringAnUpgradeIsNotForgotten(t *testing.T) {
	t.Parallel()
	proxy := testenv.S3(t).Proxy(t)
	d := newDaemon(t, proxy.Env)
	// The upgrade waits for this change, which waits for the store.
	proxy.Set(testenv.Fault{Path: "sandboxes/box", Latency: 200 * time.Millisecond, Down: true})
	must(0, d.command("snapd", "pause", "box").Start())
	testenv.Eventually(t, "the change has begun", func() bool { return proxy.Count("", "sandboxes/box") > 0 })
	must(0, d.process.Process.Signal(syscall.SIGUSR2))
	testenv.Eventually(t, "the upgrade has begun", func() bool { return strings.Contains(d.log.String(), "starting again") })
	must(0, d.process.Process.Signal(syscall.SIGTERM))
	testenv.Eventually(t, "it stops", func() bool { return strings.Contains(d.log.String(), "pausing all sandboxes") })
	proxy.Set()
	equal(t, "the end of the daemon", d.process.Wait(), nil)
}

func TestATroubledStartKeepsTheVMs(t *testing.T) {
	t.Parallel()
	proxy := testenv.S3(t).Proxy(t)
	d := newDaemon(t, proxy.Env, "--whole-files") // so that its VM workspace is needed only for a pause
	d.create("box", "--egress", "allowed.test:443")
	monitors := fmt.Sprint(d.monitors())
	d.signal(syscall.SIGKILL)

	// The second namespace cannot be opened, when the first has adopted its VM.
	p := newPolicy(t, `namespaces: {default: {egress: ["allowed.test:443"]}, second: {}}`)
	must(0, os.WriteFile(must(filepath.Glob(d.stateDir + "/vms/*"))[0]+"/second", nil, 0o600))
	contains(t, d.fails(1, "serve", "--listen", "127.0.0.1:0", "--config", p.path("config.yaml")), "adopted a sandbox", "not a directory")
	equal(t, "monitors after a start that failed", fmt.Sprint(d.monitors()), monitors)

	// The dead daemon's last renewal arrives between the next one's read and its write.
	const key = "ns/default/sandboxes/box"
	objects := proxy.Env.Open(t)
	record, info, err := objects.Get(t.Context(), key, objstore.Range{})
	must(0, err)
	proxy.ResetCounts()
	proxy.Set(testenv.Fault{Method: "PUT", Path: "sandboxes/box", Times: 1, Latency: 500 * time.Millisecond},
		testenv.Fault{Path: "heads/_vm.", Status: http.StatusForbidden})
	var late sync.WaitGroup
	late.Go(func() {
		for proxy.Count("PUT", "sandboxes/box") == 0 && t.Context().Err() == nil {
			time.Sleep(5 * time.Millisecond)
		}
		// On a machine that is too slow for that, it comes too late to count.
		_, _ = objects.Put(t.Context(), key, append(record, ' '), objstore.Condition{ETag: info.ETag})
	})
	// That one no longer allows its egress, and cannot pause it.
	p.set("namespaces: {default: {}}")
	d = d.serve("--config", p.path("config.yaml"))
	late.Wait()
	testenv.Eventually(t, "the adoption has ended", func() bool {
		return strings.Contains(d.log.String(), "runs on without egress") || len(d.monitors()) == 0
	})
	contains(t, visit(d.expose("box", 80).URL), "nothing listens on port 80")
	equal(t, "monitors", fmt.Sprint(d.monitors()), monitors)
}

// A Kubernetes pod that replaces another finds its journals, under another host name.
func TestAJournalIsStoredOnceAnotherNamesLeaseEnds(t *testing.T) {
	testenv.RequireVM(t)
	t.Parallel()
	testenv.RequireRoot(t) // to give a process another host name
	ctx, s := t.Context(), newShell(t, testenv.Dir(t))
	serve := s.command("snapd", "serve", "--json", "--listen", "127.0.0.1:0", "--lease", "2s")
	serve.Path = testenv.Tool(t, "unshare")
	serve.Args = append([]string{"unshare", "--uts", "sh", "-ec", `echo new-pod >/proc/sys/kernel/hostname; exec "$@"`, "sh"}, serve.Args...)

	volumes := must(volume.OpenStore(ctx, volume.Config{Store: s.env.Config, StateDir: s.stateDir}))
	defer volumes.Close()
	must(s.env.Open(t).Put(ctx, "ns/default/sandboxes/box", []byte(`{"format":1,"name":"box","id":"1","workspace":"work","state":"stopped"}`), objstore.Condition{}))
	dir := filepath.Join(s.stateDir, "vms", volumes.ID(), "default", "1")
	must(0, os.MkdirAll(dir, 0o700))
	must(0, os.WriteFile(dir+"/run", []byte("earlier box 0123456789abcdef"), 0o600))
	files := must(vfs.Open(ctx, volumes, "work", vfs.Options{Options: volume.Options{Create: true, CommitInterval: time.Hour, Lease: 6 * time.Second}}))
	must(files.Create(ctx, vfs.RootIno, "uncommitted", vfs.Inode{Mode: syscall.S_IFREG | 0o644}))
	files.Writer().Abandon()

	s.start(serve)
	elsewhere := newShell(t, s.env)
	testenv.Eventually(t, "the store has the file", func() bool {
		time.Sleep(time.Second)
		return elsewhere.try(nil, "wsfs", "cat", "work", "uncommitted").status == 0
	})
}
