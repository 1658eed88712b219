package sandbox_test

import (
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
)

func update(d *fleet.Daemon, u model.Update) model.Sandbox { return must(d.Update(ctx, "box", u)) }

func hardwareOf(s model.Sandbox) model.Hardware {
	return model.Hardware{MemoryMiB: s.MemoryMiB, CPUs: s.CPUs, DiskBytes: s.DiskBytes}
}

func TestSettingsChangeInEveryState(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		must(a.Secrets().Set(ctx, model.SecretSpec{Name: "TOKEN", Value: "hush-hush"}))
		create(a, model.Spec{Env: map[string]string{"OLD": "old", "KEPT": "kept"}, Labels: map[string]string{"old": "1"}})
		box := update(a, model.Update{
			Env:     model.MapChange{Set: map[string]string{"NEW": "new"}, Remove: []string{"OLD"}},
			Labels:  model.MapChange{Set: map[string]string{"new": "2"}, Remove: []string{"old", "missing"}},
			Secrets: model.ListChange{Add: []string{"TOKEN", "TOKEN"}},
		})
		f.Equal([]any{box.Labels, box.Secrets}, []any{map[string]string{"new": "2"}, []string{"TOKEN"}})
		f.Equal(sh(a, "echo $OLD-$KEPT-$NEW-$TOKEN"), "-kept-new-hush-hush\n")
		wantError(f, errorOf(b.Update(ctx, "box", model.Update{})), errcode.Busy, `on host "a"`)

		for _, leave := range []func() (model.Sandbox, error){
			func() (model.Sandbox, error) { return a.Pause(ctx, "box") },
			func() (model.Sandbox, error) { return a.Stop(ctx, "box") },
			func() (model.Sandbox, error) {
				must(a.Start(ctx, "box"))
				a.Host.Machine("box").Crash("")
				f.Pass(lease)
				return a.Get(ctx, "box")
			},
		} {
			before := must(leave())
			f.Pass(time.Second)
			state := string(before.State)
			after := update(b, model.Update{Env: model.MapChange{Set: map[string]string{"NEW": state}}, Secrets: model.ListChange{Replace: []string{}}})
			f.Equal([]any{after.State, after.Changed, after.Host}, []any{before.State, before.Changed, ""})
		}
		must(b.Start(ctx, "box"))
		f.Equal(sh(b, "echo $NEW-$TOKEN"), "lost-\n")
		got := followEvents(f, a, model.EventOptions{})
		f.Check(got.stop())
		f.Contains(strings.Join(got.lines, "; "), "a box update label,env,secret", "b box update env,secret")
	})
}

func TestAnUpdateIsAllOrNothing(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := withPolicy(f, f.NewDaemon("a"), "egress: [a.test, '*.b.test'], caps: {memory: 1G, cpus: 2, disk: 2G, lifetime: 1h}").Serve()
		create(a, model.Spec{DiskBytes: 1 << 30})
		f.Pass(time.Minute)
		label, add := model.MapChange{Set: map[string]string{"k": "v"}}, model.ListChange{Add: []string{"a.test"}}
		for want, u := range map[string]model.Update{
			"caps.memory":     {Hardware: model.Hardware{MemoryMiB: 2048}},
			"caps.cpus":       {Hardware: model.Hardware{CPUs: 3}},
			"caps.disk":       {Hardware: model.Hardware{DiskBytes: 3 << 30}},
			"can only grow":   {Hardware: model.Hardware{DiskBytes: 1 << 29}},
			"memory must be":  {Hardware: model.Hardware{MemoryMiB: -1}},
			"has 59m left":    {TTL: new(time.Hour)},
			"caps.lifetime":   {TTL: new(time.Duration(0))},
			"between a secon": {IdlePause: new(-time.Second)},
			"--on-ttl":        {OnTTL: "explode"},
			"--auto-resume":   {AutoResume: "sometimes"},
			"egress to c.tes": {Egress: model.ListChange{Add: []string{"a.test", "c.test"}}},
			"write a host":    {Egress: model.ListChange{Add: []string{"https://a.test"}}},
			"no secret":       {Secrets: model.ListChange{Add: []string{"MISSING"}}},
			"holds no NUL":    {Env: model.MapChange{Set: map[string]string{"K": "\x00"}}},
			"another ID":      {ID: "0123"},
		} {
			u.Labels = label
			f.Contains(fmt.Sprint(errorOf(a.Update(ctx, "box", u))), want)
		}
		a.Host.Refuse(string(proto.OpNetStart), fleet.ErrInjected)
		create(a, model.Spec{Name: "offline", Cold: true})
		f.Contains(fmt.Sprint(errorOf(a.Update(ctx, "offline", model.Update{Labels: label, Egress: add}))), "not updated")
		f.Equal(len(must(a.Get(ctx, "offline")).Labels), 0)
		a.Heal()
		a.Fail(testenv.OpPut, recordKey)
		f.Contains(fmt.Sprint(errorOf(a.Update(ctx, "box", model.Update{Labels: label, Egress: add}))), "injected")
		a.Heal()
		box := must(a.Get(ctx, "box"))
		f.Equal([]any{len(box.Labels), len(box.Egress), box.Pending, box.TTL}, []any{0, 0, model.Hardware{}, time.Hour})
		f.Contains(must(execute(a.Jobs("box"), model.Command{Script: "connect a.test 80"})).stderr, "connect:")
	})
}

