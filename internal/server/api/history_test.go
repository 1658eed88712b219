package api

import (
	"io"
	"net/http"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv/fleet"
)

// patchOf returns the patch of a sandbox's diff.
func patchOf(h client.History, spec client.DiffSpec) (patch string, _ error) {
	spec.Patch = true
	for change, err := range h.Diff(ctx, spec) {
		if err != nil {
			return "", err
		}
		patch += change.Patch
	}
	return patch, nil
}

func useHistory(c *cluster, n *node) {
	box := n.History("box")
	c.Equal(must(box.Snapshot(ctx, "mine", labels)).Workspace, "work")
	n.sh("write tried it")
	c.Check(box.Sync(ctx))
	c.Contains(must(patchOf(box, client.DiffSpec{From: "mine"})), "+++ b/tried", "+it\n")
	c.Equal(must(box.ReadDir(ctx, "", "tried"))[0].Size, int64(3))
	c.Equal(read(func(w io.Writer) error { return box.ReadFile(ctx, "", "tried", w, 0) }).String(), "it\n")
	kept := must(box.Restore(ctx, client.RestoreSpec{Snapshot: "mine"})).Kept
	c.Equal(must(box.Merge(ctx, "box@mine", client.MergeOptions{Base: "box@" + kept, DryRun: true})).Conflicts.Count, int64(0))
	for _, differed := range []bool{true, false} {
		c.Equal(must(box.Restore(ctx, client.RestoreSpec{Snapshot: kept, Paths: []string{"tried"}})).Kept != "", differed)
	}
	c.Equal(n.sh("cat tried; rm tried"), "it\n")
	c.Check(box.RemoveSnapshot(ctx, "mine"))
	log := must(box.Log(ctx, "/workspace/tried"))
	c.Equal(log[0].Name, kept)
}

func TestTwoSandboxesOnOtherDaemonsAreSeenWithTheirLatestWrites(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		c := newCluster(f)
		config := "namespaces: {default: {keys: [" + c.keyFor("key", false) + "]}}"
		var nodes []*node
		for _, host := range []string{"a", "b", "c"} {
			n := c.startWith(host, config, "default")
			n.Client, nodes = n.withKey("key"), append(nodes, n)
		}
		a, b, front := nodes[0], nodes[1], nodes[2]
		must(a.Create(ctx, client.Spec{Name: "box", WorkspaceMode: client.Bridge}))
		must(a.ForkSandbox(ctx, "box", client.ForkSpec{Name: "fork"}))
		must(a.Pause(ctx, "fork"))
		must(b.Resume(ctx, "fork"))
		write := func(sandbox, script string) { must(front.Run(ctx, sandbox, client.Command{Script: script})) }

		write("box", "write left 1")
		write("fork", "write right 2")
		c.Contains(must(patchOf(front.History("box"), client.DiffSpec{To: "fork"})), "-1\n", "+2\n")
		write("fork", "write right 3")
		c.Contains(must(patchOf(front.History("box"), client.DiffSpec{From: client.Created, To: "fork"})), "+3\n")
		c.Equal(b.wantAudited("sync-sandbox", "ok", nil).Actor, "key")
		write("fork", "write right 4")
		must(front.History("box").Merge(ctx, "fork", client.MergeOptions{}))
		c.Equal(front.sh("cat left right"), "1\n4\n")

		// An older state must not pass for the present one.
		c.Check(b.server.Close())
		c.wantError(errorOf(patchOf(front.History("box"), client.DiffSpec{To: "fork"})), http.StatusServiceUnavailable, client.CodeUnavailable, "sandbox fork")
		c.Contains(must(patchOf(front.History("box"), client.DiffSpec{To: "fork@created"})), "-1\n")
	})
}
