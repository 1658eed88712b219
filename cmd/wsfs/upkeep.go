package main

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/internal/fuse/device"
	"wsfs/internal/storage/objstore"
	"wsfs/snapshot"
)

func fsckCommand() *cobra.Command {
	var opts snapshot.CheckOptions
	cmd := &cobra.Command{
		Use:   "fsck [WORKSPACE[@SNAPSHOT]]...",
		Short: "Check what the store holds, and name the damaged files",
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			opts.Specs = args
			result, err := snapshot.Check(cmd.Context(), s, opts)
			if err == nil {
				err = cli.Print(cmd, result, func(w io.Writer) {
					for _, p := range result.Problems {
						fmt.Fprintf(w, "%s\t%s\t%s\n", p.Spec, cli.Text(p.Path), cli.Text(p.Problem))
					}
					printStranded(w, result.Stranded)
					fmt.Fprintf(w, "checked %s, %s, %s: %s\n", cli.Count(result.Trees, "tree"), cli.Count(result.Inodes, "inode"),
						cli.Count(result.Chunks, "chunk"), cli.Count(result.Damaged, "problem"))
				})
			}
			if err == nil && result.Damaged > 0 {
				return cli.ExitError(1)
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&opts.Data, "data", false, "also read every chunk and check its hash")
	return cmd
}

func printStranded(w io.Writer, paths []string) {
	for _, path := range paths {
		fmt.Fprintf(w, "changes that could not be replayed are kept in %s\n", cli.Text(path))
	}
}

func doctorCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "doctor",
		Short: "Check that this host can mount and reach the store, and explain what is wrong",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg, err := settings.Config()
			if err != nil {
				return err
			}
			checks := append([]objstore.Check{
				outcome("fuse", "this user can mount", device.Check()),
				outcome("state directory", cfg.StateDir, checkWritable(cfg.StateDir)),
			}, objstore.Diagnose(cmd.Context(), cfg.Store)...)
			return cli.PrintChecks(cmd, checks)
		},
	}
}

func outcome(name, detail string, err error) objstore.Check {
	if err != nil {
		detail = err.Error()
	}
	return objstore.Check{Name: name, OK: err == nil, Detail: detail}
}

func checkWritable(dir string) error {
	err := os.MkdirAll(dir, 0o700)
	var probe string
	if err == nil {
		probe, err = os.MkdirTemp(dir, "doctor-")
	}
	if err != nil {
		return fmt.Errorf("%w: choose another with --state-dir", err)
	}
	return os.Remove(probe)
}
