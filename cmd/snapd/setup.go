package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/internal/vmimage/boot"
	"wsfs/sandbox/firecracker"
	"wsfs/sandbox/host"
	"wsfs/sandbox/qemu"
	"wsfs/sandbox/vmm"
)

func (a *app) setupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "setup", Short: "Get a guest kernel, without root", Args: cobra.NoArgs,
		Long: "Unpack Debian's or Ubuntu's kernel package, or the kernel that is given, into $SNAPD_GUEST_DIR\n" +
			"(default $XDG_CACHE_HOME/wsfs/guest). Nothing is installed on this host.",
	}
	var from boot.Source
	cmd.Flags().StringArrayVar(&from.Files, "kernel", nil, "a bzImage `FILE`, or, repeated, the .deb files of a kernel and its modules")
	cmd.Flags().StringVar(&from.Modules, "modules", "", "the `DIR` of the bzImage's modules (default its release's in /lib/modules)")
	force := cmd.Flags().Bool("force", false, "download a kernel even if one is installed")
	return local(cmd, func(ctx context.Context, _ []string) error {
		if from.Modules != "" && len(from.Files) == 0 {
			return cli.Usagef("--modules needs --kernel")
		}
		if err := checkArchitecture(); err != nil {
			return err
		}
		dir, err := boot.DefaultDir()
		if err != nil {
			return err
		}
		kernel, err := boot.LoadKernel(dir)
		if errors.Is(err, boot.ErrNewerKernel) && !*force {
			return err
		}
		if err != nil || kernel.Outdated() || *force || len(from.Files) > 0 {
			progress("unpacking a guest kernel into " + dir)
			if kernel, err = boot.InstallKernel(ctx, dir, from); err != nil {
				return err
			}
		}
		return a.print(map[string]string{"kernel": kernel.Release, "path": kernel.Path()}, func(w io.Writer) {
			fmt.Fprintf(w, "guest kernel %s is at %s\n", kernel.Release, kernel.Path())
		})
	})
}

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
	flags.StringVar(&o.Firecracker.Path, "firecracker", "", "the `PATH` of Firecracker ($SNAPD_FIRECRACKER; default from $PATH)")
	flags.StringVar(&o.Firecracker.Jailer, "jailer", "", "run Firecracker under the jailer at this `PATH`; needs root")
	flags.StringVar(&f.jailerUser, "jailer-user", "", "the `UID:GID` that a jailed Firecracker runs as")
	flags.StringArrayVar(&o.Firecracker.Older, "older-firecracker", nil, "the `PATH` of an earlier Firecracker, for the paused VMs that it saved; repeatable")
	flags.StringArrayVar(&o.Firecracker.OlderJailers, "older-jailer", nil, "with --jailer, the `PATH` of an earlier Firecracker's own jailer; repeatable")
}

// check reports wrong usage, and completes the settings.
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

// checkArchitecture comes before any advice to install a kernel or a monitor,
// which would not help.
func checkArchitecture() error {
	if runtime.GOARCH != "amd64" {
		return fmt.Errorf("sandboxes run only on amd64, and this host is %s; "+
			"wsfs works here, and so do the commands that call a daemon on another host ($SNAPD_URL)", runtime.GOARCH)
	}
	return nil
}

// open chooses how to run VMs. It follows check.
func (f *hostFlags) open(ctx context.Context, reprobe bool) (*host.Host, error) {
	opts := f.opts
	opts.Reprobe, opts.Progress = reprobe, func(message string) { cli.Say("snapd", slog.LevelInfo, message) }
	return host.Open(ctx, opts)
}

type finding struct {
	Check    string `json:"check"`
	OK       bool   `json:"ok"`
	Optional bool   `json:"optional,omitempty"` // sandboxes can run without it
	Purpose  string `json:"purpose"`
	Detail   string `json:"detail"`
}

func (f finding) fatal() bool { return !f.OK && !f.Optional }

func (a *app) doctorCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "doctor", Short: "Check what a VM needs, and boot, save and restore one", Args: cobra.NoArgs}
	var host hostFlags
	host.register(cmd.Flags())
	reprobe := cmd.Flags().Bool("probe", false, "try KVM again, whatever was found before")
	return local(cmd, func(ctx context.Context, _ []string) error {
		if err := host.check(); err != nil {
			return err
		}
		findings := examine(ctx, &host, *reprobe)
		if err := context.Cause(ctx); err != nil {
			return err
		}
		err := a.print(findings, func(w io.Writer) {
			for _, f := range findings {
				verdict := "ok"
				if f.fatal() {
					verdict = "FAIL"
				} else if !f.OK {
					verdict = "no"
				}
				fmt.Fprintf(w, "%-4s  %-11s  %s: %s\n", verdict, f.Check, f.Purpose, f.Detail)
			}
		})
		if err == nil && slices.ContainsFunc(findings, finding.fatal) {
			err = errors.New("this host cannot run sandboxes yet")
		}
		return err
	})
}

func examine(ctx context.Context, flags *hostFlags, reprobe bool) (findings []finding) {
	// Either monitor will do, and the choice fails without one.
	optional := []string{"Firecracker", "QEMU", "ELF kernel"}
	check := func(name, purpose string, look func() (string, error)) bool {
		detail, err := look()
		if err != nil {
			detail = err.Error()
		}
		findings = append(findings, finding{name, err == nil, slices.Contains(optional, name), purpose, detail})
		return err == nil
	}
	version := func(driver vmm.Driver, err error) (string, error) {
		if err != nil {
			return "", err
		}
		return "version " + driver.Platform().Version, nil
	}
	check("Firecracker", "runs VMs on KVM", func() (string, error) {
		return version(firecracker.New(ctx, flags.opts.Firecracker, vmm.HostCPU))
	})
	check("QEMU", "runs VMs on KVM or emulated", func() (string, error) { return version(qemu.New(ctx, false, vmm.HostCPU)) })
	check("busybox", "is the default image", boot.FindBusybox)
	check("mke2fs", "makes a VM's disks", func() (string, error) { return boot.FindTool("mke2fs") })
	check("debugfs", "fills the root disk", func() (string, error) { return boot.FindTool("debugfs") })
	check("agent", "is process 1 in a VM", boot.FindAgent)
	var kernel *boot.Kernel
	if check("kernel", "is what a VM boots", func() (string, error) {
		dir, err := boot.DefaultDir()
		if err == nil {
			kernel, err = boot.LoadKernel(dir)
		}
		if err != nil {
			return "", err
		}
		return kernel.Release + " at " + kernel.Path(), nil
	}) {
		check("ELF kernel", "is the form that Firecracker boots", kernel.ELFPath)
	}
	var machine *host.Host
	if !slices.ContainsFunc(findings, finding.fatal) && check("choice", "of monitor and accelerator", func() (_ string, err error) {
		if machine, err = flags.open(ctx, reprobe); err != nil {
			return "", err
		}
		return describeDriver(healthOf(machine.Choice())), nil
	}) {
		check("boot", "and restore of a test VM", func() (string, error) {
			began := time.Now()
			err := machine.Check(ctx)
			return fmt.Sprintf("it booted, was saved, and answered after a restore, all in %.1f s", time.Since(began).Seconds()), err
		})
	}
	return findings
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
