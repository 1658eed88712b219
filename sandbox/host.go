package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/client"
	"wsfs/internal/guestlink"
	"wsfs/internal/image"
	"wsfs/internal/vmm"
	"wsfs/sandbox/qemu"
)

const (
	// probeTimeout is several times what a boot takes even without KVM.
	probeTimeout = 10 * time.Second

	// probeFile, in the guest directory, remembers the outcome of the probe.
	probeFile = "kvm.json"
)

// Host is what this machine runs VMs with.
type Host struct {
	driver vmm.Driver
	reason string
	kernel *image.Kernel
	agent  string // the path of snapd-guest
}

// HostOptions configures OpenHost.
type HostOptions struct {
	// GuestDir is where the guest kernel is installed.
	GuestDir string

	// Accelerator is "kvm", "tcg" for emulation, or "auto" for KVM if it works.
	Accelerator string

	// Reprobe tries KVM again, rather than trust the remembered outcome.
	Reprobe bool

	// Progress, if set, is told before a wait of several seconds.
	Progress func(string)
}

// OpenHost finds the kernel and the agent, and chooses how to run VMs.
func OpenHost(ctx context.Context, opts HostOptions) (*Host, error) {
	h := &Host{}
	var err error
	if h.kernel, err = image.LoadKernel(opts.GuestDir); err != nil {
		return nil, err
	}
	if h.agent, err = image.FindAgent(); err != nil {
		return nil, err
	}
	if opts.Accelerator != "tcg" {
		if h.driver, err = qemu.New(ctx, true); err != nil {
			return nil, err
		}
		outcome, err := h.proveKVM(ctx, opts)
		if h.reason = outcome.Reason; err != nil || outcome.Works {
			return h, err
		}
		if opts.Accelerator == "kvm" {
			return nil, fmt.Errorf("KVM does not work here: %s", outcome.Reason)
		}
	} else {
		h.reason = "emulation was asked for"
	}
	h.driver, err = qemu.New(ctx, false)
	return h, err
}

// Health describes the choice.
func (h *Host) Health() client.Health {
	p := h.driver.Platform()
	return client.Health{Driver: p.Driver, Version: p.Version, Accelerator: p.Accelerator, Reason: h.reason, Kernel: h.kernel.Release}
}

type probeOutcome struct {
	Setting string `json:"setting"` // all that the outcome depends on
	Works   bool   `json:"works"`
	Reason  string `json:"reason"`
}

// proveKVM boots a VM, because /dev/kvm can open and still hang a guest.
func (h *Host) proveKVM(ctx context.Context, opts HostOptions) (probeOutcome, error) {
	if err := unix.Access("/dev/kvm", unix.R_OK|unix.W_OK); errors.Is(err, unix.ENOENT) {
		return probeOutcome{Reason: "this host has no /dev/kvm"}, nil
	} else if err != nil {
		return probeOutcome{Reason: "this user may not open /dev/kvm; joining the group kvm usually allows it"}, nil
	}
	var host unix.Utsname
	if err := unix.Uname(&host); err != nil {
		return probeOutcome{}, os.NewSyscallError("uname", err)
	}
	setting := fmt.Sprint(h.driver.Platform(), " guest ", h.kernel.Release, " host ", unix.ByteSliceToString(host.Release[:]))
	path := filepath.Join(opts.GuestDir, probeFile)
	var known probeOutcome
	if text, err := os.ReadFile(path); err == nil && !opts.Reprobe && json.Unmarshal(text, &known) == nil && known.Setting == setting {
		return known, nil
	}

	if opts.Progress != nil {
		opts.Progress(fmt.Sprintf("trying to boot a VM on KVM, for up to %v", probeTimeout))
	}
	outcome := probeOutcome{Setting: setting, Works: true, Reason: "a test VM booted on KVM"}
	err := h.tryBoot(ctx, probeTimeout)
	switch {
	case ctx.Err() != nil:
		return probeOutcome{}, context.Cause(ctx)
	case errors.Is(err, errNoBoot):
		outcome.Works, outcome.Reason = false, fmt.Sprintf("on KVM %v; `snapd doctor --probe` tries again", err)
	case err != nil:
		return probeOutcome{}, err
	}
	if text, err := json.Marshal(outcome); err == nil {
		_ = os.WriteFile(path, text, 0o644) // in a read-only directory, every start probes
	}
	return outcome, nil
}

var errNoBoot = errors.New("a test VM did not boot")

// Check boots a throw-away VM.
func (h *Host) Check(ctx context.Context) error { return h.tryBoot(ctx, bootTimeout) }

func (h *Host) tryBoot(ctx context.Context, limit time.Duration) error {
	dir, err := os.MkdirTemp("", "wsfs-probe-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if err := errors.Join(makeDisks(ctx, dir, image.BusyboxHost, minDiskBytes), h.placeKernel(dir)); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("no answer within %v", limit))
	defer cancel()
	machine, err := h.driver.Boot(ctx, dir, vmm.Shape{MemoryMiB: minMemoryMiB, CPUs: 1, Streams: 1})
	if err != nil {
		return fmt.Errorf("%w: %w", errNoBoot, err)
	}
	defer machine.Kill()
	guest := guestlink.NewClient(dialer(machine, 0))
	defer guest.Close()
	if err := awaitAgent(ctx, machine, guest); err != nil {
		return fmt.Errorf("%w: %w", errNoBoot, err)
	}
	return nil
}

// awaitAgent waits until a VM answers, and else says what its console shows.
func awaitAgent(ctx context.Context, machine vmm.Machine, guest *guestlink.Client) error {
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
	if telling = strings.TrimSpace(guestlink.Printable(telling, limit)); telling == "" {
		return ""
	}
	return " (console: " + telling + ")"
}

func dialer(machine vmm.Machine, stream int) guestlink.DialFunc {
	return func(ctx context.Context) (net.Conn, error) { return machine.Dial(ctx, stream) }
}

func makeDisks(ctx context.Context, dir, imageName string, diskBytes int64) error {
	if err := image.BuildRoot(ctx, filepath.Join(dir, vmm.ImageFile), imageName); err != nil {
		return err
	}
	return image.CreateDisk(ctx, filepath.Join(dir, vmm.DiskFile), diskBytes)
}

// placeKernel puts the kernel and the initramfs into a VM's directory.
func (h *Host) placeKernel(dir string) error {
	from, err := os.Open(h.kernel.Path())
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.Create(filepath.Join(dir, vmm.KernelFile))
	if err != nil {
		return err
	}
	_, err = io.Copy(to, from)
	return errors.Join(err, to.Close(), h.kernel.WriteInitramfs(filepath.Join(dir, vmm.InitrdFile), h.agent))
}
