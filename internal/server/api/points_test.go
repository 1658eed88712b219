package api

import (
	"io"
	"iter"
	"net/http"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/workspace/vfs"
)

// filesAt returns the files in the root of box's workspace, as in "a=1 b=2".
func (n *node) filesAt(point string) string {
	box := n.History("box")
	var found []string
	for _, f := range must(box.ReadDir(ctx, point, "/")) {
		content := read(func(w io.Writer) error { return box.ReadFile(ctx, point, f.Name, w, 0) })
		found = append(found, f.Name+"="+strings.TrimSpace(content.String()))
	}
	return strings.Join(found, " ")
}

func TestEveryKindOfPointCanBeReadComparedAndRestored(t *testing.T) {
	for _, mode := range []client.WorkspaceMode{client.FUSE, client.Bridge} {
		inCluster(t, func(c *cluster) {
			a, front := c.start("a"), c.start("b")
			box := front.History("box")
			must(a.Create(ctx, client.Spec{Name: "box", WorkspaceMode: mode, TrackJobs: true}))
			must(a.Create(ctx, client.Spec{Name: "other"}))
			must(a.Run(ctx, "other", client.Command{Script: "write b 8; write a 9"}))
			must(a.CreateCheckpoint(ctx, "other", client.CheckpointSpec{Name: "foreign", Cold: true}))
			a.sh("write a 1; write b 1")
			must(box.Snapshot(ctx, "s", nil))
			a.sh("write a 2")
			must(a.CreateCheckpoint(ctx, "box", client.CheckpointSpec{Name: "own"}))
			a.sh("write a 3")
			job := must(a.Run(ctx, "box", client.Command{Script: "write a 4; rm b"})).ID
			a.sh("write a 5")

			for _, paused := range []bool{false, true} {
				if paused {
					must(a.Pause(ctx, "box"))
				}
				c.Equal([]string{front.filesAt(""), front.filesAt(client.Created)}, []string{"a=5", ""})
				for point, want := range map[string]string{
					"s": "a=1 b=1", "checkpoint:own": "a=2 b=1", "before-job:" + job: "a=3 b=1", "after-job:" + job: "a=4", "checkpoint:foreign": "a=9 b=8",
				} {
					a := want[2:3]
					c.Equal(front.filesAt(point), want)
					c.Contains(must(patchOf(box, client.DiffSpec{From: point})), "-"+a+"\n+5\n")
					c.Contains(must(patchOf(box, client.DiffSpec{To: "box@" + point})), "-5\n+"+a+"\n")
					kept := must(box.Restore(ctx, client.RestoreSpec{Snapshot: point, Paths: []string{"a"}})).Kept
					c.Equal(front.filesAt(""), "a="+a)
					must(box.Restore(ctx, client.RestoreSpec{Snapshot: point}))
					c.Equal(front.filesAt(""), want)
					if !paused {
						c.Equal(front.sh("cat a"), a+"\n")
					}
					must(box.Restore(ctx, client.RestoreSpec{Snapshot: kept}))
				}
			}

			// What was restored outlives its checkpoint.
			must(box.Restore(ctx, client.RestoreSpec{Snapshot: "checkpoint:foreign"}))
			c.Check(a.RemoveCheckpoint(ctx, "foreign"))
			c.Check(a.Remove(ctx, "other"))
			for range 2 {
				must(a.GC(ctx, client.GCOptions{GraceSeconds: new(0.0)}))
			}
			c.Equal(must(front.Sandbox(ctx, "box")).State, client.Paused)
			must(front.Resume(ctx, "box"))
			c.Equal(front.sh("cat a b"), "9\n8\n")
		})
	}
}

func TestAPointThatCannotBeReadSaysWhy(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		must(a.Create(ctx, client.Spec{Name: "box", TrackJobs: true}))
		must(b.Create(ctx, client.Spec{Name: "far", TrackJobs: true}))
		must(a.Create(ctx, client.Spec{Name: "bucket", Workspace: "s3://bucket/data"}))
		must(a.CreateCheckpoint(ctx, "bucket", client.CheckpointSpec{Name: "plain", Cold: true}))
		must(a.Create(ctx, client.Spec{Name: "bridged", WorkspaceMode: client.Bridge}))
		must(a.Run(ctx, "bridged", client.Command{Script: "write a 1; sync"}))
		must(a.Kill(ctx, "bridged"))
		must(a.CreateCheckpoint(ctx, "bridged", client.CheckpointSpec{Name: "killed", Cold: true}))
		running := must(a.Detach(ctx, "box", client.Command{Script: "sleep 1000"})).ID
		for point, want := range map[string]answer{
			"typo":                 {http.StatusNotFound, "snapshot box@typo"},
			"job:1":                {http.StatusBadRequest, "before-job:ID"},
			"before-job:":          {http.StatusBadRequest, "before-job:ID"},
			"before-job:1":         {http.StatusNotFound, "no job"},
			"after-job:" + running: {http.StatusNotFound, "not recorded yet"},
			"checkpoint:":          {http.StatusBadRequest, "checkpoint name"},
			"checkpoint:typo":      {http.StatusNotFound, "checkpoint typo"},
			"checkpoint:plain":     {http.StatusBadRequest, "bucket mount"},
			"checkpoint:killed":    {http.StatusConflict, "writes that its workspace lacks"},
		} {
			for _, request := range []string{"history/files?at=", "history/content?path=a&at=", "diff?from=", "diff?to=box@"} {
				c.want(b.call("GET /v1/sandboxes/box/"+request+point, ""), want.status, want.body)
			}
			c.want(b.call("POST /v1/sandboxes/box/restore", `{"snapshot": "`+point+`"}`), want.status, want.body)
		}
		c.want(a.call("GET /v1/sandboxes/box/history/content?at=created&path=typo", ""), http.StatusNotFound, "in box@created")
		c.want(a.call("POST /v1/sandboxes/box/merge", `{"from": "box@before-job:`+running+`"}`), http.StatusBadRequest, "a merge takes")

		far := "far@after-job:" + must(b.Run(ctx, "far", client.Command{Script: "write a 1"})).ID
		c.want(a.call("GET /v1/sandboxes/box/diff?from=created&to="+far, ""), http.StatusOK, `"path":"a"`)
		c.want(b.call("GET /v1/sandboxes/box/diff?to="+far, ""), http.StatusBadRequest, "different daemons")
	})
}

