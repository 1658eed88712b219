package control

import (
	"context"
	"fmt"
	"slices"
	"time"

	"wsfs/internal/storage/volume"
)

// Retention says which automatic snapshots to keep: those that any field names.
// It applies to scheduled snapshots, and apart from those to the ones that keep
// what a restore or hydrate replaced. It never takes any other.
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
			if lastDay = day; newestOfDay {
				days++
			}
			if seen > r.Last && (r.Within == 0 || now.Sub(s.Created) >= r.Within) && (!newestOfDay || days > r.Daily) {
				names = append(names, s.Name)
			}
		}
	}
	return names
}

func prune(ctx context.Context, w *volume.Writer, r Retention) (reply Reply, err error) {
	if r == (Retention{}) || r.Last < 0 || r.Within < 0 || r.Daily < 0 {
		return reply, fmt.Errorf("%w: a retention rule must keep something, and has no negative value", volume.ErrInvalid)
	}
	err = w.RemoveSnapshots(ctx, func(all []volume.Snapshot) ([]string, error) {
		reply.Removed = r.expired(all, time.Now())
		return reply.Removed, nil
	})
	return reply, err
}
