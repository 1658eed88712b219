package sandbox

import (
	"cmp"
	"context"
	"time"

	"wsfs/fs"
	"wsfs/snapshot"
)

const (
	// minGCEvery bounds the period that follows from a short grace period.
	minGCEvery = time.Second

	// maxGCLook is the longest time between two looks at whether a collection is due. A daemon
	// takes the first that long after its start.
	maxGCLook = 5 * time.Minute

	// unusedPeriods is for how many periods a cache is kept that nobody uses. By default, that is a day.
	unusedPeriods = 24
)

// gcTimes is what follows from Options.GCEvery and Options.GCGrace.
type gcTimes struct {
	off          bool
	every, grace time.Duration
	unusedLife   time.Duration // of a template, or of the steps of a build
}

func gcTimesOf(opts Options) gcTimes {
	t := gcTimes{off: opts.GCEvery < 0, every: opts.GCEvery, grace: max(0, cmp.Or(opts.GCGrace, snapshot.DefaultGrace))}
	if t.every <= 0 {
		t.every = min(max(t.grace, minGCEvery), snapshot.DefaultGCEvery)
	}
	t.unusedLife = unusedPeriods * min(max(t.grace, t.every), cacheLife/unusedPeriods)
	return t
}

// lookEvery returns how often to ask whether a collection is due, or zero for never.
func (t gcTimes) lookEvery() time.Duration {
	if t.off {
		return 0
	}
	return min(t.every/4, maxGCLook)
}

// collectGarbage does the two jobs that one daemon does each period. The cleaning has turns of its
// own, because a mount may always be first to collect, and knows nothing of sandboxes.
func (s *scheduler) collectGarbage(ctx context.Context) {
	if err := (cleaner{s.parts, s.gc}).runIfDue(ctx); err != nil && ctx.Err() == nil {
		s.log.Warn("cannot remove all that sandboxes have left behind; trying again in the next period", "error", err)
	}
	result, _, err := snapshot.AutoGC{Every: s.gc.every, Grace: s.gc.grace}.RunIfDue(ctx, (*fs.Store)(s.store))
	switch {
	case err == nil && result.FreedBytes > 0:
		s.log.Info("collected garbage", "freed_bytes", result.FreedBytes, "waiting_bytes", result.WaitingBytes)
	case err != nil && ctx.Err() == nil:
		s.log.Warn("a scheduled collection failed", "error", err)
	}
}
