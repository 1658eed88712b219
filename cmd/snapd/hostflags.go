package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/sandbox/firecracker"
	"wsfs/sandbox/host"
	"wsfs/sandbox/vmm"
)

// hostFlags are the settings that choose how VMs run.
type hostFlags struct {
	opts       host.Options
	jailerUser string
}

func (f *hostFlags) register(flags *pflag.FlagSet) {
	o := &f.opts
	flags.StringVar(&o.Driver, "driver", "auto", "firecracker, qemu, or auto for the first of them that boots")
	flags.StringVar(&o.Accelerator, "accel", "auto", "kvm, tcg for emulation, or auto for KVM if it boots")
	flags.StringVar(&o.CPUModel, "cpu-model", vmm.HostCPU, "the CPU of new VMs: host, or x86-64-v2 or x86-64-v3 to resume on other CPUs")
	flags.BoolVar(&o.WholeFiles, "whole-files", false, "copy each VM's memory and disks to this host and back, rather than serve them from the store")
	flags.StringVar(&o.Firecracker.Path, "firecracker", "", "the `PATH` of Firecracker ($SNAPD_FIRECRACKER; default from $PATH)")
	flags.StringVar(&o.Firecracker.Jailer, "jailer", "", "run Firecracker under the jailer at this `PATH`; needs root")
	flags.StringVar(&f.jailerUser, "jailer-user", "", "the `UID:GID` that a jailed Firecracker runs as")
	flags.StringArrayVar(&o.Firecracker.Older, "older-firecracker", nil, "the `PATH` of an earlier Firecracker, to resume the VMs that it paused; repeatable")
	flags.StringArrayVar(&o.Firecracker.OlderJailers, "older-jailer", nil, "with --jailer, the `PATH` of an earlier Firecracker's own jailer; repeatable")
}

// check validates the flags, and fills in the remaining settings.
func (f *hostFlags) check() error {
	o := &f.opts
	jailed, keepsOlder := o.Firecracker.Jailer != "", len(o.Firecracker.Older) > 0
	switch {
	case !slices.Contains([]string{"auto", firecracker.Name, "qemu"}, o.Driver):
		return cli.Usagef("--driver is auto, firecracker or qemu")
	case !slices.Contains([]string{"auto", vmm.KVM, vmm.TCG}, o.Accelerator):
		return cli.Usagef("--accel is auto, kvm or tcg")
	case !slices.Contains(vmm.CPUModels, o.CPUModel):
		return cli.Usagef("--cpu-model is one of %s", strings.Join(vmm.CPUModels, ", "))
	case (jailed || o.Driver == firecracker.Name) && o.Accelerator == vmm.TCG:
		return cli.Usagef("Firecracker needs KVM; --accel tcg is for QEMU")
	case (jailed || keepsOlder || o.Firecracker.Path != "") && o.Driver == "qemu":
		return cli.Usagef("--firecracker, --older-firecracker and --jailer do not go with --driver qemu")
	case (jailed && keepsOlder) != (len(o.Firecracker.OlderJailers) > 0):
		return cli.Usagef("--older-jailer is needed if both --jailer and --older-firecracker are given, and only then")
	case jailed != (f.jailerUser != ""):
		return cli.Usagef("--jailer and --jailer-user UID:GID need each other")
	case jailed:
		user, group, _ := strings.Cut(f.jailerUser, ":")
		uid, badUser := strconv.ParseUint(user, 10, 31)
		gid, badGroup := strconv.ParseUint(group, 10, 31)
		if badUser != nil || badGroup != nil || uid == 0 || gid == 0 {
			return cli.Usagef("--jailer-user is UID:GID, two numbers above 0 that nothing else on this host uses")
		}
		o.Firecracker.UID, o.Firecracker.GID = int(uid), int(gid)
	}
	o.Firecracker.Path = cmp.Or(o.Firecracker.Path, os.Getenv("SNAPD_FIRECRACKER"))
	return checkArchitecture()
}

// checkArchitecture fails on a host that cannot run sandboxes. Call it before advising the user to
// install a kernel or a monitor, which would not help there.
func checkArchitecture() error {
	if runtime.GOARCH != "amd64" {
		return fmt.Errorf("sandboxes run only on amd64, and this host is %s; "+
			"wsfs works here, and so do the commands that call a daemon on another host ($SNAPD_URL)", runtime.GOARCH)
	}
	return nil
}

// open chooses the monitor and the accelerator. Call check first.
func (f *hostFlags) open(ctx context.Context, reprobe bool) (*host.Host, error) {
	opts := f.opts
	opts.Reprobe, opts.Progress = reprobe, func(message string) { cli.Say("snapd", slog.LevelInfo, message) }
	return host.Open(ctx, opts)
}

func describeDriver(h client.Health) string {
	name, how := "QEMU", "emulating"
	if h.Driver == firecracker.Name {
		name = "Firecracker"
	}
	if h.Accelerator == vmm.KVM {
		how = "on KVM"
	}
	if h.Jailed {
		how += ", jailed"
	}
	return fmt.Sprintf("%s %s %s (%s)", name, h.Version, how, h.Reason)
}

func healthOf(c host.Choice) client.Health {
	return client.Health{
		Driver: c.Driver, Version: c.Version, Accelerator: c.Accelerator, CPUModel: c.CPUModel,
		Jailed: c.Jailed, Reason: c.Reason, Kernel: c.Kernel,
	}
}
