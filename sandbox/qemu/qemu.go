// Package qemu runs sandboxes on QEMU's microvm machine, with KVM or emulated.
package qemu

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"

	"wsfs/sandbox/vmm"
)

const (
	program     = "qemu-system-x86_64"
	machineType = "microvm"

	// A guest's kernel fills each serial port's queue with pages as it boots, and panics if it runs
	// out of memory.
	streamMemoryMiB = 4
	leastMemoryMiB  = 128

	// Before 11.1, QEMU let a guest make every virtio queue 1,024 entries long. A QEMU
	// that has this property loads the state of such a guest only if it is set.
	queueSizeProperty = "x-override-queue-size"
)

type driver struct {
	path     string
	platform vmm.Platform

	hasQueueSizeProperty bool

	// These are set by On.
	served *vmm.Served
	launch vmm.Launch
}

// New returns a driver for the QEMU on PATH, which boots VMs with the given CPU model. With kvm it
// uses KVM, and the caller must have checked that KVM works.
func New(ctx context.Context, kvm bool, cpuModel string) (vmm.Driver, error) {
	if runtime.GOARCH != "amd64" {
		return nil, fmt.Errorf("the QEMU driver runs on amd64 only, and this host is %s", runtime.GOARCH)
	}
	path, err := exec.LookPath(program)
	if err != nil {
		return nil, errors.New(program + " is not on PATH; install the package qemu-system-x86")
	}
	out, err := exec.CommandContext(ctx, path, "--version").Output()
	if err != nil {
		return nil, fmt.Errorf("%s --version: %w", path, err)
	}
	platform := vmm.Platform{Driver: "qemu", Version: vmm.FindVersion(out), Accelerator: vmm.TCG, CPUModel: cpuModel}
	if kvm {
		platform.Accelerator = vmm.KVM
	}
	if platform, err = vmm.HostProcessor().Complete(platform); err != nil {
		return nil, err
	}
	properties, err := exec.CommandContext(ctx, path, "-device", "virtio-mmio,help").Output()
	if err != nil {
		return nil, fmt.Errorf("%s -device virtio-mmio,help: %w", path, err)
	}
	return &driver{path: path, platform: platform, hasQueueSizeProperty: bytes.Contains(properties, []byte(queueSizeProperty))}, nil
}

func (d *driver) Platform() vmm.Platform { return d.platform }

// CanRestore refuses state from a later QEMU. The microvm machine type is not versioned, so a later
// QEMU may save state that an earlier one cannot read.
func (d *driver) CanRestore(saved vmm.Platform) error {
	if err := vmm.HostProcessor().CanRestore(saved, d.platform); err != nil {
		return err
	}
	if slices.Compare(vmm.Release(saved.Version), vmm.Release(d.platform.Version)) > 0 {
		return fmt.Errorf("it was saved by QEMU %s, and this host has the older %s", saved.Version, d.platform.Version)
	}
	return nil
}

func (d *driver) Restored(saved vmm.Platform) vmm.Platform { return saved.RestoredOn(d.platform) }

func (d *driver) Boot(ctx context.Context, dir string, shape vmm.Shape) (vmm.Machine, error) {
	if need := leastMemoryMiB + streamMemoryMiB*shape.Streams; shape.MemoryMiB < need {
		return nil, fmt.Errorf("on QEMU, a guest with this many mounts needs %d MiB; give it more memory, or fewer mounts", need)
	}
	// A reboot or panic ends the monitor. The other options skip probing for absent hardware.
	cmdline := "console=ttyS0 quiet reboot=t panic=-1 pci=off i8042.noaux i8042.nokbd cryptomgr.notests no_timer_check"
	if d.platform.Accelerator == vmm.TCG {
		// Calibrating the TSC can hang on a busy host. An emulated CPU does not speculate, so the
		// mitigations for speculation would only cost time. So would readiness for the CPU that
		// cpuCount leaves room for.
		cmdline += fmt.Sprintf(" tsc_early_khz=%d tsc=reliable mitigations=off nr_cpus=%d", tscKHz(), shape.CPUs)
		// The emulator forgets its address translations at each switch between processes, so these
		// shorten the page walks and the kernel's code around a switch.
		cmdline += " no5lvl preempt=none cgroup_disable=pressure"
	}
	args := append(d.hardware(dir, shape, d.platform), "-kernel", vmm.KernelFile, "-initrd", vmm.InitrdFile, "-append", cmdline)
	m, err := d.start(ctx, dir, args)
	if err != nil {
		return nil, err
	}
	return m, nil
}