func TestLimitsOfListingsContentsAndDiffs(t *testing.T) {
	inCluster(t, func(c *cluster) {
		n := c.start("a")
		n.create()
		box := n.History("box")
		must(box.Snapshot(ctx, "empty", nil))
		n.sh("write a 12345; write b 2; write c 3")
		must(n.Files("box", "").Write(ctx, "d", strings.NewReader(""), client.WriteFileOptions{}))
		for _, tree := range []string{"GET /v1/workspaces/work", "GET /v1/sandboxes/box/history"} {
			c.want(n.call(tree+"/files?skip=1&limit=1", ""), http.StatusOK, `[{"name":"b"`)
			for query, want := range map[string]string{"a&limit=2": "12", "a&limit=6": "12345\n", "/a&limit=7": "12345\n", "d&limit=1": ""} {
				c.Equal(n.call(tree+"/content?path="+query, ""), answer{http.StatusOK, want})
			}
		}
		for _, opts := range []client.DiffOptions{{Limit: 2}, {Limit: 2, Patch: true}} {
			for _, changes := range []iter.Seq2[client.Change, error]{
				box.Diff(ctx, client.DiffSpec{DiffOptions: opts}), n.Compare(ctx, "work@empty", "work", opts),
			} {
				count := 0
				for _, err := range changes {
					c.Check(err)
					count++
				}
				c.Equal(count, 2)
			}
		}
	})
}

func TestBothPathsOfARenamedFileGiveItsPatch(t *testing.T) {
	inCluster(t, func(c *cluster) {
		n := c.start("a")
		n.create()
		n.sh("mkdir from; mkdir to; write from/old 1; write other 1")
		must(n.History("box").Snapshot(ctx, "s", nil))
		n.sh("append from/old 2; write other 2")
		must(n.Stop(ctx, "box"))
		work := must(vfs.Open(ctx, n.daemon.Store, "work", vfs.Options{}))
		must(work.Rename(ctx, must(work.Resolve(ctx, "/from")).Ino, "old", must(work.Resolve(ctx, "/to")).Ino, "new", 0))
		c.Check(work.Close(ctx))
		patch := must(patchOf(n.History("box"), client.DiffSpec{From: "s", DiffOptions: client.DiffOptions{Paths: []string{"from/old", "to/new"}}}))
		c.Contains(patch, "rename from from/old\nrename to to/new\n", " 1\n+2\n")
		c.Equal(strings.Count(patch, "diff --git"), 1)
	})
}

func TestForksNameTheirSource(t *testing.T) {
	inCluster(t, func(c *cluster) {
		n := c.start("a")
		forks := func(name string, labels ...string) (names []string) {
			for _, s := range must(n.Forks(ctx, name, labels...)) {
				names = append(names, s.ForkedFrom+">"+s.Name)
			}
			return names
		}
		n.create()
		must(n.Pause(ctx, "box"))
		c.Equal(must(n.ForkSandbox(ctx, "box", client.ForkSpec{Name: "child"})).ForkedFrom, "box")
		must(n.ForkSandbox(ctx, "child", client.ForkSpec{Name: "grandchild"}))
		must(n.CreateCheckpoint(ctx, "child", client.CheckpointSpec{Name: "base"}))
		c.Equal(must(n.Create(ctx, client.Spec{Name: "started", From: "base"})).ForkedFrom, "")
		c.Equal([][]string{forks("box"), forks("child"), forks("box", "team=blue"), forks("nobody")}, [][]string{{"box>child"}, {"child>grandchild"}, nil, nil})

		c.Check(n.Remove(ctx, "box"))
		c.Equal(len(forks("box")), 0)
		n.create()
		c.Equal([]any{len(forks("box")), must(n.Sandbox(ctx, "child")).ForkedFrom}, []any{0, "box"})
	})
}
