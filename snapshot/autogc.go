package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"wsfs/fs"
	"wsfs/internal/base/metrics"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// DefaultGCEvery is the usual value of AutoGC.Every.
const DefaultGCEvery = time.Hour

// AutoGC is one process's part in collecting a namespace once a period. It is always Unattended.
type AutoGC struct {
	// Every is the period. With zero it never collects.
	Every time.Duration
	// Grace is as in GCOptions.
	Grace time.Duration
	// MaxMemory, if set, bounds the bytes of what a collection knows of the namespace. A namespace that
	// needs more is left to others. Buffers and caches take up to GCBuffers beside that.
	MaxMemory int64
	// Around, if set, is called with each collection, and must call it.
	Around func(collect func())
}

// GCBuffers is the memory that a collection may need, however small the namespace is.
const GCBuffers = 96 << 20

const (
	lastRunKey = "gc/last"

	// maxLook is the longest that Run waits between two looks at whether a collection is due.
	maxLook = time.Minute
	// tooLargePeriods is for how many periods a namespace that has exceeded MaxMemory is left alone.
	tooLargePeriods = 24
)

// lastRun is the stored note of the last automatic collection.
type lastRun struct {
	Format int       `json:"format"`
	At     time.Time `json:"at"`
	// Unfinished is set if it began or failed at that time.
	Unfinished bool `json:"unfinished,omitempty"`
	// Memory is the most that it has counted against MaxMemory.
	Memory int64 `json:"memory"`
}

// Run calls RunIfDue until ctx ends, and logs the results. It waits before the first call too, so a
// process that is soon gone starts no collection.
func (a AutoGC) Run(ctx context.Context, s *fs.Store) {
	for a.Every > 0 {
		select {
		case <-time.After(min(a.Every/4, maxLook)):
		case <-ctx.Done():
			return
		}
		result, _, err := a.RunIfDue(ctx, s)
		if err != nil && ctx.Err() == nil {
			inner(s).Log().Warn("a scheduled collection failed", "error", err)
		} else if result.FreedBytes > 0 || result.Repacked > 0 {
			inner(s).Log().Info("collected garbage", "freed_bytes", result.FreedBytes, "waiting_bytes", result.WaitingBytes, "repacked", result.Repacked)
		}
	}
}

// RunIfDue collects unless an AutoGC, on any host, has done so within the last period. Call it several
// times a period: when nothing is due, it costs one request. It does nothing, and returns no error, if
// another collector is at work or the keys cannot write.
func (a AutoGC) RunIfDue(ctx context.Context, s *fs.Store) (result Collected, ran bool, err error) {
	if a.Every <= 0 {
		return result, false, nil
	}
	c, err := newCollector(inner(s), GCOptions{Grace: a.Grace, Unattended: true})
	if err != nil {
		return result, false, err
	}
	c.maxMemory = a.MaxMemory
	if due, err := a.isDue(ctx, c.store); !due {
		return result, false, err
	}
	collect := func() {
		err = c.withLease(ctx, func() error {
			// Another collector may have come and gone since the first look.
			if ran, err = a.isDue(ctx, c.store); !ran {
				return err
			}
			// The first note keeps a run that kills its process from being repeated by all the others at once.
			if err := c.noteRun(ctx, false); err != nil {
				return err
			}
			err := c.run(ctx)
			return errors.Join(err, c.noteRun(ctx, err == nil))
		})
	}
	if a.Around != nil {
		a.Around(collect)
	} else {
		collect()
	}
	if !ran && (errors.Is(err, fs.ErrInUse) || errors.Is(err, objstore.ErrDenied)) {
		err = nil
	}
	if (ran || err != nil) && ctx.Err() == nil {
		metrics.Collection(c.result.FreedBytes, err)
	}
	return c.result, ran, err
}

func (a AutoGC) isDue(ctx context.Context, s *volume.Store) (bool, error) {
	var last lastRun
	data, _, err := s.Objects().Get(ctx, s.Key(lastRunKey), objstore.Range{})
	if err == nil {
		err = volume.DecodeVersioned(data, &last)
	}
	if errors.Is(err, objstore.ErrNotFound) || errors.Is(err, pack.ErrDamaged) {
		return true, nil
	}
	// A note from a clock that is far ahead must not put off every other host.
	return err == nil && time.Since(last.At).Abs() >= a.waitAfter(last), err
}

// waitAfter lets a process with no bound be the first to make up for a run that did not finish.
func (a AutoGC) waitAfter(last lastRun) time.Duration {
	switch {
	case a.MaxMemory > 0 && last.Memory > a.MaxMemory:
		return max(a.Every, a.Every*tooLargePeriods) // which may overflow
	case !last.Unfinished:
		return a.Every
	case a.MaxMemory > 0:
		return a.Every / 2
	}
	return a.Every / 4
}

func (c *collector) noteRun(ctx context.Context, finished bool) error {
	if ctx.Err() != nil {
		return nil
	}
	data, err := json.Marshal(lastRun{Format: volume.FormatVersion, At: time.Now().UTC(), Unfinished: !finished, Memory: c.peakMemory})
	if err == nil {
		_, err = c.store.Objects().Put(ctx, c.store.Key(lastRunKey), data, objstore.Condition{})
	}
	return err
}
