package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/internal/storage/s3io"
	"wsfs/snapshot"
)

func lsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "ls WORKSPACE[@SNAPSHOT] [PATH]",
		Short: "List a directory without mounting",
		Args:  cobra.RangeArgs(1, 2),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			return cli.PrintEach(cmd, describe, func(fn func(snapshot.File) error) error {
				return snapshot.ReadDir(cmd.Context(), s, args[0], append(args, ".")[1], fn)
			})
		}),
	}
}

func describe(f snapshot.File) string {
	line := fmt.Sprintf("%-7s %04o %5d:%-5d %12d  %s  %s", f.Type, f.Mode, f.UID, f.GID, f.Size, cli.Time(f.Modified), cli.Text(f.Name))
	if f.Target != "" {
		line += " -> " + cli.Text(f.Target)
	}
	return line
}

func catCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "cat WORKSPACE[@SNAPSHOT] PATH",
		Short: "Write a file's bytes to stdout without mounting",
		Args:  cobra.ExactArgs(2),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			return snapshot.ReadFile(cmd.Context(), s, args[0], args[1], s3io.Interruptible(cmd.Context(), os.Stdout))
		}),
	}
}