func TestAChangeLeavesAnOrphanedVMToItsDaemon(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.NewDaemon("a"), f.NewDaemon("b")
		for _, d := range []*fleet.Daemon{a, b} {
			d.Options.Policy = f.Policy("ports: {domain: 'https://box.test'}").Namespace("default")
			d.Serve()
		}
		create(a, model.Spec{})
		must(a.Ports("box").ExposeAll(ctx, model.PortSpec{}))
		a = a.Die()
		f.Pass(2 * lease)
		wantError(f, errorOf(b.Update(ctx, "box", model.Update{TTL: new(time.Hour)})), errcode.WrongState, "may still run")
		wantError(f, errorOf(b.Ports("box").Expose(ctx, 80, model.PortSpec{})), errcode.WrongState, "may still run")
		wantError(f, b.Ports("box").UnexposeAll(ctx), errcode.WrongState, "may still run")
		wantState(f, a.Serve(), model.Running)
	})
}

func TestATimeToLiveIsSetOrExtendedFromNow(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		f.Pass(100 * time.Second)
		f.Equal(update(a, model.Update{TTL: new(time.Minute), ExtendOnly: true}).TTL, time.Duration(0))
		f.Equal(update(a, model.Update{TTL: new(time.Hour)}).TTLLeft, time.Hour)
		f.Equal(update(a, model.Update{TTL: new(time.Minute)}).TTLLeft, time.Minute)
		f.Pass(20 * time.Second)
		f.Equal(update(a, model.Update{TTL: new(30 * time.Second), ExtendOnly: true}).TTLLeft, 40*time.Second)
		f.Equal(update(a, model.Update{TTL: new(50 * time.Second), ExtendOnly: true}).TTLLeft, 50*time.Second)
		f.Pass(49 * time.Second)
		f.Equal(must(a.Fork(ctx, "box", model.Spec{Name: "copy"})).TTLLeft, 50*time.Second)
		wantState(f, a, model.Running)
		f.Pass(3 * time.Second)
		wantError(f, errorOf(a.Get(ctx, "box")), errcode.NotFound, "time to live (TTL) of 50s")
	})
}

func TestATimeToLiveMayPauseUntilTheCapIsReached(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := withPolicy(f, f.NewDaemon("a"), "caps: {lifetime: 150s}").Serve()
		create(a, model.Spec{Lifetime: model.Lifetime{TTL: time.Minute, OnTTL: model.TTLPause, AutoResume: model.ResumeAlways}})
		for _, runs := range []time.Duration{time.Minute, time.Minute, 28 * time.Second} {
			sh(a, ":")
			f.Pass(runs - 2*time.Second)
			wantState(f, a, model.Running)
			f.Pass(5 * time.Second)
			wantState(f, a, model.Paused)
		}
		wantError(f, errorOf(a.Resume(ctx, "box")), errcode.Forbidden, "caps.lifetime")
	})
}

