package metrics_test

import (
	"errors"
	"log/slog"
	"math"
	"testing"
	"time"

	"wsfs/internal/base/metrics"
	"wsfs/internal/testenv"
)

// watch returns a check of how far a series has moved since watch was called.
func watch(t *testing.T) (moved func(want float64, name string, labels ...string)) {
	url, stop, err := metrics.Listen("127.0.0.1:0", nil, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	scrape := func() testenv.Samples {
		samples, err := testenv.Scrape(t.Context(), url)
		if err != nil {
			t.Fatal(err)
		}
		return samples
	}
	before := scrape()
	return func(want float64, name string, labels ...string) {
		t.Helper()
		if got := scrape().Sum(name, labels...) - before.Sum(name, labels...); math.Abs(got-want) > 1e-6 {
			t.Errorf("%s%q moved by %v, want %v", name, labels, got, want)
		}
	}
}

func TestFUSERequestTakesAnyOpcodeAndAllocatesNothing(t *testing.T) {
	const name, lookup = "wsfs_fuse_request_duration_seconds", 1
	moved := watch(t)
	for _, opcode := range []uint32{0, 7, 52, 4096, math.MaxUint32} {
		metrics.FUSERequest(opcode, time.Second)
	}
	for _, took := range []time.Duration{-1, time.Millisecond, time.Millisecond + 1, time.Hour} {
		metrics.FUSERequest(lookup, took)
	}
	moved(5, name+"_count", "operation", "other")
	moved(2, name+"_bucket", "operation", "lookup", "le", "0.001")
	moved(3, name+"_bucket", "operation", "lookup", "le", "10")
	moved(4, name+"_bucket", "operation", "lookup", "le", "+Inf")
	moved(3600.002, name+"_sum", "operation", "lookup")
	if n := testing.AllocsPerRun(100, func() { metrics.FUSERequest(lookup, time.Microsecond) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestWorkspacesAreSummedUntilForgotten(t *testing.T) {
	moved := watch(t)
	defer metrics.Workspace(func() (int64, time.Duration) { return 10, time.Second })()
	forget := metrics.Workspace(func() (int64, time.Duration) { return 5, time.Minute })
	moved(2, "wsfs_open_workspaces")
	moved(15, "wsfs_uncommitted_bytes")
	moved(60, "wsfs_commit_age_seconds")
	forget()
	moved(10, "wsfs_uncommitted_bytes")
	moved(1, "wsfs_commit_age_seconds")
}

func TestFailedTransitionsAreApart(t *testing.T) {
	moved := watch(t)
	metrics.Transition("pause", time.Second, nil)
	metrics.Transition("pause", time.Minute, errors.New("no"))
	moved(1, "snapd_transition_duration_seconds_sum", "transition", "pause", "outcome", "ok")
	moved(60, "snapd_transition_duration_seconds_sum", "transition", "pause", "outcome", "error")
}

func BenchmarkFUSERequest(b *testing.B) {
	for b.Loop() {
		metrics.FUSERequest(1, 20*time.Microsecond)
	}
}
