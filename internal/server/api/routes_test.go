package api

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/client"
	"wsfs/internal/testenv/fleet"
	"wsfs/internal/testenv/registry"
)

// Every call here is made once to the daemon that holds the sandbox, and once to another. Ports
// and the registry are real sockets, so this runs outside a bubble.
func TestEveryRoute(t *testing.T) {
	for name, forwarded := range map[string]bool{"at the holder": false, "at another daemon": true} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(fleet.New(t))
			holder := c.startWith("a", "private_networks: [127.0.0.0/8]\nports: {domain: localhost}", "default")
			n, nodes := holder, []*node{holder}
			if forwarded {
				n = c.startWith("b", "ports: {domain: localhost}", "default")
				nodes = append(nodes, n)
			}
			holder.create()
			for _, use := range []func(*cluster, *node){useJobs, useTerminal, useWatching, useStreams, useFiles, usePorts, useTunnels, useArchives, useWorkspaces, useHistory, useCheckpoints, useBuilds, useLifecycle} {
				use(c, n)
			}
			useImages(c, holder)
			useSecrets(c, n)
			useSessions(c, n)
			if !forwarded { // metrics belong to a process, which has only one daemon outside tests
				c.want(n.call("GET /v1/metrics", ""), http.StatusOK, "snapd_running_sandboxes 1")
			}
			useOperatorRoutes(c, holder)

			succeeded := map[string]bool{"health": true, "metrics": true} // which are not audited
			for _, each := range nodes {
				for _, entry := range each.daemon.Audited("") {
					succeeded[entry.Action] = succeeded[entry.Action] || entry.Outcome == "ok"
				}
			}
			var description struct {
				Paths map[string]map[string]struct{ OperationID string }
			}
			c.Check(json.Unmarshal([]byte(n.call("GET /openapi.json", "").body), &description))
			c.Equal(description.Paths["/v1/health"]["get"].OperationID, "health")
			for path, methods := range description.Paths {
				for method, op := range methods {
					if !succeeded[op.OperationID] {
						t.Errorf("%s %s was not called", method, path)
					}
				}
			}
		})
	}
}

func useJobs(c *cluster, n *node) {
	result := must(n.Run(ctx, "box", client.Command{Script: "cat; warn 12345678; exit 3", Input: []byte("in"), MaxOutputBytes: 4}))
	c.Equal([]any{string(result.Stdout), string(result.Stderr), result.Truncated, result.ExitCode}, []any{"in", "1234", true, 3})

	var out bytes.Buffer
	input := strings.Repeat("x", 300_000)
	c.Equal(must(n.Exec(ctx, "box", client.Command{Argv: []string{"cat"}}, client.Streams{Stdin: strings.NewReader(input), Stdout: &out})).Done, true)
	c.Equal(out.String() == input, true)

	job := must(n.Detach(ctx, "box", client.Command{Argv: []string{"cat"}, Stdin: true}))
	c.Check(n.WriteStdin(ctx, "box", job.ID, strings.NewReader("one\ntwo\n"), false))
	c.Equal(string(must(n.ReadOutput(ctx, "box", job.ID, 4, 0, time.Minute)).Stdout), "two\n")
	c.Check(n.Signal(ctx, "box", job.ID, int(syscall.SIGTERM)))
	c.Equal(must(n.Wait(ctx, "box", job.ID)).ExitCode, 143)
	out.Reset()
	must(n.Attach(ctx, "box", job.ID, client.Streams{Stdout: &out}))
	c.Check(n.Logs(ctx, "box", client.LogOptions{Tail: new(1)}, func(e client.Event) error { return errorOf(out.Write(e.Data)) }))
	c.Equal(out.String(), "one\ntwo\ntwo\n")
	c.Equal(len(must(n.Jobs(ctx, "box"))), 3)
}

func useTerminal(c *cluster, n *node) {
	job := must(n.Detach(ctx, "box", client.Command{Script: "read line; size; echo $line; exit 7", Terminal: &client.TerminalSize{}}))
	c.Check(n.Resize(ctx, "box", job.ID, client.TerminalSize{Rows: 5, Cols: 6}))
	var out bytes.Buffer
	job = must(n.AttachTerminal(ctx, "box", job.ID, client.Streams{Stdin: strings.NewReader("typed\n"), Stdout: &out}, nil))
	c.Equal([]any{out.String(), job.ExitCode}, []any{"5 6\r\ntyped\r\n", 7})
}

