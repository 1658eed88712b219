package snapd_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
	"wsfs/tarutil"
)

// request calls the daemon as curl would. Headers alternate names and values.
func (d *daemon) request(method, path, body string, headers ...string) (int, string) {
	d.t.Helper()
	r := must(http.NewRequestWithContext(d.t.Context(), method, d.url+path, strings.NewReader(body)))
	for pair := range slices.Chunk(headers, 2) {
		if r.Header.Set(pair[0], pair[1]); pair[0] == "Host" {
			r.Host = pair[1]
		}
	}
	reply, err := (&http.Client{Timeout: patience}).Do(r)
	if err != nil {
		d.t.Fatal(err)
	}
	defer reply.Body.Close()
	return reply.StatusCode, string(must(io.ReadAll(reply.Body)))
}

func (d *daemon) refuses(want string, method, path, body string, headers ...string) string {
	d.t.Helper()
	status, text := d.request(method, path, body, headers...)
	equal(d.t, fmt.Sprint(method, " ", path, headers), fmt.Sprint(status, " ", decode[client.Error](text).Code), want)
	return text
}

func TestWithoutAKeyOnlyLocalProgramsAreServed(t *testing.T) {
	s := newShell(t, testenv.Dir(t))
	// Each has a port that cannot be bound, should the guard ever fail.
	for _, address := range []string{"0.0.0.0:99999", ":99999", "[::]:99999"} {
		contains(t, s.fails(2, "serve", "--listen", address), "SNAPD_API_KEY")
	}
	d := s.serve()
	d.refuses("403 forbidden", "GET", "/v1/sandboxes", "", "Origin", "https://page.example")
	d.refuses("403 forbidden", "GET", "/v1/sandboxes", "", "Sec-Fetch-Site", "cross-site")
	d.refuses("403 forbidden", "GET", "/v1/sandboxes", "", "Host", "rebound.example:5555")
	d.refuses("403 forbidden", "GET", "/openapi.json", "", "Host", "127.0.0.1.example")
	status, _ := d.request("GET", "/v1/sandboxes", "", "Host", "localhost:5555")
	equal(t, "status as localhost", status, http.StatusOK)
}

func TestAKeyIsNeededIfSet(t *testing.T) {
	d := newShell(t, testenv.Dir(t), "SNAPD_API_KEY=open-sesame").serve()
	d.refuses("401 unauthorized", "GET", "/v1/health", "")
	d.refuses("401 unauthorized", "GET", "/v1/health", "", "Authorization", "Bearer open")
	status, _ := d.request("GET", "/v1/health", "", "Authorization", "Bearer open-sesame", "Host", "fleet.example")
	equal(t, "status with the key", status, http.StatusOK)
	equal(t, "snapd list", d.snapd("list", "--json"), "[]\n")
}

func TestErrorsAreTypedAndEveryRouteIsDocumented(t *testing.T) {
	d := newDaemon(t, testenv.Dir(t))
	d.refuses("404 not_found", "GET", "/v1/nothing", "")
	d.refuses("404 not_found", "POST", "/v1/sandboxes/absent/exec/stream", `{"argv":["true"]}`)
	d.refuses("404 not_found", "GET", "/v1/workspaces/absent/archive", "")
	d.refuses("400 invalid_argument", "GET", "/v1/workspaces/_gc.lease/archive", "")
	d.refuses("400 invalid_argument", "GET", "/v1/workspaces/w/archive?exlude=typo", "")
	for _, body := range []string{`{"name":"x","env":{"KEY":"hush"},"typo":1}`, `{"name":"x","env":{"KEY":"hush"}`} {
		equal(t, "a secret is echoed", strings.Contains(d.refuses("400 invalid_argument", "POST", "/v1/sandboxes", body), "hush"), false)
	}
	failure := decode[map[string]client.Error](d.try(nil, "snapd", "pause", "absent", "--json").stdout)
	equal(t, "the code in --json", failure["error"].Code, client.CodeNotFound)

	_, text := d.request("GET", "/openapi.json", "")
	description := decode[struct{ Paths map[string]map[string]any }](text)
	docs := ""
	for _, page := range must(filepath.Glob("../../../docs/*.md")) {
		docs += string(must(os.ReadFile(page)))
	}
	contains(t, text, "/v1/sandboxes/{name}/pause", "memory_mib", "strip_components")
	for path, methods := range description.Paths {
		for method := range methods {
			if route := "`" + strings.ToUpper(method) + " " + path + "`"; !strings.Contains(docs, route) {
				t.Errorf("the docs lack %s", route)
			}
		}
	}
}