func TestANewCapOnTheLifetimeRemovesNothing(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		f.Pass(2 * time.Minute)
		a.SetPolicy(f.Policy("namespaces: {default: {caps: {lifetime: 1m}}}").Namespace("default"))
		f.Pass(5 * time.Second)
		wantState(f, a, model.Paused)
		wantError(f, errorOf(a.Resume(ctx, "box")), errcode.Forbidden, "caps.lifetime")
		a.SetPolicy(f.Policy("namespaces: {default: {caps: {lifetime: 1h}}}").Namespace("default"))
		must(a.Resume(ctx, "box"))
	})
}

func TestGoingBackToRemovalNeitherRemovesAtOnceNorPassesTheCap(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := withPolicy(f, f.NewDaemon("a"), "caps: {lifetime: 150s}").Serve()
		create(a, model.Spec{Lifetime: model.Lifetime{TTL: time.Minute, OnTTL: model.TTLPause}})
		f.Pass(65 * time.Second)
		update(a, model.Update{OnTTL: model.TTLRemove})
		must(a.Resume(ctx, "box"))
		f.Pass(55 * time.Second)
		update(a, model.Update{OnTTL: model.TTLPause})
		f.Pass(10 * time.Second)

		f.Equal(must(a.Resume(ctx, "box")).TTLLeft, time.Minute)
		update(a, model.Update{OnTTL: model.TTLRemove})
		f.Pass(35 * time.Second)
		wantState(f, a, model.Paused)
		wantError(f, errorOf(a.Resume(ctx, "box")), errcode.Forbidden, "caps.lifetime")
	})
}

func TestWhatATimeToLiveHasStoppedExpires(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Lifetime: model.Lifetime{TTL: time.Minute, OnTTL: model.TTLStop, ExpirePaused: 2 * time.Minute}})
		f.Pass(170 * time.Second)
		wantState(f, a, model.Stopped)
		f.Pass(lease + 15*time.Second)
		wantError(f, errorOf(a.Get(ctx, "box")), errcode.NotFound, "--expire-paused")
	})
}

func TestIdleTimeWakingAndExpiryFollowAnUpdate(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{})
		f.Pass(2 * time.Minute)
		update(a, model.Update{IdlePause: new(time.Minute), AutoResume: model.ResumeNever, ExpirePaused: new(time.Minute)})
		f.Pass(55 * time.Second)
		wantState(f, a, model.Running)
		f.Pass(25 * time.Second)
		wantError(f, errorOf(execute(a.Jobs("box"), model.Command{Script: ":"})), errcode.WrongState, "is paused")

		update(a, model.Update{ExpirePaused: new(time.Duration(0))})
		f.Pass(3 * time.Minute)
		wantState(f, a, model.Paused)
		update(a, model.Update{ExpirePaused: new(time.Minute)})
		f.Pass(lease + time.Second)
		wantError(f, errorOf(a.Get(ctx, "box")), errcode.NotFound, "--expire-paused")
	})
}

func TestHardwareChangesAtTheNextBoot(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		small, large := model.Hardware{MemoryMiB: 192, CPUs: 1, DiskBytes: 64 << 20}, model.Hardware{MemoryMiB: 256, CPUs: 2, DiskBytes: 96 << 20}
		want := func(s model.Sandbox, now, pending model.Hardware) {
			f.Helper()
			f.Equal([]model.Hardware{hardwareOf(s), s.Pending}, []model.Hardware{now, pending})
		}
		create(a, model.Spec{MemoryMiB: small.MemoryMiB, DiskBytes: small.DiskBytes, Env: map[string]string{"K": "old"}})
		sh(a, "write /kept yes; sync")
		want(update(a, model.Update{Hardware: large}), small, large)
		f.Equal(must(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "small"})).MemoryMiB, small.MemoryMiB)
		want(must(a.Fork(ctx, "box", model.Spec{Name: "warm"})), small, large)
		want(must(a.Fork(ctx, "box", model.Spec{Name: "cold", Cold: true, CPUs: 3})), model.Hardware{MemoryMiB: 256, CPUs: 3, DiskBytes: 96 << 20}, model.Hardware{})

		// A boot that fails leaves the memory fit for a resume.
		must(a.Pause(ctx, "box"))
		a.Host.Refuse(string(proto.OpFeatures), fleet.ErrInjected)
		f.Contains(fmt.Sprint(errorOf(a.ResumeCold(ctx, "box"))), "injected")
		a.Heal()
		want(must(a.Resume(ctx, "box")), small, large)

		must(a.Stop(ctx, "box"))
		want(must(a.Start(ctx, "box")), large, model.Hardware{})
		must(a.Pause(ctx, "box"))
		want(must(a.Resume(ctx, "box")), large, model.Hardware{})

		update(a, model.Update{Env: model.MapChange{Set: map[string]string{"K": "new"}}})
		want(must(a.Rollback(ctx, "box", "small", model.RollbackOptions{})), small, large)
		want(must(a.Rollback(ctx, "box", "small", model.RollbackOptions{Cold: true})), large, model.Hardware{})
		f.Equal(sh(a, "cat /kept; echo $K"), "yes\nnew\n")
	})
}