func useWatching(c *cluster, n *node) {
	c.Equal(must(n.Stats(ctx, "box")).MemoryLimitBytes, int64(512<<20))
	c.Equal(must(n.CheckHealth(ctx, "box", time.Minute)).Healthy, true)
	c.Equal(must(n.Console(ctx, "box")).Text, "")
	c.Equal(must(n.Sandbox(ctx, "box")).Host, "a")
	c.Equal([]int{len(must(n.Sandboxes(ctx, "team=red"))), len(must(n.Sandboxes(ctx, "team=blue")))}, []int{1, 0})
}

func useFiles(c *cluster, n *node) {
	box := n.Files("box", "")
	const odd = "a;b &\xff"
	content := strings.Repeat("0123456789", 60_000)
	c.Check(box.Mkdir(ctx, "/tmp/dir", client.MkdirOptions{Mode: new(uint32(0o700))}))
	c.Equal(must(box.Stat(ctx, "/tmp/dir", client.StatOptions{})).Mode, uint32(0o700))
	c.Equal(must(box.Write(ctx, odd, strings.NewReader(content), client.WriteFileOptions{})).Name, odd)
	c.Equal(n.readFile(odd) == content, true)
	c.want(n.call("GET /v1/sandboxes/box/files?path=a;b+%26%ff&offset=3&length=2", ""), http.StatusOK, "34")
	c.Check(box.Remove(ctx, odd))

	must(box.Unpack(ctx, c.Tar(files{"a": "1", "sub/b": ""}), "/tmp/dir", ""))
	var names []string
	for entry, err := range box.List(ctx, "/tmp/dir") {
		names = append(names, must(entry, err).Name)
	}
	c.Equal(names, []string{"a", "sub"})
	c.Equal(n.readFile("/tmp/dir/sub/b"), "")
	c.Equal(c.Untar(read(func(w io.Writer) error { return errorOf(box.Pack(ctx, w, "/tmp/dir", "")) })), files{"a": "1", "sub/b": ""})
	c.Check(box.RemoveTree(ctx, "/tmp/dir"))
}

func usePorts(c *cluster, n *node) {
	port := must(n.Expose(ctx, "box", 80, client.PortSpec{TTLSeconds: 60}))
	c.Equal([]any{port.GuestPort, port.Token != ""}, []any{80, true})
	listed := must(n.Ports(ctx, "box"))
	c.Equal([]any{len(listed), listed[0].Port, listed[0].Token}, []any{1, port.Port, ""})
	c.Equal(must(n.Expose(ctx, "box", 80, client.PortSpec{Public: true})).Public, true)
	c.Check(n.Unexpose(ctx, "box", 80))
	c.Equal(must(n.ExposeAll(ctx, "box", client.PortSpec{})).GuestPort, 0)
	c.Check(n.UnexposeAll(ctx, "box"))
	c.Equal(len(must(n.Ports(ctx, "box"))), 0)
}

func useArchives(c *cluster, n *node) {
	for name, tree := range map[string]client.Tree{"sandbox": client.OfSandbox("box"), "workspace": client.OfWorkspace("work")} {
		url := "s3://bucket/archives/" + name + ".tar.gz"
		c.Equal(must(n.Hydrate(ctx, tree, c.Tar(files{"from": name, "skipped": ""}), client.HydrateOptions{Owner: "0:0"})).Files, int64(2))
		c.Equal(n.sh("cat from; write guest 1"), name)
		c.Equal(n.persisted(tree), files{"from": name, "skipped": "", "guest": "1\n"})
		must(n.PersistTo(ctx, tree, url, client.PersistOptions{Exclude: []string{"skip*"}}))
		n.sh("rm from")
		must(n.HydrateFrom(ctx, tree, url, client.HydrateOptions{}))
		c.Equal(n.sh("ls"), "from\nguest\n")
	}
}

