package sandbox_test

import (
	"testing"
	"time"

	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
)

func TestOnlyASandboxThatAsksHasAHistoryOfAnHour(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{KeepStats: true})
		create(a, model.Spec{Name: "plain"})
		f.Pass(61 * time.Minute)
		history := must(a.StatsHistory(ctx, "box"))
		f.Equal([]any{len(history), time.Since(history[0].Time).Round(time.Minute)}, []any{720, time.Hour})
		f.Equal(len(must(a.StatsHistory(ctx, "plain"))), 1)
	})
}
