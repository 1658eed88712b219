package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/internal/storage/s3io"
	"wsfs/snapshot"
)

func diffCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "diff A B",
		Short: "List what changed between two workspaces or snapshots",
		Args:  cobra.ExactArgs(2),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			changes, err := snapshot.Diff(cmd.Context(), s, args[0], args[1])
			if err != nil {
				return err
			}
			return cli.Print(cmd, changes, func(w io.Writer) {
				for _, c := range changes {
					line := cli.Text(c.Path)
					if c.Type == "directory" {
						line += "/"
					}
					if c.From != "" {
						line = cli.Text(c.From) + " -> " + line
					}
					if len(c.Fields) > 0 {
						line += " (" + strings.Join(c.Fields, ", ") + ")"
					}
					fmt.Fprintf(w, "%-8s  %s\n", c.Kind, line)
				}
			})
		}),
	}
}

func lsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "ls WORKSPACE[@SNAPSHOT] [PATH]",
		Short: "List a directory without mounting",
		Args:  cobra.RangeArgs(1, 2),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			// Entries are printed as they come, since there may be millions.
			out := bufio.NewWriter(s3io.Interruptible(cmd.Context(), cmd.OutOrStdout()))
			asJSON, before := cli.WantsJSON(cmd), "["
			err := snapshot.ReadDir(cmd.Context(), s, args[0], append(args, ".")[1], func(f snapshot.File) error {
				if !asJSON {
					_, err := fmt.Fprintln(out, describe(f))
					return err
				}
				entry, err := cli.Marshal(f)
				if err == nil {
					_, err = fmt.Fprintf(out, "%s%s", before, entry)
				}
				before = ","
				return err
			})
			if err != nil {
				return err
			}
			if asJSON {
				fmt.Fprintf(out, "%s]\n", strings.TrimSuffix(before, ","))
			}
			return out.Flush()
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
