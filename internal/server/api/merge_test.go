package api

import (
	"errors"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv/fleet"
)

func TestAMergeOfWorkspacesReachesTheDaemonsOfBoth(t *testing.T) {
	for _, mode := range []client.WorkspaceMode{"fuse", client.Bridge} {
		fleet.Run(t, func(f *fleet.Fleet) {
			c := newCluster(f)
			config := "namespaces: {default: {keys: [" + c.keyFor("key", false) + "]}}"
			var nodes []*node
			for _, host := range []string{"a", "b"} {
				n := c.startWith(host, config, "default")
				n.Client, nodes = n.withKey("key"), append(nodes, n)
			}
			a, b := nodes[0], nodes[1]
			must(a.Create(ctx, client.Spec{Name: "box", Workspace: "work", WorkspaceMode: mode}))
			a.sh("write shared 0")
			c.Check(a.Fork(ctx, "work", "trial"))
			must(b.Create(ctx, client.Spec{Name: "other", Workspace: "trial", WorkspaceMode: mode}))
			must(b.Run(ctx, "other", client.Command{Script: "write shared 1; write theirs 1"}))
			a.sh("write shared 2; write ours 2")

			refused, err := b.Merge(ctx, "trial", "work", client.MergeOptions{})
			c.Equal([]any{errors.Is(err, client.ErrMergeConflict), refused.Conflicts.First[0].Path}, []any{true, "shared"})
			merged := must(b.Merge(ctx, "trial", "work", client.MergeOptions{Prefer: "from"}))
			c.Equal(string(must(a.Run(ctx, "box", client.Command{Script: "cat shared theirs ours"})).Stdout), "1\n1\n2\n")

			must(a.Pause(ctx, "box"))
			c.Equal(must(b.RestorePaths(ctx, "work", merged.Kept, []string{"shared"})).Modified.Count, int64(1))
			must(b.Run(ctx, "other", client.Command{Script: "write theirs 3"}))
			must(a.Merge(ctx, "trial", "work", client.MergeOptions{}))
			must(a.Resume(ctx, "box"))
			c.Equal(string(must(a.Run(ctx, "box", client.Command{Script: "cat shared theirs ours"})).Stdout), "2\n3\n2\n")

			restored := must(b.History("box").Restore(ctx, client.RestoreSpec{Snapshot: merged.Kept, Paths: []string{"theirs"}}))
			c.Equal(restored.Changes.Removed.First[0].Path, "theirs")
			c.Check(errors.Join(a.RemoveAncestors(ctx, "trial"), b.RemoveAncestors(ctx, "work"), a.ForkUnrelated(ctx, "work", "copy")))
			for _, from := range []string{"trial", "copy"} {
				_, err := a.Merge(ctx, from, "work", client.MergeOptions{})
				c.Equal(err != nil && strings.Contains(err.Error(), "no common ancestor"), true)
			}
		})
	}
}
