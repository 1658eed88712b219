package sandbox_test

import (
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
)

// remediesOf returns what would allow each of a sandbox's denied connections.
func remediesOf(f *fleet.Fleet, d *fleet.Daemon, name string) (remedies []string) {
	f.Check(d.Events(ctx, model.EventOptions{Sandbox: name}, func(e model.SandboxEvent) error {
		if e.Type == model.EventDenied {
			remedies = append(remedies, fmt.Sprintf("%s|%s", e.AllowEgress, e.AllowSetting))
		}
		return nil
	}))
	return remedies
}

func TestASandboxWithoutEgressReportsItsConnections(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a") // which has no audit log
		for _, spec := range []model.Spec{{Name: "first"}, {Name: "from-template"}, {Name: "booted", Cold: true}} {
			create(a, spec)
			must(execute(a.Jobs(spec.Name), model.Command{Script: "connect a.test 443"}))
			must(a.Pause(ctx, spec.Name))
			must(a.Resume(ctx, spec.Name))
			must(execute(a.Jobs(spec.Name), model.Command{Script: "connect 127.0.0.2 5432"}))
			f.Equal(remediesOf(f, a, spec.Name), []string{"a.test|", "127.0.0.2:5432|private_networks: [127.0.0.2]"})
		}
	})
}

func TestAStartWithoutEgressLeavesTheNetworkUntilItIsNeeded(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Name: "first"})
		var starts atomic.Int32
		a.Host.SetHook(func(op string, _ *fakevm.Machine) error {
			if op == string(proto.OpNetStart) {
				starts.Add(1)
			}
			return nil
		})
		create(a, model.Spec{})
		must(a.Pause(ctx, "box"))
		must(a.Resume(ctx, "box"))
		f.Pass(time.Second)
		f.Equal(starts.Load(), int32(0))
		must(execute(a.Jobs("box"), model.Command{Script: "connect a.test 443"}))
		f.Equal(remediesOf(f, a, "box"), []string{"a.test|"})
	})
}

func TestAGuestWithoutEgressIsHeardAfterARestartOrWithTheReleasedAgent(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		create(a, model.Spec{Name: "released"})
		must(a.Pause(ctx, "released"))
		a = a.Die().Serve()
		must(execute(a.Jobs("box"), model.Command{Script: "connect a.test 443"}))
		a.Host.Refuse(string(proto.OpNetAwait), proto.UnknownCall(string(proto.OpNetAwait)))
		must(a.Resume(ctx, "released"))
		must(execute(a.Jobs("released"), model.Command{Script: "connect b.test 443"}))
		f.Equal([][]string{remediesOf(f, a, "box"), remediesOf(f, a, "released")}, [][]string{{"a.test|"}, {"b.test|"}})
	})
}

func TestARemedyShowsNoSecret(t *testing.T) {
	t.Setenv("TOKEN", "Hunter2Hunter2")
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.Policy = f.Policy("secrets: {TOKEN: {env: TOKEN}}").Namespace("default")
		create(a.Serve(), model.Spec{Secrets: []string{"TOKEN"}})
		must(execute(a.Jobs("box"), model.Command{Script: "connect $TOKEN 443"}))
		f.Equal(remediesOf(f, a, "box"), []string{"|"})
	})
}
