package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"wsfs/internal/vmimage/boot"
	"wsfs/sandbox/firecracker"
	"wsfs/sandbox/host"
	"wsfs/sandbox/qemu"
	"wsfs/sandbox/vmm"
)

const wholeFilesCost = "So each create, start and resume downloads all memory, disk and image, a pause reads all of them, " +
	"a checkpoint stops the guest until it is uploaded, and between pauses the root disk is only on this host"

// finding is the result of one of doctor's checks.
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
	reprobe := cmd.Flags().Bool("probe", false, "test KVM again, ignoring the saved result")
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
	// One monitor is enough. If there is neither, the "choice" check fails.
	optional := []string{"Firecracker", "QEMU", "ELF kernel", "modules", "serving"}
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
		if !kernel.NoModules {
			check("modules", "are what containers in a guest need", kernel.ModulesPath)
		}
	}
	var machine *host.Host
	if !slices.ContainsFunc(findings, finding.fatal) && check("choice", "of monitor and accelerator", func() (_ string, err error) {
		if machine, err = flags.open(ctx, reprobe); err != nil {
			return "", err
		}
		return describeDriver(healthOf(machine.Choice())), nil
	}) {
		check("serving", "of memory and disks from the store", func() (string, error) {
			if err := machine.WholeFiles(); err != nil {
				return "", fmt.Errorf("VMs use whole files: %w. %s", err, wholeFilesCost)
			}
			return "VMs fetch what they touch, and their root disks are stored as they run", nil
		})
		check("boot", "and restore of a test VM", func() (string, error) {
			began := time.Now()
			err := machine.Check(ctx)
			return fmt.Sprintf("it booted, was saved, and answered after a restore, all in %.1f s", time.Since(began).Seconds()), err
		})
	}
	return findings
}