func TestArchivesOfAWorkspaceWithoutASandbox(t *testing.T) {
	env := testenv.S3(t)
	d := newDaemon(t, env)
	files := map[string]string{"a,b": "comma", "a": "one", "dir/b": "two", "dir/c.log": "three"}
	holds := func(workspace string, want map[string]string) {
		t.Helper()
		_, archive := d.request("GET", "/v1/workspaces/"+workspace+"/archive?compression=none", "")
		if got := filesOf(archive); !maps.Equal(got, want) {
			t.Fatalf("%s holds %v, want %v", workspace, got, want)
		}
	}
	first := decode[client.Hydrated](d.run(tarOf(files), "snapd", "hydrate", "--json", "--workspace", "w", "-"))
	equal(t, "created with files", fmt.Sprint(first.Created, first.Files), "true 4")

	for i, archive := range []string{env.URL("out/w.tar.gz"), filepath.Join(t.TempDir(), "w.tar.gz")} {
		summary := decode[tarutil.Summary](d.snapd("persist", "--json", "--workspace", "w", archive, "--exclude", "*.log", "--skip", "a,b"))
		equal(t, "summary", fmt.Sprint(summary.Compression, summary.Files, summary.Excluded.Count), "gzip2 2")
		workspace := fmt.Sprint("copy", i)
		contains(t, d.fails(1, "hydrate", "--workspace", workspace, archive, "--sha256", strings.Repeat("0", 64)), tarutil.ErrorCode)
		d.snapd("hydrate", "--workspace", workspace, archive, "--sha256", summary.SHA256)
		holds(workspace, map[string]string{"a": "one", "dir/b": "two"})
	}
	d.run(tarOf(map[string]string{"top/new": "four"}), "snapd", "hydrate", "--workspace", "copy0", "-", "--merge", "--strip-components", "1", "--owner", "7:8")
	holds("copy0", map[string]string{"a": "one", "dir/b": "two", "new": "four"})
	equal(t, "the owner", must(d.api.ReadDir(t.Context(), "copy0", "new"))[0].GID, 8)
	equal(t, "portable", must(d.api.Persist(t.Context(), client.OfWorkspace("w"), io.Discard, client.PersistOptions{Portable: true})).Compression, tarutil.Plain)

	// The refusal comes while most of the archive is still being sent.
	hostile := tarOf(map[string]string{"../escape": "x", "large": strings.Repeat("x", 32<<20)})
	_, err := d.api.Hydrate(t.Context(), client.OfWorkspace("w"), bytes.NewReader(hostile), client.HydrateOptions{})
	if e, ok := errors.AsType[*client.Error](err); !ok || e.Code != client.CodeUnsafeTar || e.Member != "../escape" || e.Reason == "" {
		t.Fatalf("a hostile archive gave %#v", err)
	}
	d.refuses("422 unsafe_or_invalid_tar", "PUT", "/v1/workspaces/w/archive", string(tarOf(files)[:1500]))
	d.refuses("422 unsafe_or_invalid_tar", "PUT", "/v1/workspaces/w/archive?max_members=2", string(tarOf(files)))
	holds("w", files)

	unfinished := filepath.Join(t.TempDir(), "w.tar")
	contains(t, d.fails(1, "persist", "--workspace", "w", unfinished, "--max-members", "2"), tarutil.ErrorCode)
	equal(t, "files left by a failed persist", len(must(os.ReadDir(filepath.Dir(unfinished)))), 0)
	d.refuses("404 not_found", "POST", "/v1/workspaces/w/hydrate?url="+env.URL("absent.tar"), "")

	for _, verb := range []string{"persist", "hydrate"} {
		for _, url := range []string{unfinished, "file://" + unfinished, "-", env.URL("x/../store/a"), env.URL("/store/a")} {
			_, text := d.request("POST", "/v1/workspaces/w/"+verb+"?url="+url, "")
			if code := decode[client.Error](text).Code; code != client.CodeInvalid && code != client.CodeForbidden {
				t.Errorf("%s with %s: %s", verb, url, text)
			}
		}
		d.refuses("403 forbidden", "POST", "/v1/workspaces/w/"+verb+"?url="+env.URL("store/ns/default/heads/w"), "")
	}
}

