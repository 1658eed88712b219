package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"wsfs/internal/cli"
	"wsfs/internal/vmimage/boot"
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
		if _, err := kernel.ModulesPath(); err != nil && !kernel.NoModules {
			progress("adding the modules of the guest kernel " + kernel.Release)
			if err := kernel.AddModules(ctx); err != nil { // sandboxes run without them
				progress(fmt.Sprintf("guests get no modules, which containers need: %v; `snapd setup --force` replaces the kernel", err))
			}
		}
		return a.print(map[string]string{"kernel": kernel.Release, "path": kernel.Path()}, func(w io.Writer) {
			fmt.Fprintf(w, "guest kernel %s is at %s\n", kernel.Release, kernel.Path())
		})
	})
}
