package wsfs_test

import (
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"wsfs/internal/base/version"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

func TestVersionNamesTheBuildAndTheFormats(t *testing.T) {
	h := hosts.New(t, testenv.Dir(t))
	var info version.Info
	h.JSON(&info, "--version")
	expect(t, "the build", info.Program+" "+info.Go+" "+info.Platform, "wsfs "+runtime.Version()+" linux/"+runtime.GOARCH)
	expect(t, "the store's format", info.Formats["store"], objstore.Version)
	expectIn(t, h.Run("--namespace", "n", "--version"), "wsfs version "+info.Version+"\n", "workspace 2")
	fails(t, h, 2, "invalid_argument", "list", "--version")
}

func TestLogFormatAndLevel(t *testing.T) {
	h := hosts.New(t, testenv.Dir(t))
	expect(t, "the default log", h.Try("list").Stderr, "")
	expectIn(t, h.Try("list", "--log-level", "debug").Stderr, `level=DEBUG msg="store request" operation=get key=wsfs.json outcome=ok`)
	expectIn(t, fails(t, h, 2, "invalid_argument", "list", "--log-format", "xml").Message, "text or json")
	expectIn(t, fails(t, h, 2, "invalid_argument", "list", "--log-level", "loud").Message, "debug, info")

	h.Vars = append(h.Vars, "WSFS_LOG_FORMAT=json", "WSFS_LOG_LEVEL=debug")
	records := strings.Join(testenv.LogRecords(t, h.Try("log", "absent").Stderr), "\n")
	expectIn(t, records, "DEBUG store request", "\nERROR ", "absent")
	r := h.Try("log", "absent", "--log-format", "text", "--log-level", "warn")
	expect(t, "flags win in "+r.Stderr, strings.HasPrefix(r.Stderr, "wsfs: "), true)
}

func TestMountServesMetricsAndLogsJSON(t *testing.T) {
	const size, requests = 1 << 20, "wsfs_store_requests_total"
	env := testenv.S3(t)
	proxy := env.Proxy(t)
	hosts.New(t, env).Run("hydrate", "ws", tarOf(t, "old", noise(1, size)))
	h := hosts.New(t, proxy.Env)
	var m *hosts.Mount
	mount := func() { m = h.Mount("ws", "--metrics-listen", "127.0.0.1:0", "--log-format", "json") }
	metric := func(name string, labels ...string) float64 {
		samples, err := testenv.Scrape(t.Context(), testenv.MetricsURL(m.Log()))
		check(t, err)
		return samples.Sum(name, labels...)
	}
	atLeast := func(least float64, name string, labels ...string) {
		t.Helper()
		if got := metric(name, labels...); got < least {
			t.Errorf("%s%q is %v, want at least %v", name, labels, got, least)
		}
	}

	mount()
	expect(t, "open workspaces", metric("wsfs_open_workspaces"), 1)
	expect(t, "reads before any", metric("wsfs_fuse_request_duration_seconds_count", "operation", "read"), 0)
	content(t, m.Path("old"))
	atLeast(1, "wsfs_fuse_request_duration_seconds_count", "operation", "read")
	atLeast(1e-9, "wsfs_fuse_request_duration_seconds_sum", "operation", "read")
	atLeast(size, "wsfs_store_bytes_total", "operation", "get")
	atLeast(1e-9, "wsfs_store_request_duration_seconds_sum", "operation", "get")
	atLeast(1, "wsfs_cache_hits_total", "cache", "memory")
	atLeast(1, "wsfs_cache_misses_total", "cache", "memory")
	atLeast(1, "wsfs_cache_misses_total", "cache", "disk")

	proxy.Set(testenv.Fault{Method: http.MethodPut, Status: http.StatusServiceUnavailable})
	check(t, os.WriteFile(m.Path("new"), []byte(noise(2, size)), 0o644))
	sync := h.Command("sync", m.Dir)
	check(t, sync.Start())
	testenv.Eventually(t, "a PUT to fail", func() bool { return metric(requests, "operation", "put", "outcome", "error") > 0 })
	atLeast(size, "wsfs_uncommitted_bytes")
	age := metric("wsfs_commit_age_seconds")
	expect(t, "the age grows", age > 0 && metric("wsfs_commit_age_seconds") > age, true)
	proxy.Set()
	check(t, sync.Wait())
	expect(t, "what is left after a sync", metric("wsfs_uncommitted_bytes")+metric("wsfs_commit_age_seconds"), 0)
	atLeast(size, "wsfs_store_bytes_total", "operation", "put")
	atLeast(1, requests, "operation", "put", "outcome", "ok")

	taken := strings.TrimSuffix(strings.TrimPrefix(testenv.MetricsURL(m.Log()), "http://"), "/metrics")
	r := h.Try("mount", "other", t.TempDir(), "--metrics-listen", taken)
	expect(t, "the status for a port in use", r.Code, 1)
	expectIn(t, r.Stderr, "--metrics-listen")

	// A new process has only the disk's cache, which holds what was uploaded.
	m.Unmount()
	mount()
	content(t, m.Path("new"))
	atLeast(1, "wsfs_cache_hits_total", "cache", "disk")
	expect(t, "the log has its records", slices.Contains(testenv.LogRecords(t, m.Log()), "INFO serving metrics"), true)
}

// completes returns what Tab offers after a line, and then cobra's directive.
func completes(t *testing.T, h *hosts.Host, line string) string {
	t.Helper()
	r := h.Try(append([]string{"__completeNoDesc"}, strings.Split(line, " ")...)...)
	if r.Code != 0 || strings.Count(r.Stderr, "\n") != 1 { // cobra's own line
		t.Errorf("completing %q: %s", line, r)
	}
	return strings.Join(strings.Fields(r.Stdout), " ")
}

func TestCompletion(t *testing.T) {
	const files, nothing, directories = ":0", ":4", ":16"
	h := hosts.New(t, testenv.Dir(t))
	h.Run("hydrate", "work", tarOf(t, "f", ""))
	for _, line := range []string{"snapshot work one", "snapshot work two", "fork work world", "fork work gone", "rm gone", "gc"} {
		h.Run(strings.Fields(line)...)
	}
	absent := filepath.Join(t.TempDir(), "absent")
	for line, want := range map[string]string{
		"log ": "work world :4", "mount worl": "world :4", "diff work work@t": "work@two :4", "fsck work w": "work world :4",
		"restore ": "work@ world@ :6", "restore work@": "work@one work@two :4", "log work@": nothing, "ls gone@": nothing,
		"snapshot work ": nothing, "fork work ": nothing, "list ": nothing, "log --namespace other ": nothing,
		"mount work ": directories, "persist work ": files, "persist --dir ": files, "status ./": files,
		"mount --fsync ": "store local :4", "list --log-format j": "json :4", "log --store " + absent + " ": nothing,
	} {
		expect(t, line, completes(t, h, line), want)
	}
	expect(t, "stores made by a completion", h.Shell(filepath.Dir(absent), "ls"), "")

	// The function stands in for the package bash-completion.
	expect(t, "what bash offers", h.Shell(h.StateDir, `set +eu
		_get_comp_words_by_ref() { words=("${COMP_WORDS[@]}") cword=$COMP_CWORD cur=${COMP_WORDS[COMP_CWORD]} prev=${COMP_WORDS[COMP_CWORD-1]}; }
		_init_completion() { _get_comp_words_by_ref; }
		source <(wsfs completion bash)
		COMP_WORDS=(wsfs log wo) COMP_CWORD=2
		$(complete -p wsfs | sed 's/.* -F //; s/ wsfs$//')
		echo "${COMPREPLY[@]}"`), "work world\n")
	expectIn(t, h.Run("completion", "zsh"), "#compdef wsfs")
	expectIn(t, h.Run("completion", "fish"), "complete -c wsfs")
	fails(t, h, 2, "invalid_argument", "completion", "tcsh")
}

func TestCompletionGivesUpOnASilentStore(t *testing.T) {
	proxy := testenv.S3(t).Proxy(t)
	h := hosts.New(t, proxy.Env)
	h.Run("hydrate", "work", tarOf(t, "f", ""))
	for _, fault := range []testenv.Fault{{Status: http.StatusServiceUnavailable}, {Latency: hosts.Deadline}} {
		proxy.Set(fault)
		proxy.ResetCounts()
		expect(t, "what is offered", completes(t, h, "log "), ":4")
		expect(t, "requests", proxy.Count("", "") <= 1, true)
	}
}