func TestWorkspaceHistory(t *testing.T) {
	d := newDaemon(t, testenv.MinIO(t))
	ctx, api := t.Context(), d.api
	hydrate := func(files map[string]string) client.Hydrated {
		return must(api.Hydrate(ctx, client.OfWorkspace("w"), bytes.NewReader(tarOf(files)), client.HydrateOptions{}))
	}
	cat := func(spec, path string) string {
		var content strings.Builder
		must(0, api.ReadFile(ctx, spec, path, &content))
		return content.String()
	}
	hydrate(map[string]string{"dir/a b&c": "old", "dir/empty": ""})
	equal(t, "label", must(api.Snapshot(ctx, "w", "v1", map[string]string{"k": "v"})).Labels["k"], "v")
	_, err := api.Snapshot(ctx, "w", "v1", nil)
	equal(t, "a second snapshot of one name", client.CodeOf(err), client.CodeExists)
	kept := hydrate(map[string]string{"dir/a b&c": "new", "added": "x", "odd/\xff": "y"}).Kept

	var log, changes []string
	for _, s := range must(api.Snapshots(ctx, "w")) {
		log = append(log, s.Name, s.Kind)
	}
	equal(t, "log", strings.Join(log, " "), "v1 user "+kept+" replaced")
	for _, c := range must(api.Diff(ctx, "w@v1", "w")) {
		changes = append(changes, c.Kind+" "+c.Path)
	}
	contains(t, strings.Join(changes, "\n"), "added added", "modified dir/a b&c", "removed dir/empty")

	listing := must(api.ReadDir(ctx, "w@v1", "dir"))
	equal(t, "ls", fmt.Sprint(len(listing), " ", listing[0].Name, " ", listing[0].Size), "2 a b&c 3")
	_, page := d.request("GET", "/v1/workspaces/w@v1/files?path=dir&skip=1&limit=1", "")
	equal(t, "a page", decode[[]client.File](page)[0].Name, "empty")
	equal(t, "a name that is not UTF-8", cat("w", "odd/"+string(must(api.ReadDir(ctx, "w", "odd"))[0].RawName)), "y")
	equal(t, "an empty file", cat("w@v1", "dir/empty"), "")
	equal(t, "a missing file", client.CodeOf(api.ReadFile(ctx, "w", "absent", io.Discard)), client.CodeNotFound)

	must(0, api.Fork(ctx, "w", "fork"))
	undo := must(api.Restore(ctx, "w", "v1")).Kept
	equal(t, "restored, kept and forked", cat("w", "dir/a b&c")+cat("w@"+undo, "dir/a b&c")+cat("fork", "dir/a b&c"), "oldnewnew")

	must(0, api.RemoveWorkspace(ctx, "w@v1"))
	_, err = api.Restore(ctx, "w", "v1")
	equal(t, "restoring a removed snapshot", client.CodeOf(err), client.CodeNotFound)
	must(0, api.RemoveWorkspace(ctx, "w"))
	list := must(api.Workspaces(ctx))
	equal(t, "list", fmt.Sprint(len(list), " ", list[0].Name, " ", list[0].Origin), "1 fork w")

	equal(t, "freed within the grace period", must(api.GC(ctx, client.GCOptions{})).FreedBytes, 0)
	planned := must(api.GC(ctx, client.GCOptions{GraceSeconds: new(0.0), DryRun: true}))
	freed := must(api.GC(ctx, client.GCOptions{GraceSeconds: new(0.0)}))
	if !planned.DryRun || planned.Deleted == 0 || freed.Deleted < planned.Deleted {
		t.Errorf("planned %+v, then freed %+v", planned, freed)
	}
	equal(t, "the fork after gc", cat("fork", "added"), "x")
}
