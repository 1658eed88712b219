package ops

import (
	"strings"
	"testing"
	"time"

	"wsfs/internal/storage/volume"
)

func TestRetentionKeepsWhatAnyFieldNames(t *testing.T) {
	now := time.Date(2030, 1, 10, 12, 0, 0, 0, time.UTC)
	var all []volume.Snapshot
	for _, kind := range []volume.Kind{volume.KindUser, volume.KindTakeover, volume.KindPause} {
		all = append(all, volume.Snapshot{Name: string(kind), Kind: kind})
	}
	for _, age := range []string{"200h", "199h", "25h", "24h", "2h", "1h"} {
		d, _ := time.ParseDuration(age)
		all = append(all, volume.Snapshot{Name: age, Kind: volume.KindScheduled, Created: now.Add(-d)})
	}
	for rule, want := range map[Retention]string{
		{Last: 3}:                         "25h 199h 200h",
		{Within: 24 * time.Hour}:          "24h 25h 199h 200h",
		{Within: time.Second}:             "1h 2h 24h 25h 199h 200h",
		{Daily: 2}:                        "2h 25h 199h 200h",
		{Daily: 3, Within: 3 * time.Hour}: "25h 200h",
	} {
		if got := strings.Join(rule.expired(all, now), " "); got != want {
			t.Errorf("%+v removes %q, want %q", rule, got, want)
		}
	}
}
