package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"wsfs/client"
	"wsfs/internal/guest/link"
	"wsfs/internal/vmimage/boot"
	"wsfs/sandbox/firecracker"
	"wsfs/sandbox/vmm"
)

// Host is what this machine runs VMs with.
type Host struct {
	driver vmm.Driver
	reason string
	kernel *boot.Kernel
	agent  string // the path of snapd-guest
	opts   HostOptions
}

// HostOptions configures OpenHost. An empty choice is "auto".
type HostOptions struct {
	// GuestDir is where the guest kernel is installed.
	GuestDir string

	// Driver is "firecracker", "qemu", or "auto" for the first that works.
	Driver string

	// Accelerator is "kvm", "tcg" for emulation, or "auto" for KVM if it works.
	Accelerator string

	// CPUModel is "host", which is the default, "x86-64-v2" or "x86-64-v3".
	CPUModel string

	// Firecracker configures that driver. With a jailer no other is tried.
	Firecracker firecracker.Options

	// Reprobe tries KVM again, rather than trust the remembered outcome.
	Reprobe bool

	// Progress, if set, is told before a wait of several seconds.
	Progress func(string)
}

// OpenHost finds the kernel and the agent, and chooses how to run VMs.
func OpenHost(ctx context.Context, opts HostOptions) (*Host, error) {
	h := &Host{opts: opts}
	var err error
	if h.kernel, err = boot.LoadKernel(opts.GuestDir); err != nil {
		return nil, err
	}
	if h.agent, err = boot.FindAgent(); err != nil {
		return nil, err
	}
	if err := h.choose(ctx); err != nil {
		return nil, err
	}
	if err := h.pinCPU(ctx); err != nil {
		return nil, err
	}
	return h, nil
}

// Health describes the choice.
func (h *Host) Health() client.Health {
	p := h.driver.Platform()
	return client.Health{
		Driver: p.Driver, Version: p.Version, Accelerator: p.Accelerator, CPUModel: p.CPUModel,
		Jailed: h.jailed(), Reason: h.reason, Kernel: h.kernel.Release,
	}
}

func (h *Host) jailed() bool { return h.opts.Firecracker.Jailer != "" }

var errNoBoot = errors.New("a test VM did not boot")

// testShape is that of the VMs that only show whether this host works.
var testShape = vmm.Shape{MemoryMiB: minMemoryMiB, CPUs: 1, Streams: 1}

// Check boots a throw-away VM, saves it, and restores it in a new monitor, as a
// pause and a resume do.
func (h *Host) Check(ctx context.Context) error {
	return h.inTestDir(ctx, func(dir string) error {
		machine, err := h.bootTestVM(ctx, dir, bootTimeout)
		if err != nil {
			return err
		}
		ctx, cancel := answerWithin(ctx, bootTimeout)
		defer cancel()
		err = machine.Save(ctx)
		machine.Kill()
		if err != nil {
			return fmt.Errorf("a test VM booted, but could not be saved, so no sandbox could pause: %w", err)
		}
		if machine, err = h.driver.Restore(ctx, dir, testShape, h.driver.Platform()); err == nil {
			defer machine.Kill()
			err = greet(ctx, machine)
		}
		if err != nil {
			return fmt.Errorf("a test VM was saved, but could not be restored, so no sandbox could resume: %w", err)
		}
		return nil
	})
}

func (h *Host) tryBoot(ctx context.Context, limit time.Duration) error {
	return h.inTestDir(ctx, func(dir string) error {
		machine, err := h.bootTestVM(ctx, dir, limit)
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
	if err := errors.Join(makeDisks(ctx, dir, minDiskBytes), h.placeKernel(dir)); err != nil {
		return err
	}
	return use(dir)
}

// bootTestVM returns a VM whose agent has answered.
func (h *Host) bootTestVM(ctx context.Context, dir string, limit time.Duration) (vmm.Machine, error) {
	ctx, cancel := answerWithin(ctx, limit)
	defer cancel()
	machine, err := h.driver.Boot(ctx, dir, testShape)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errNoBoot, err)
	}
	if err := greet(ctx, machine); err != nil {
		machine.Kill()
		return nil, fmt.Errorf("%w: %w", errNoBoot, err)
	}
	return machine, nil
}

func answerWithin(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, limit, fmt.Errorf("no answer within %v", limit))
}

// greet is awaitAgent on a connection of its own.
func greet(ctx context.Context, machine vmm.Machine) error {
	guest := link.NewClient(dialer(machine, 0))
	defer guest.Close()
	return awaitAgent(ctx, machine, guest)
}

// awaitAgent waits until a VM answers, and else says what its console shows.
func awaitAgent(ctx context.Context, machine vmm.Machine, guest *link.Client) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case <-machine.Exited():
			cancel(errors.New("the VM ended"))
		case <-ctx.Done():
		}
	}()
	err := guest.Ready(ctx)
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("%w%s", context.Cause(ctx), lastWords(machine))
	}
	return err
}

// lastWords returns the telling part of a VM's console, to append to a message.
func lastWords(machine vmm.Machine) string {
	const limit = 400
	text := machine.Console()
	telling := text[max(0, len(text)-limit):]
	// A panic ends in pages of registers, and follows any failure of the agent.
	for _, cause := range []string{"Kernel panic", "snapd-guest:"} {
		if at := strings.LastIndex(text, cause); at >= 0 {
			telling, _, _ = strings.Cut(text[at:], "\n")
		}
	}
	if telling = strings.TrimSpace(link.Printable(telling, limit)); telling == "" {
		return ""
	}
	return " (console: " + telling + ")"
}

func dialer(machine vmm.Machine, stream int) link.DialFunc {
	return func(ctx context.Context) (net.Conn, error) { return machine.Dial(ctx, stream) }
}

func makeDisks(ctx context.Context, dir string, diskBytes int64) error {
	if err := boot.BuildRoot(ctx, filepath.Join(dir, vmm.ImageFile)); err != nil {
		return err
	}
	return boot.CreateDisk(ctx, filepath.Join(dir, vmm.DiskFile), diskBytes)
}

// placeKernel puts the kernel and the initramfs into a VM's directory.
func (h *Host) placeKernel(dir string) error {
	kernel, vsock := h.kernel.Path(), h.driver.Platform().Driver == firecracker.Name
	if vsock {
		var err error
		if kernel, err = h.kernel.ELFPath(); err != nil {
			return err
		}
	}
	return errors.Join(
		linkKernel(kernel, filepath.Join(dir, vmm.KernelFile)),
		h.kernel.WriteInitramfs(filepath.Join(dir, vmm.InitrdFile), h.agent, vsock),
	)
}

// linkKernel falls back on a copy.
func linkKernel(source, path string) error {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if os.Link(source, path) == nil {
		return nil
	}
	from, err := os.Open(source)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, from)
	return errors.Join(err, to.Close())
}