func (d *driver) Restore(ctx context.Context, dir string, shape vmm.Shape, saved vmm.Platform) (vmm.Machine, error) {
	if err := d.CanRestore(saved); err != nil {
		return nil, err
	}
	state, err := os.ReadFile(filepath.Join(dir, vmm.DevicesFile))
	if err != nil {
		return nil, err
	}
	firmware, err := placeFirmware(dir, state)
	if err != nil {
		return nil, err
	}
	// The kernel is in RAM already, but its boot ROM is part of the device state.
	args := slices.Concat(d.hardware(dir, shape, saved), firmware, []string{"-option-rom", "linuxboot_dma.bin", "-incoming", "defer"})
	m, err := d.start(ctx, dir, args)
	if err != nil {
		return nil, err
	}
	if err = m.load(ctx, state); err == nil {
		err = m.Continue(ctx)
	}
	if err != nil {
		return nil, m.Abandon(fmt.Errorf("load the state that QEMU %s saved into QEMU %s: %w", saved.Version, d.platform.Version, err))
	}
	return m, nil
}

// cpuEmulated hides the CPU features that advertise a fast REP MOVSB. Guests would use it to copy
// and clear memory, and the emulator runs it one byte at a time.
const cpuEmulated = "max,-erms,-fsrm"

const cpuV2 = "qemu64,enforce,-svm,+aes,+pclmulqdq,+popcnt,+sse4.1,+sse4.2,+ssse3"

var baselines = map[string]string{
	vmm.BaselineV2: cpuV2,
	// Without XSAVEOPT, QEMU 7.2 does not let an emulated guest turn XSAVE on.
	vmm.BaselineV3: cpuV2 + ",+abm,+avx,+avx2,+bmi1,+bmi2,+f16c,+fma,+movbe,+xsave,+xsaveopt",
}

// cpuCount leaves room for a second emulated CPU. If there can be only one, QEMU 7.2 leaves out the
// guest's memory barriers, although its devices run on other threads. The guest can then miss an
// interrupt of its disk, and wait for ever.
func cpuCount(shape vmm.Shape, p vmm.Platform) string {
	if p.Accelerator == vmm.TCG && shape.CPUs == 1 {
		return "1,maxcpus=2"
	}
	return strconv.Itoa(shape.CPUs)
}

// hardware describes the machine. Saved VMs depend on every device here.
func (d *driver) hardware(dir string, shape vmm.Shape, p vmm.Platform) []string {
	accel, cpu := "tcg,tb-size=256", cpuEmulated
	if p.Accelerator == vmm.KVM {
		accel, cpu = "kvm", "host"
	}
	if baseline, ok := baselines[p.CPUModel]; ok {
		cpu = baseline
	}
	memory, image, disk, modules := d.backing(shape)
	args := []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
		// Merged pages would let a guest time what others have, and a core dump would fetch all the memory.
		"-machine", machineType + ",acpi=on,rtc=on,memory-backend=ram,mem-merge=off,dump-guest-core=off",
		"-accel", accel, "-cpu", cpu, "-smp", cpuCount(shape, p), "-m", strconv.Itoa(shape.MemoryMiB),
		"-object", memory,
		"-qmp", "unix:" + commandSocket + ",server=on,wait=off",
		"-qmp", "unix:" + eventSocket + ",server=on,wait=off",
		"-global", "virtio-mmio.force-legacy=false",
		"-drive", "if=none,id=image,format=raw,readonly=on,file=" + image,
		"-device", "virtio-blk-device,drive=image",
		// With this cache, a guest's flush syncs the file. For werror, see retryFailedWrites.
		"-drive", "if=none,id=disk,format=raw,discard=unmap,cache=writeback,werror=stop,file=" + disk,
		"-device", "virtio-blk-device,drive=disk",
		"-device", fmt.Sprintf("virtio-serial-device,max_ports=%d", shape.Streams+1),
	}
	if d.hasQueueSizeProperty {
		args = append(args, "-global", "virtio-mmio."+queueSizeProperty+"=1024")
	}
	for stream := range shape.Streams {
		args = append(args,
			"-chardev", fmt.Sprintf("socket,id=stream%d,path=%s,server=on,wait=off", stream, streamSocket(stream)),
			"-device", fmt.Sprintf("virtserialport,chardev=stream%d,nr=%d", stream, stream+1))
	}
	if d.served.HasModules(dir) {
		// With a geometry, QEMU does not read the disk to guess one.
		args = append(args,
			"-drive", "if=none,id=modules,format=raw,readonly=on,file="+modules,
			"-device", "virtio-blk-device,drive=modules,cyls=1,heads=1,secs=1")
	}
	return args
}

func streamSocket(stream int) string { return fmt.Sprintf("stream%d.sock", stream) }