func useWorkspaces(c *cluster, n *node) {
	c.Equal(must(n.Snapshot(ctx, "work", "s", labels)).Labels, labels)
	snapshots := must(n.Snapshots(ctx, "work"))
	c.Equal(snapshots[len(snapshots)-1].Name, "s")
	n.sh("write new 2")
	c.Check(n.Fork(ctx, "work", "branch"))
	changes := must(n.Diff(ctx, "work@s", "branch"))
	c.Equal(changes[len(changes)-1].Path, "new")
	var patch string
	for change, err := range n.Compare(ctx, "work@s", "branch", client.DiffOptions{Patch: true, Paths: []string{"new", "guest"}, Exclude: []string{"a,new"}}) {
		c.Check(err)
		patch += change.Patch
	}
	c.Equal(patch, "diff --git a/new b/new\nnew file mode 100644\n--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+2\n")
	c.want(n.call("GET /v1/workspaces/work/diff?to=branch&path=typo", ""), http.StatusNotFound, "matches nothing")
	c.want(n.call("GET /v1/workspaces/work/diff?to=branch&path=", ""), http.StatusBadRequest, "a path is empty")
	c.Equal(len(must(n.Snapshots(ctx, "work", "new"))), 0)
	must(n.Restore(ctx, "work", "s"))
	c.Equal(n.sh("ls"), "from\nguest\n")
	must(n.Merge(ctx, "branch", "work", client.MergeOptions{DryRun: true}))
	c.Equal(must(n.RestorePaths(ctx, "work", "s", []string{"from"})).Kept, "")
	c.Check(n.RemoveAncestors(ctx, "branch"))
	c.Equal(len(must(n.ReadDir(ctx, "branch", ""))), 3)
	c.want(n.call("GET /v1/workspaces/branch/files?skip=1&limit=1", ""), http.StatusOK, `[{"name":"guest"`)
	c.Equal(read(func(w io.Writer) error { return n.ReadFile(ctx, "branch", "new", w) }).String(), "2\n")

	c.Equal(must(n.Export(ctx, "branch", "s3://bucket/plain", client.TransferOptions{})).Copied.Count, int64(3))
	c.Equal(c.Bucket.Objects("plain/new"), files{"plain/new": "2\n"})
	must(n.Import(ctx, "work", "s3://bucket/plain", client.TransferOptions{Path: "imported"}))
	c.Equal(n.sh("cat imported/new"), "2\n")

	c.Check(n.RemoveWorkspace(ctx, "branch"))
	workspaces := must(n.Workspaces(ctx))
	c.Equal(len(workspaces), 1)
	c.Contains(workspaces[0].HeldBy, "sandbox box")
	c.Equal(must(n.Usage(ctx, "work")).Owners[0].Bytes > 0, true)
	c.Equal(must(n.GC(ctx, client.GCOptions{DryRun: true, GraceSeconds: new(3600.0)})).LiveBytes > 0, true)
}

func useLifecycle(c *cluster, n *node) {
	c.Equal(must(n.ForkSandbox(ctx, "box", client.ForkSpec{Name: "copy"})).Host, "a")
	c.Equal(must(n.Delete(ctx, "copy", client.DeleteOptions{})).Notices, []string(nil))
	updated := must(n.Update(ctx, "box", client.Update{Egress: []string{}, TTLSeconds: new(3600.0), Hardware: client.Hardware{CPUs: 2}}))
	c.Equal([]any{updated.Host, updated.TTLSeconds, updated.Pending}, []any{"a", 3600.0, client.Hardware{CPUs: 2}})
	c.Equal(must(n.Pause(ctx, "box")).State, client.Paused)
	c.Check(n.CheckResume(ctx, "box"))
	c.Equal(must(n.Resume(ctx, "box")).State, client.Running)
	job := must(n.Detach(ctx, "box", client.Command{Script: "sleep 1000"}))
	must(n.Pause(ctx, "box"))
	c.Equal(must(n.ResumeCold(ctx, "box")).State, client.Running)
	c.Equal(must(n.WaitFor(ctx, "box", job.ID, 0)).Interrupted, true)
	c.Equal(must(n.Stop(ctx, "box")).State, client.Stopped)
	c.Equal(must(n.Start(ctx, "box")).State, client.Running)
	c.Equal(must(n.Kill(ctx, "box")).State, client.Stopped)
}

func useImages(c *cluster, n *node) {
	server := registry.Start(nil)
	defer server.Close()
	name := must(server.Push("app:1", must(registry.Image(v1.Config{Env: []string{"FROM=registry"}}, c.Tar(files{"a": ""}).Bytes()))))
	must(n.Create(ctx, client.Spec{Name: "pulled", Image: name}))
	c.Equal(string(must(n.Run(ctx, "pulled", client.Command{Script: "echo $FROM"})).Stdout), "registry\n")
	c.Equal(must(n.PullImage(ctx, name)).Name, name)
	loaded := must(n.LoadImages(ctx, c.ImageArchive("loaded:1", v1.Config{}), ""))
	c.Check(n.RemoveImage(ctx, name))
	c.Equal(must(n.Images(ctx)), loaded)
}

func useOperatorRoutes(c *cluster, n *node) {
	c.Equal(must(n.Drain(ctx)), client.Drained{Host: "a", Paused: []client.DrainedSandbox{{Namespace: "default", Name: "pulled"}}})
	c.Equal(must(n.Health(ctx)), client.Health{Host: "a", Draining: true})
	c.want(n.call("GET /healthz", ""), http.StatusOK)
	c.want(n.call("GET /readyz", ""), http.StatusServiceUnavailable, "drained")
	c.Check(n.Undrain(ctx))
	c.want(n.call("GET /readyz", ""), http.StatusOK)
}
