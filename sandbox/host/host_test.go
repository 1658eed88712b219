package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv"
	"wsfs/internal/vmimage/boot"
	"wsfs/sandbox/firecracker"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/vmm"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// This takes a driver where no command can. It is Firecracker if that is named.
func TestAGuestAnswersAfterSavesThatWereGivenUp(t *testing.T) {
	testenv.RequireVM(t)
	const streams = 16
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	defer cancel()
	h := &Host{opts: Options{GuestDir: must(boot.DefaultDir()), Accelerator: vmm.TCG, CPUModel: vmm.BaselineV3}}
	if path := os.Getenv("SNAPD_FIRECRACKER"); path != "" {
		h.opts.Driver, h.opts.Firecracker.Path = firecracker.Name, path
	}
	h.kernel, h.opts.Agent = must(boot.LoadKernel(h.opts.GuestDir)), testenv.Binary(t, "snapd-guest")
	must(0, h.choose(ctx))
	must(0, h.setCPUModel(ctx))
	dir := t.TempDir()
	must(0, errors.Join(h.makeTestDisks(ctx, dir), h.PlaceKernel(dir)))
	machine := must(h.Boot(ctx, dir, vmm.Shape{MemoryMiB: 128 + 4*streams, CPUs: 1, Streams: streams}))
	defer machine.Kill()
	agent := link.NewClient(guest.Dialer(machine, proto.ControlStream))
	defer agent.Close()
	must(0, guest.AwaitAgent(ctx, machine, agent))

	if h.opts.Driver != firecracker.Name {
		// "dd" keeps it out of core dumps, and "mg" would let the host merge its pages with others'.
		_, memory, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/smaps", machine.PID())))), filepath.Join(dir, vmm.MemoryFile))
		_, flags, _ := strings.Cut(memory, "VmFlags:")
		if flags, _, _ = strings.Cut(flags, "\n"); !strings.Contains(flags, " dd") || strings.Contains(flags, " mg") {
			t.Errorf("the guest's memory has the flags %q", flags)
		}
	}

	// A call that waits throughout must be answered in the end.
	script := "until [ -e /tmp/go ]; do sleep 0.2; done; grep -qw avx2 /proc/cpuinfo && ! grep -qw rdrand /proc/cpuinfo"
	start := func(id, script string) {
		must(agent.Start(ctx, proto.Start{ID: id, Argv: []string{"/bin/sh", "-c", script}, Env: []string{"PATH=/bin"}, Dir: "/"}))
	}
	start("waiter", script)
	var waiter proto.Job
	waited := make(chan error, 1)
	go func() {
		var err error
		waiter, err = agent.Wait(ctx, "waiter", time.Hour)
		waited <- err
	}()
	givenUp, giveUp := context.WithCancel(ctx)
	giveUp()
	for _, limit := range []context.Context{givenUp, givenUp, ctx, givenUp} {
		if err := machine.Save(limit); (err == nil) != (limit == ctx) {
			t.Fatalf("save: %v", err)
		}
		must(0, machine.Continue(ctx))
		must(0, agent.Ready(ctx))
	}
	start("go", "touch /tmp/go")
	if err := <-waited; err != nil || !waiter.Done || waiter.ExitCode != 0 {
		t.Errorf("the check of the CPU's features ended with %+v, %v", waiter, err)
	}

	// The last stream leads to the guest, whose kernel opens a mount with a request.
	asked, heard := context.WithCancel(ctx)
	defer heard()
	relay := link.NewRelay(func([]byte, func([]byte)) { heard() }, nil)
	relay.Connect(guest.Dialer(machine, streams-1))
	err := agent.Mount(asked, proto.Mount{Stream: streams - 1, Path: "/mnt"})
	if must(0, relay.Disconnect(ctx)); !errors.Is(err, context.Canceled) {
		t.Errorf("a mount on the last stream: %v", err)
	}
}
