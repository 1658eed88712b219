package ops

import (
	"context"
	"fmt"
	"slices"
	"time"

	"wsfs/internal/storage/volume"
)

// Retention says which automatic snapshots to keep. A snapshot stays if any field keeps
// it. The rule applies to two kinds, each counted on its own: scheduled snapshots, and
// those that keep what a restore, hydrate or import replaced. All other kinds stay.
type Retention struct {
	Last   int           `json:"last,omitempty"`   // the newest so many
	Within time.Duration `json:"within,omitempty"` // all that are younger
	Daily  int           `json:"daily,omitempty"`  // the newest of each of the last so many days (UTC) that have one
}

// expired returns the names to remove from snapshots, which are oldest first.
func (r Retention) expired(snapshots []volume.Snapshot, now time.Time) (names []string) {
	for _, kind := range []volume.Kind{volume.KindScheduled, volume.KindReplaced} {
		seen, days, lastDay := 0, 0, ""
		for _, s := range slices.Backward(snapshots) {
			if s.Kind != kind {
				continue
			}
			seen++
			day := s.Created.UTC().Format(time.DateOnly)
			newestOfDay := day != lastDay
			lastDay = day
			if newestOfDay {
				days++
			}
			kept := seen <= r.Last || r.Within != 0 && now.Sub(s.Created) < r.Within || newestOfDay && days <= r.Daily
			if !kept {
				names = append(names, s.Name)
			}
		}
	}
	return names
}

// Prune removes the automatic snapshots that a rule does not keep, and returns their names.
func (w Workspace) Prune(ctx context.Context, r Retention) (removed []string, err error) {
	if r == (Retention{}) || r.Last < 0 || r.Within < 0 || r.Daily < 0 {
		return nil, fmt.Errorf("%w: a retention rule must keep something, and has no negative value", volume.ErrInvalid)
	}
	err = w.FS.Writer().RemoveSnapshots(ctx, func(all []volume.Snapshot) ([]string, error) {
		removed = r.expired(all, time.Now())
		return removed, nil
	})
	return removed, err
}
