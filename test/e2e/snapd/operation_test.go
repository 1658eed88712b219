package snapd_test

import (
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/testenv"
)

// One VM serves for the metrics, the log, the streams of events and changes, and completion.
func TestMetricsLogAndCompletion(t *testing.T) {
	d := newDaemon(t, testenv.Dir(t), "--log-format", "json")
	scrape := func() testenv.Samples { return must(testenv.Scrape(t.Context(), d.url+"/v1/metrics")) }
	// raises checks that do makes each series grow. One is a name, and its labels' names and values.
	raises := func(do func(), series ...string) {
		t.Helper()
		before := scrape()
		do()
		after := scrape()
		for _, s := range series {
			words := strings.Fields(s)
			equal(t, s+" has grown", after.Sum(words[0], words[1:]...) > before.Sum(words[0], words[1:]...), true)
		}
	}
	offers := func(line, want string) {
		t.Helper()
		equal(t, "the completion of "+line, d.snapd(append([]string{"__complete"}, strings.Split(line, " ")...)...), want)
	}
	const took, nothing = "snapd_transition_duration_seconds_sum outcome ok transition ", ":4\n"

	raises(func() { d.create("box", "--workspace", "work") }, took+"start", "wsfs_open_workspaces", "snapd_running_sandboxes",
		"wsfs_store_requests_total operation get outcome ok", "wsfs_store_requests_total operation get outcome not_found",
		"wsfs_store_bytes_total operation get", "wsfs_cache_hits_total", "wsfs_cache_misses_total")
	raises(func() { d.sh("box", "echo text >file; sync file") }, "wsfs_store_bytes_total operation put",
		"wsfs_fuse_request_duration_seconds_sum operation write", "wsfs_fuse_request_duration_seconds_sum operation fsync")
	checkRequestCounts(t, d, "box")

	writer := d.detach("box", "while :; do echo more >>file; sleep 0.1; done")
	testenv.Eventually(t, "a scrape shows uncommitted changes", func() bool {
		now := scrape()
		return now.Sum("wsfs_uncommitted_bytes") > 0 && now.Sum("wsfs_commit_age_seconds") > 0
	})
	d.snapd("signal", "box", writer)

	checkStreams := followStreams(t, d, "box")
	d.wsfs("snapshot", "work", "first")
	offers("exec b", "box\trunning\n"+nothing)
	offers("resume ", nothing)
	offers("create ", nothing)
	offers("exec box -- ", nothing)
	offers("run --workspace w", "work\n"+nothing)
	offers("create new --workspace work@", "work@first\n"+nothing)
	offers("persist box ", ":0\n")
	offers("serve --accel t", "tcg\n"+nothing)

	raises(func() { d.snapd("pause", "box") }, took+"pause")
	equal(t, "open workspaces after the pause", scrape().Sum("wsfs_open_workspaces"), 0)
	offers("resume ", "box\tpaused\n"+nothing)
	raises(func() { d.snapd("resume", "box") }, took+"resume")
	checkStreams()

	d.signal(syscall.SIGKILL)
	contains(t, strings.Join(testenv.LogRecords(t, d.log.String()), "\n"), "INFO serving", "INFO paused a sandbox")
	d = d.serve("--log-level", "error")
	d.sh("box", "true")
	equal(t, "adoptions", scrape().Sum("snapd_transition_duration_seconds_count", "transition", "adopt", "outcome", "ok"), 1)

	manual := string(must(os.ReadFile("../../../docs/operations.md")))
	for _, sample := range scrape() {
		if name := string(sample.Metric["__name__"]); strings.HasPrefix(name, "wsfs_") || strings.HasPrefix(name, "snapd_") {
			contains(t, manual, "`"+regexp.MustCompile(`_(bucket|sum|count)$`).ReplaceAllString(name, "")+"`")
		}
	}

	d.snapd("rm", "box")
	equal(t, "the daemon's status", d.signal(syscall.SIGTERM), 0)
	equal(t, "the log of errors", d.log.String(), "")
	offers("rm ", nothing) // with no daemon to ask
}
