package sandbox

import (
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/guest/proto"
)

func TestWhatCountsAsActivity(t *testing.T) {
	const period = 10 * time.Second
	for name, c := range map[string]struct {
		each            proto.Activity // what is added between two checks
		changes, active bool
	}{
		"a sleeping process":              {each: proto.Activity{Processes: 1, CPU: period / 20}},
		"a busy one":                      {each: proto.Activity{Processes: 1, CPU: period / 5}, active: true},
		"one that writes elsewhere":       {each: proto.Activity{Processes: 1, Writes: 1}},
		"one that writes to a mount":      {each: proto.Activity{Processes: 1, Writes: 1, ServiceWrites: 1}, changes: true, active: true},
		"one that only renames":           {each: proto.Activity{Processes: 1}, changes: true, active: true},
		"a service that writes":           {each: proto.Activity{ServiceWrites: 1}, changes: true},
		"a service that only renames":     {changes: true},
		"a service beside a sleeping one": {each: proto.Activity{Processes: 1, ServiceWrites: 1}, changes: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			var w idleWatch
			var changed time.Time
			total := proto.Activity{Processes: c.each.Processes}
			for range idleChecks + 1 {
				time.Sleep(period)
				total.CPU, total.Writes, total.ServiceWrites = total.CPU+c.each.CPU, total.Writes+c.each.Writes, total.ServiceWrites+c.each.ServiceWrites
				if c.changes {
					changed = time.Now()
				}
				w.note(total)
				w.checked = time.Now()
			}
			if quiet := w.quietFor(changed); (quiet < idleChecks*period) != c.active {
				t.Errorf("%s: quiet for %v", name, quiet)
			}
		})
	}
}
