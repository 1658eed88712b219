package fakevm_test

import (
	"io"
	"strings"
	"testing"
	"time"

	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
)

// The engine's own tests rely on these properties of the fake.

func create(f *fleet.Fleet, d *fleet.Daemon, script string) {
	f.Helper()
	_, err := d.Create(f.Context(), model.Spec{Name: "box", Image: fleet.Image})
	f.Check(err)
	_, err = d.Jobs("box").Detach(f.Context(), model.Command{Script: script})
	f.Check(err)
	f.Pass(time.Second / 2)
}

func TestAJobGoesOnAfterAMoveAnAdoptionAndBrokenStreams(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(f, a, "open log; loop; tick job; put $ticks; sync; sleep 1")
		_, err := a.Pause(f.Context(), "box")
		f.Check(err)
		f.Pass(time.Minute)
		_, err = b.Resume(f.Context(), "box")
		f.Check(err)
		f.Pass(time.Second)
		b = b.Die().Serve()
		f.Pass(time.Second)
		b.Host.Machine("box").BreakStreams()
		f.Pass(1250 * time.Millisecond)

		var log, hosts strings.Builder
		f.Check(b.Files("box", "").Read(f.Context(), "log", &log, model.FileRange{}))
		for _, tick := range f.Ticks("job") {
			hosts.WriteString(tick.Host)
		}
		if log.String() != "1\n2\n3\n4\n" || hosts.String() != "abbb" {
			f.Fatalf("the job wrote %q, on the hosts %q", &log, &hosts)
		}
	})
}

func TestOnlySyncedWritesReachTheDisk(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(f, a, "write /synced x; sync; write /cached x")
		f.Equal(a.Host.Machine("box").Served(), !f.WholeFiles)
		_, err := a.Kill(f.Context(), "box")
		f.Check(err)
		_, err = a.Start(f.Context(), "box")
		f.Check(err)
		f.Check(a.Files("box", "").Read(f.Context(), "/synced", io.Discard, model.FileRange{}))
		f.Equal(model.CodeOf(a.Files("box", "").Read(f.Context(), "/cached", io.Discard, model.FileRange{})), model.CodeNoFile)
	})
}
