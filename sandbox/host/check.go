package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/vmm"
)

var errNoBoot = errors.New("a test VM did not boot")

const testTimeout = 2 * time.Minute

// testShape is that of the VMs that only show whether this host works.
var testShape = vmm.Shape{MemoryMiB: 192, CPUs: 1, Streams: 1}

// testVM is one of the two ways to run a test VM.
type testVM interface {
	boot(ctx context.Context) (vmm.Machine, error)
	save(ctx context.Context, machine vmm.Machine) error
	restore(ctx context.Context, saved vmm.Platform) (vmm.Machine, error)
}

// wholeTest runs a test VM on the whole files in its directory.
type wholeTest struct {
	driver vmm.Driver
	dir    string
}

func (t wholeTest) boot(ctx context.Context) (vmm.Machine, error) {
	return t.driver.Boot(ctx, t.dir, testShape)
}

func (t wholeTest) save(ctx context.Context, machine vmm.Machine) error { return machine.Save(ctx) }

func (t wholeTest) restore(ctx context.Context, saved vmm.Platform) (vmm.Machine, error) {
	return t.driver.Restore(ctx, t.dir, testShape, saved)
}

// Check boots a throw-away VM, saves it, and restores it in a new monitor, as a
// pause and a resume do. The VM gets its files in the way that sandboxes will.
func (h *Host) Check(ctx context.Context) error {
	return h.inTestDir(ctx, func(dir string) error {
		var vm testVM = wholeTest{h, dir}
		if h.WholeFiles() == nil {
			served, err := h.newServedTest(dir)
			if err != nil {
				return err
			}
			defer served.close()
			vm = served
		}
		machine, err := bootTestVM(ctx, vm, testTimeout)
		if err != nil {
			return err
		}
		ctx, cancel := answerWithin(ctx, testTimeout)
		defer cancel()
		err = vm.save(ctx, machine)
		machine.Kill()
		if err != nil {
			return fmt.Errorf("a test VM booted, but could not be saved, so no sandbox could pause: %w", err)
		}
		if machine, err = vm.restore(ctx, h.Platform()); err == nil {
			defer machine.Kill()
			err = ping(ctx, machine)
		}
		if err != nil {
			return fmt.Errorf("a test VM was saved, but could not be restored, so no sandbox could resume: %w", err)
		}
		return nil
	})
}

func (h *Host) tryBoot(ctx context.Context, limit time.Duration) error {
	return h.inTestDir(ctx, func(dir string) error {
		machine, err := bootTestVM(ctx, wholeTest{h, dir}, limit)
		if err == nil {
			machine.Kill()
		}
		return err
	})
}

// inTestDir runs use on a temporary directory with the files that a VM boots from.
func (h *Host) inTestDir(ctx context.Context, use func(dir string) error) error {
	parent := os.TempDir()
	if h.jailed() {
		parent = h.opts.GuestDir // a jail holds devices, which /tmp often forbids
	}
	dir, err := os.MkdirTemp(parent, "wsfs-probe-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if err := errors.Join(h.makeTestDisks(ctx, dir), h.PlaceKernel(dir)); err != nil {
		return err
	}
	return use(dir)
}

// bootTestVM returns a VM whose agent has answered.
func bootTestVM(ctx context.Context, vm testVM, limit time.Duration) (vmm.Machine, error) {
	ctx, cancel := answerWithin(ctx, limit)
	defer cancel()
	machine, err := vm.boot(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errNoBoot, err)
	}
	if err := ping(ctx, machine); err != nil {
		machine.Kill()
		return nil, fmt.Errorf("%w: %w", errNoBoot, err)
	}
	return machine, nil
}

func answerWithin(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, limit, fmt.Errorf("no answer within %v", limit))
}

// ping waits until a VM answers.
func ping(ctx context.Context, machine vmm.Machine) error {
	agent := link.NewClient(guest.Dialer(machine, proto.ControlStream))
	defer agent.Close()
	return guest.AwaitAgent(ctx, machine, agent)
}

func (h *Host) makeTestDisks(ctx context.Context, dir string) error {
	if err := h.MakeBuiltInImage(ctx, filepath.Join(dir, vmm.ImageFile)); err != nil {
		return err
	}
	return h.MakeDisk(ctx, filepath.Join(dir, vmm.DiskFile), 64<<20)
}
