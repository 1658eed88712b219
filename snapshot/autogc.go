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

// DefaultGCEvery is the usual period of GCIfDue.
const DefaultGCEvery = time.Hour

// lastRun is the stored note of when GCIfDue last ran in the namespace.
type lastRun struct {
	Format int       `json:"format"`
	Ended  time.Time `json:"ended"`
}

const lastRunKey = "gc/last"

// GCIfDue is an Unattended GC that runs only if no call of GCIfDue, on any host, has run one in
// the namespace within the last period. Call it several times a period: when nothing is due, it
// costs one request. It does nothing, and returns no error, if the period is zero, another
// collector is at work, or the keys cannot write.
//
// A run that fails counts for its period, unless ctx has ended.
func GCIfDue(ctx context.Context, s *fs.Store, every time.Duration, opts GCOptions) (result Collected, ran bool, err error) {
	if every <= 0 {
		return result, false, nil
	}
	opts.Unattended = true
	c, err := newCollector(inner(s), opts)
	if err != nil {
		return result, false, err
	}
	if due, err := c.isDue(ctx, every); !due {
		return result, false, err
	}
	err = c.withLease(ctx, func() (err error) {
		// Another collector may have come and gone since the first look.
		if ran, err = c.isDue(ctx, every); !ran {
			return err
		}
		return errors.Join(c.run(ctx), c.noteRun(ctx))
	})
	if !ran && (errors.Is(err, fs.ErrInUse) || errors.Is(err, objstore.ErrDenied)) {
		err = nil
	}
	if (ran || err != nil) && ctx.Err() == nil {
		metrics.Collection(c.result.FreedBytes, err)
	}
	return c.result, ran, err
}

func (c *collector) isDue(ctx context.Context, every time.Duration) (bool, error) {
	var last lastRun
	data, _, err := c.store.Objects().Get(ctx, c.store.Key(lastRunKey), objstore.Range{})
	if err == nil {
		err = volume.DecodeVersioned(data, &last)
	}
	if errors.Is(err, objstore.ErrNotFound) || errors.Is(err, pack.ErrDamaged) {
		return true, nil
	}
	// A note from a clock that is far ahead must not put off every other host.
	return err == nil && time.Since(last.Ended).Abs() >= every, err
}

func (c *collector) noteRun(ctx context.Context) error {
	if c.opts.DryRun || ctx.Err() != nil {
		return nil
	}
	data, err := json.Marshal(lastRun{Format: volume.FormatVersion, Ended: time.Now().UTC()})
	if err == nil {
		_, err = c.store.Objects().Put(ctx, c.store.Key(lastRunKey), data, objstore.Condition{})
	}
	return err
}
