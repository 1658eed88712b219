package host

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/sandbox/firecracker"
	"wsfs/sandbox/qemu"
	"wsfs/sandbox/vmm"
)

const (
	// probeTimeout is several times what a boot takes even without KVM. A driver
	// with nothing to fall back on gets lastProbeTimeout.
	probeTimeout     = 10 * time.Second
	lastProbeTimeout = time.Minute

	// probeDir, in the guest directory, has a file for each setting that was tried.
	probeDir = "probes"
)

// choose settles on the first that is allowed and works of Firecracker, QEMU on
// KVM, and QEMU's emulation.
func (h *Host) choose(ctx context.Context) (err error) {
	o := h.opts
	onlyFirecracker, onlyKVM := o.Driver == firecracker.Name || h.jailed(), o.Accelerator == vmm.KVM
	var reasons []string
	defer func() { h.reason = strings.Join(reasons, "; ") }()
	// try reports whether h.Driver is the one, or else that the search has failed.
	try := func(name string, last bool) (settled bool) {
		var outcome probeOutcome
		if outcome, err = h.proveKVM(ctx, last); err != nil {
			return true
		}
		if reasons = append(reasons, name+": "+outcome.Reason); !outcome.Works && last {
			err = errors.New("cannot run VMs as asked: " + strings.Join(reasons, "; "))
		}
		return outcome.Works || last
	}

	if onlyFirecracker || o.Driver != "qemu" && o.Accelerator != vmm.TCG {
		if h.Driver, err = firecracker.New(ctx, o.Firecracker, vmm.HostCPU); err == nil {
			_, err = h.kernel.ELFPath()
		}
		switch {
		case err != nil && (onlyFirecracker || o.Firecracker.Path != "" || len(o.Firecracker.Older) > 0):
			return err
		case err != nil:
			reasons = append(reasons, "Firecracker: "+err.Error())
		case try("Firecracker", onlyFirecracker):
			return err
		}
	}
	if o.Accelerator == vmm.TCG {
		reasons = append(reasons, "emulation was asked for")
	} else if h.Driver, err = qemu.New(ctx, true, vmm.HostCPU); err != nil {
		return errors.New(strings.Join(append(reasons, err.Error()), "; "))
	} else if try("QEMU", onlyKVM) {
		return err
	}
	h.Driver, err = qemu.New(ctx, false, vmm.HostCPU)
	return err
}

// setCPUModel follows the choice, so that one probe serves every CPU model.
func (h *Host) setCPUModel(ctx context.Context) (err error) {
	switch p, model := h.Platform(), h.opts.CPUModel; {
	case model == "" || model == p.CPUModel:
	case p.Driver == firecracker.Name:
		h.Driver, err = firecracker.New(ctx, h.opts.Firecracker, model)
	default:
		h.Driver, err = qemu.New(ctx, p.Accelerator == vmm.KVM, model)
	}
	return err
}

type probeOutcome struct {
	Setting string `json:"setting"` // all that the outcome depends on
	Works   bool   `json:"works"`
	Reason  string `json:"reason"`
}

// proveKVM boots a VM, because /dev/kvm can open and still hang a guest. For the
// last driver that is allowed, it takes no earlier failure for an answer.
func (h *Host) proveKVM(ctx context.Context, last bool) (probeOutcome, error) {
	if err := unix.Access("/dev/kvm", unix.R_OK|unix.W_OK); errors.Is(err, unix.ENOENT) {
		return probeOutcome{Reason: "this host has no /dev/kvm"}, nil
	} else if err != nil {
		return probeOutcome{Reason: "this user may not open /dev/kvm, which joining the group kvm usually allows"}, nil
	}
	setting, err := h.probeSetting()
	if err != nil {
		return probeOutcome{}, err
	}
	path := filepath.Join(h.opts.GuestDir, probeDir, fmt.Sprintf("%.8x.json", sha256.Sum256([]byte(setting))))
	var known probeOutcome
	if text, err := os.ReadFile(path); err == nil && json.Unmarshal(text, &known) == nil &&
		known.Setting == setting && !h.opts.Reprobe && (known.Works || !last) {
		return known, nil
	}

	limit := probeTimeout
	if last {
		limit = lastProbeTimeout
	}
	if h.opts.Progress != nil {
		h.opts.Progress(fmt.Sprintf("trying to boot a VM with %s on KVM, for up to %v", h.Platform().Driver, limit))
	}
	outcome := probeOutcome{Setting: setting, Works: true, Reason: "a test VM booted on KVM"}
	switch err := h.tryBoot(ctx, limit); {
	case ctx.Err() != nil:
		return probeOutcome{}, context.Cause(ctx)
	case errors.Is(err, errNoBoot):
		outcome.Works, outcome.Reason = false, fmt.Sprintf("on KVM %v (`snapd doctor --probe` tries again)", err)
	case err != nil:
		return probeOutcome{}, err
	}
	if text, err := json.Marshal(outcome); err == nil && os.MkdirAll(filepath.Dir(path), 0o755) == nil {
		_ = os.WriteFile(path, text, 0o644) // in a read-only directory, every start probes
	}
	return outcome, nil
}

func (h *Host) probeSetting() (string, error) {
	var host unix.Utsname
	if err := unix.Uname(&host); err != nil {
		return "", os.NewSyscallError("uname", err)
	}
	p := h.Platform()
	setting := fmt.Sprint(p, " guest ", h.kernel.Release, " host ", unix.ByteSliceToString(host.Release[:]))
	if p.Driver == firecracker.Name {
		o := h.opts.Firecracker // the older ones play no part in a boot
		setting += fmt.Sprintf(" {%s %s %d %d} %v", o.Path, o.Jailer, o.UID, o.GID, h.kernel.Vsock)
	}
	return setting, nil
}
