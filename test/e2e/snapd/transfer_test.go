package snapd_test

import (
	"errors"
	"fmt"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

func TestObjectsAreEditedInAGuestThroughImportAndExport(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	d, ctx, url := newDaemon(t, env), t.Context(), env.URL("data")
	put := func(key, text string) { mcPipe(t, env, "data/"+key, text) }
	get := func(key string) string { return mcCat(t, env, "data/"+key) }
	counts := func(r client.Transferred, err error) string {
		return fmt.Sprintf("%d copied, %d removed, %d unchanged: %v", r.Copied.Count, r.Removed.Count, r.Unchanged, err)
	}
	put("notes.txt", "draft\n")
	put("sub/keep", "same\n")
	put("sub/drop", "old\n")
	d.create("box", "--workspace", "work")
	d.sh("box", "[ ! -e in ]") // which the guest's kernel then remembers

	opts := client.TransferOptions{Path: "in", Delete: true}
	equal(t, "import", counts(d.api.Import(ctx, "work", url, opts)), "3 copied, 0 removed, 0 unchanged: <nil>")
	equal(t, "in the guest", d.sh("box", "cd in; cat notes.txt sub/keep; sed -i s/draft/final/ notes.txt; rm sub/drop; echo made >new"), "draft\nsame\n")
	equal(t, "export", counts(d.api.Export(ctx, "work", url, opts)), "2 copied, 1 removed, 1 unchanged: <nil>")
	equal(t, "what mc reads", get("notes.txt")+get("new"), "final\nmade\n")

	put("sub/keep", "edit\n")
	contains(t, d.wsfs("import", "work", url, "--path", "in"), "1 copied", "kept as work@before-import")
	equal(t, "in the guest", d.sh("box", "cat in/sub/keep; echo ours >in/new"), "edit\n")
	put("new", "theirs\n")
	result, err := d.api.Export(ctx, "work", url, opts)
	equal(t, "a conflict", errors.Is(err, client.ErrConflict) && result.Conflicts.First[0].Path == "new", true)
	opts.Force, opts.DryRun = true, true
	equal(t, "dry run", counts(d.api.Export(ctx, "work", url, opts)), "1 copied, 0 removed, 2 unchanged: <nil>")
	equal(t, "what mc reads", get("new"), "theirs\n")

	const work = "/v1/workspaces/work/"
	d.refuses("403 forbidden", "POST", work+"import?url="+env.URL("store/ns"), "")
	d.refuses("403 forbidden", "POST", work+"import?delete=true&url="+env.URL(""), "")
	d.refuses("403 forbidden", "POST", work+"export?url="+env.URL("store"), "")
	d.refuses("403 forbidden", "POST", work+"export?url="+env.URL(""), "")
	d.refuses("400 invalid_argument", "POST", work+"export?url="+t.TempDir(), "")
	d.refuses("400 invalid_argument", "POST", work+"import?url="+url+"&endpoint="+env.Config.Endpoint, "")
	d.refuses("400 invalid_argument", "POST", "/v1/workspaces/_gc.lease/import?url="+url, "")
	d.refuses("404 not_found", "POST", work+"import?url="+env.URL("typo"), "")
	d.refuses("404 not_found", "POST", "/v1/workspaces/absent/export?url="+url, "")
}