// holdConnections keeps each connection open until the other side ends it.
func holdConnections(t *testing.T) (port int, opened, ended chan struct{}) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	opened, ended = make(chan struct{}, 8), make(chan struct{}, 8)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			opened <- struct{}{}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(io.Discard, conn)
				ended <- struct{}{}
			}()
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port, opened, ended
}

func TestOpenConnectionsObeyAnUpdateAndANewPolicy(t *testing.T) {
	port, opened, ended := holdConnections(t)
	f := fleet.New(t)
	const network = "private_networks: [127.0.0.1]\nhosts: {a.test: 127.0.0.1, b.test: 127.0.0.1}\n"
	a := f.NewDaemon("a")
	a.Options.Policy = f.Policy(network).Namespace("default")
	a.Serve()
	create(a, model.Spec{})
	jobs := a.Jobs("box")
	connect := func(host string) model.Command { return model.Command{Script: fmt.Sprint("connect ", host, " ", port)} }
	refused := func(host string) { f.Equal(must(execute(jobs, connect(host))).ExitCode, 1) }
	refused("a.test")

	update(a, model.Update{Egress: model.ListChange{Replace: []string{"a.test:*", "b.test:*", "127.0.0.0/30:*"}}})
	open := map[string]string{}
	for _, host := range []string{"a.test", "b.test", "127.0.0.1"} {
		open[host] = must(jobs.Detach(ctx, connect(host))).ID
		<-opened
	}
	wantCut := func(host string) {
		f.Helper()
		<-ended
		f.Equal(must(jobs.Wait(ctx, open[host], time.Minute)).ExitCode, 1)
		refused(host)
		delete(open, host)
		for _, id := range open {
			f.Equal(must(jobs.Wait(ctx, id, 0)).Done, false)
		}
	}
	update(a, model.Update{Egress: model.ListChange{Remove: []string{"A.test:*"}}})
	wantCut("a.test")
	a.SetPolicy(f.Policy(network + "namespaces: {default: {egress: ['*.test:*']}}").Namespace("default"))
	wantCut("127.0.0.1")
	f.Contains(strings.Join(must(a.Get(ctx, "box")).Problems, ""), "the policy has changed", "127.0.0.0/30")
	a.SetPolicy(f.Policy("hosts: {b.test: 127.0.0.1}").Namespace("default"))
	wantCut("b.test") // its address is private again
}

func TestASandboxIsPausedWhenItsBucketIsWithdrawn(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Workspace: "s3://bucket/data"})
		create(a, model.Spec{Name: "large", MemoryMiB: 1024})
		a.SetPolicy(f.Policy("namespaces: {default: {caps: {memory: 512M}}}").Namespace("default"))
		f.Pass(time.Second)
		wantNotice(f, wantState(f, a, model.Paused).Notices, "the policy has changed", "buckets")
		f.Equal(shIn(a.Jobs("large"), "echo runs"), "runs\n")

		must(a.Stop(ctx, "large"))
		wantError(f, errorOf(a.Start(ctx, "large")), errcode.Forbidden, "caps.memory")
		must(a.Update(ctx, "large", model.Update{Hardware: model.Hardware{MemoryMiB: 512}}))
		must(a.Start(ctx, "large"))
	})
}

func TestAGuestWithTheReleasedAgentPausesWhenIdle(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		a.Host.Refuse(string(proto.OpActivity), proto.UnknownCall(string(proto.OpActivity)))
		create(a, idleAfterAMinute)
		must(a.Jobs("box").Detach(ctx, model.Command{Script: "loop; append log line; sleep 1", Service: true}))
		f.Pass(80 * time.Second)
		wantState(f, a, model.Paused)
	})
}
