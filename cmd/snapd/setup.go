package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/internal/image"
	"wsfs/sandbox"
	"wsfs/sandbox/qemu"
)

func (a *app) setupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "setup", Short: "Get a guest kernel, without root", Args: cobra.NoArgs,
		Long: "Unpack Debian's or Ubuntu's kernel package, or the kernel that is given, into $SNAPD_GUEST_DIR\n" +
			"(default $XDG_CACHE_HOME/wsfs/guest). Nothing is installed on this host.",
	}
	var from image.Source
	cmd.Flags().StringArrayVar(&from.Files, "kernel", nil, "a bzImage `FILE`, or, repeated, the .deb files of a kernel and its modules")
	cmd.Flags().StringVar(&from.Modules, "modules", "", "the `DIR` of the bzImage's modules (default its release's in /lib/modules)")
	force := cmd.Flags().Bool("force", false, "download a kernel even if one is installed")
	return local(cmd, func(ctx context.Context, _ []string) error {
		if from.Modules != "" && len(from.Files) == 0 {
			return cli.Usagef("--modules needs --kernel")
		}
		dir, err := image.DefaultDir()
		if err != nil {
			return err
		}
		kernel, err := image.LoadKernel(dir)
		if err != nil || *force || len(from.Files) > 0 {
			progress("unpacking a guest kernel into " + dir)
			if kernel, err = image.InstallKernel(ctx, dir, from); err != nil {
				return err
			}
		}
		return a.print(map[string]string{"kernel": kernel.Release, "path": kernel.Path()}, func(w io.Writer) {
			fmt.Fprintf(w, "guest kernel %s is at %s\n", kernel.Release, kernel.Path())
		})
	})
}

// hostFlags are the settings that choose how VMs run. The zero value leaves
// every choice to the host.
type hostFlags struct{ driver, accelerator string }

func (f *hostFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.driver, "driver", "auto", "the virtual machine monitor: auto or qemu")
	flags.StringVar(&f.accelerator, "accel", "auto", "kvm, tcg for emulation, or auto for KVM if it boots")
}

// check reports wrong usage.
func (f *hostFlags) check() error {
	switch {
	case f.driver != "auto" && f.driver != "qemu":
		return cli.Usagef("--driver %q: this snapd has only the driver qemu", f.driver)
	case !slices.Contains([]string{"auto", "kvm", "tcg"}, f.accelerator):
		return cli.Usagef("--accel is auto, kvm or tcg")
	}
	return nil
}

// open chooses how to run VMs.
func (f *hostFlags) open(ctx context.Context, reprobe bool) (*sandbox.Host, error) {
	dir, err := image.DefaultDir()
	if err != nil {
		return nil, err
	}
	return sandbox.OpenHost(ctx, sandbox.HostOptions{GuestDir: dir, Accelerator: f.accelerator, Reprobe: reprobe, Progress: progress})
}

type finding struct {
	Check  string `json:"check"`
	OK     bool   `json:"ok"`
	Detail string `json:"detail"`
}

func (a *app) doctorCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "doctor", Short: "Check what a VM needs, and boot one", Args: cobra.NoArgs}
	reprobe := cmd.Flags().Bool("probe", false, "try KVM again, whatever was found before")
	return local(cmd, func(ctx context.Context, _ []string) error {
		findings, healthy := examine(ctx, *reprobe)
		err := a.print(findings, func(w io.Writer) {
			for _, f := range findings {
				fmt.Fprintf(w, "%-4s  %-11s  %s\n", map[bool]string{true: "ok", false: "FAIL"}[f.OK], f.Check, f.Detail)
			}
		})
		if err == nil && !healthy {
			err = errors.New("this host cannot run sandboxes yet")
		}
		return err
	})
}

func examine(ctx context.Context, reprobe bool) (findings []finding, healthy bool) {
	healthy = true
	check := func(name string, look func() (string, error)) {
		detail, err := look()
		if err != nil {
			detail, healthy = err.Error(), false
		}
		findings = append(findings, finding{name, err == nil, detail})
	}
	check("QEMU", func() (string, error) {
		driver, err := qemu.New(ctx, false)
		if err != nil {
			return "", err
		}
		return driver.Platform().Version, nil
	})
	check("busybox", image.FindBusybox)
	for _, tool := range []string{"mke2fs", "debugfs"} {
		check(tool, func() (string, error) { return image.FindTool(tool) })
	}
	check("agent", image.FindAgent)
	check("kernel", func() (string, error) {
		dir, err := image.DefaultDir()
		if err != nil {
			return "", err
		}
		kernel, err := image.LoadKernel(dir)
		if err != nil {
			return "", err
		}
		return kernel.Release + " at " + kernel.Path(), nil
	})
	if !healthy {
		return findings, false
	}
	var host *sandbox.Host
	check("accelerator", func() (_ string, err error) {
		if host, err = new(hostFlags).open(ctx, reprobe); err != nil {
			return "", err
		}
		return describeAccelerator(host.Health()), nil
	})
	if healthy {
		check("boot", func() (string, error) {
			began := time.Now()
			err := host.Check(ctx)
			return fmt.Sprintf("a VM answered after %.1f s", time.Since(began).Seconds()), err
		})
	}
	return findings, healthy
}

func describeAccelerator(h client.Health) string {
	if h.Accelerator == "kvm" {
		return "KVM (" + h.Reason + ")"
	}
	return "emulation (" + h.Reason + ")"
}
