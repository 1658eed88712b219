package snapd_test

import (
	"bytes"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
)

func TestTheClientReturnsStoredNamesExactly(t *testing.T) {
	ctx, api := t.Context(), newDaemon(t, testenv.Dir(t)).api
	for workspace, member := range map[string]archives.Member{"before": archives.File("z", ""), "after": archives.Symlink("a\xff", "\xfe")} {
		must(api.Hydrate(ctx, client.OfWorkspace(workspace), bytes.NewReader(archives.Tar(member)), client.HydrateOptions{}))
	}
	link := must(api.ReadDir(ctx, "after", "/"))[0]
	equal(t, "the listing", link.Name+" "+link.Target, "a\xff \xfe")
	added := ""
	for _, change := range must(api.Diff(ctx, "before", "after")) {
		if change.Kind == "added" {
			added += change.Path
		}
	}
	equal(t, "the diff", added, "a\xff")
}
