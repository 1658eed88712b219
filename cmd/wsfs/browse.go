package main

import (
	"bufio"
	"cmp"
	"fmt"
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
			return printEach(cmd, describeChange, func(fn func(snapshot.Change) error) error {
				return snapshot.EachChange(cmd.Context(), s, args[0], args[1], fn)
			})
		}),
	}
}

func describeChange(c snapshot.Change) string {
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
	return fmt.Sprintf("%-8s  %s", c.Kind, line)
}

// printEach prints the items of a list as they come, since there may be millions. If the list fails
// partway, its JSON array is left open, and the error follows on a line of its own.
func printEach[T any](cmd *cobra.Command, describe func(T) string, each func(func(T) error) error) error {
	out := bufio.NewWriter(s3io.Interruptible(cmd.Context(), cmd.OutOrStdout()))
	asJSON, before := cli.WantsJSON(cmd), "["
	err := each(func(item T) error {
		if !asJSON {
			_, err := fmt.Fprintln(out, describe(item))
			return err
		}
		entry, err := cli.Marshal(item)
		if err == nil {
			_, err = fmt.Fprintf(out, "%s%s", before, entry)
		}
		before = ","
		return err
	})
	if asJSON && err == nil {
		fmt.Fprintf(out, "%s]\n", strings.TrimSuffix(before, ","))
	} else if asJSON && before == "," {
		fmt.Fprintln(out)
	}
	return cmp.Or(err, out.Flush())
}

func lsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "ls WORKSPACE[@SNAPSHOT] [PATH]",
		Short: "List a directory without mounting",
		Args:  cobra.RangeArgs(1, 2),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			return printEach(cmd, describe, func(fn func(snapshot.File) error) error {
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
