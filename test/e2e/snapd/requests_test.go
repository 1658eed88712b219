package snapd_test

import (
	"fmt"
	"math"
	"testing"

	"wsfs/internal/testenv"
)

// checkRequestCounts holds the FUSE requests that everyday calls cost in a guest. Each one that is
// listed is one that the kernel insists on. The counts are rounded, because the job itself and the
// monitor's disks add a few.
func checkRequestCounts(t *testing.T, d *daemon, sandbox string) {
	const files = 60
	counts := func() map[string]float64 {
		byOperation := map[string]float64{}
		for _, sample := range must(testenv.Scrape(t.Context(), d.url+"/v1/metrics")) {
			if sample.Metric["__name__"] == "wsfs_fuse_request_duration_seconds_count" {
				byOperation[string(sample.Metric["operation"])] = float64(sample.Value)
			}
		}
		return byOperation
	}
	each := func(command string) string { return fmt.Sprintf("for f in $(seq %d); do %s; done", files, command) }
	type limits map[string]float64
	d.sh(sandbox, "mkdir counted")
	for _, c := range []struct {
		script string
		limits limits // for each file
	}{
		{each("echo text >$f"), limits{"lookup": 1, "mknod": 1, "getattr": 1, "getxattr": 1, "write": 1}},
		{each("read line <$f"), limits{"getattr": 1, "read": 1}},
		{each("read line <$f"), nil},
		{each("[ -s $f ]"), limits{"getattr": 1}},
		{each("[ -s $f ]; echo * >/dev/null"), nil},
		{each("[ ! -e absent$f ]"), limits{"lookup": 1}},
		{each("[ ! -e absent$f ]"), nil},
		{"rm *", limits{"getattr": 1, "unlink": 1, "forget": 1, "batch_forget": 1}},
	} {
		before := counts()
		d.sh(sandbox, "cd counted; "+c.script)
		for operation, count := range counts() {
			if got := (count - before[operation]) / files; math.Round(got) > c.limits[operation] {
				t.Errorf("%s: %.2f %s requests for each file, want at most %v", c.script, got, operation, c.limits[operation])
			}
		}
	}
}
