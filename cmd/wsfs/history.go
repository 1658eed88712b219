package main

import (
	"fmt"
	"io"
	"log/slog"
	"strings"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/snapshot"
)

func snapshotCommand() *cobra.Command {
	var labels []string
	cmd := &cobra.Command{
		Use:   "snapshot WORKSPACE NAME",
		Short: "Keep the workspace as it is now, as WORKSPACE@NAME",
		Args:  cobra.ExactArgs(2),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			pairs, err := cli.Pairs("label", labels)
			if err != nil {
				return err
			}
			info, err := snapshot.Create(cmd.Context(), s, args[0], args[1], pairs)
			if err != nil {
				return err
			}
			return cli.Print(cmd, info, func(w io.Writer) { fmt.Fprintf(w, "%s@%s\n", info.Workspace, info.Name) })
		}),
	}
	cmd.Flags().StringArrayVar(&labels, "label", nil, "attach `KEY=VALUE` (repeatable)")
	return cmd
}

func logCommand() *cobra.Command {
	var paths []string
	cmd := &cobra.Command{
		Use:   "log WORKSPACE",
		Short: "List a workspace's snapshots, the oldest first",
		Args:  cobra.ExactArgs(1),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			list, err := snapshot.List(cmd.Context(), s, args[0], paths...)
			if err != nil {
				return err
			}
			rows := make([]client.Snapshot, len(list))
			for i, info := range list {
				rows[i] = client.Snapshot(info)
			}
			return cli.PrintSnapshots(cmd, rows)
		}),
	}
	cli.ChangedFlag(cmd.Flags(), &paths)
	return cmd
}

func restoreCommand() *cobra.Command {
	var paths []string
	cmd := &cobra.Command{
		Use:   "restore WORKSPACE@SNAPSHOT",
		Short: "Make a workspace what it was, and keep what that replaces as a snapshot",
		Args:  cobra.ExactArgs(1),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			workspace, _, _ := strings.Cut(args[0], "@")
			if len(paths) > 0 {
				result, err := snapshot.RestorePaths(cmd.Context(), s, args[0], paths)
				if err != nil {
					return err
				}
				return cli.PrintMerged(cmd, workspace, result)
			}
			kept, err := snapshot.Restore(cmd.Context(), s, args[0])
			if err != nil {
				return err
			}
			return cli.Print(cmd, map[string]string{"restored": args[0], "kept": kept}, func(w io.Writer) {
				fmt.Fprintf(w, "restored %s\n", args[0])
				printKept(w, workspace, kept)
			})
		}),
	}
	cli.PathFlag(cmd.Flags(), &paths)
	return cmd
}

func printKept(w io.Writer, workspace, kept string) {
	fmt.Fprintf(w, "what it replaced is kept as %s@%s\n", workspace, kept)
}

func forkCommand() *cobra.Command {
	var unrelated bool
	cmd := &cobra.Command{
		Use:   "fork WORKSPACE[@SNAPSHOT] NEW",
		Short: "Make a new workspace that shares the data of another",
		Args:  cobra.ExactArgs(2),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			warnIfHeldElsewhere(cmd, s, args[0])
			fork := snapshot.Fork
			if unrelated {
				fork = snapshot.ForkUnrelated
			}
			if err := fork(cmd.Context(), s, args[0], args[1]); err != nil {
				return err
			}
			return cli.Print(cmd, map[string]string{"workspace": args[1], "origin": args[0]}, func(w io.Writer) {
				fmt.Fprintf(w, "forked %s from %s\n", args[1], args[0])
			})
		}),
	}
	cmd.Flags().BoolVar(&unrelated, "unrelated", false, "keep no ancestors, which take space; a merge then needs --base")
	return cmd
}

func rmCommand() *cobra.Command {
	var ancestors bool
	cmd := &cobra.Command{
		Use:   "rm WORKSPACE[@SNAPSHOT]",
		Short: "Delete a snapshot, or a workspace with all its snapshots",
		Args:  cobra.ExactArgs(1),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			remove, member, what := snapshot.Remove, "removed", args[0]
			if ancestors {
				remove, member, what = snapshot.RemoveAncestors, "removed_ancestors_of", "the ancestors of "+what
			}
			if err := remove(cmd.Context(), s, args[0]); err != nil {
				return err
			}
			return cli.Print(cmd, map[string]string{member: args[0]}, func(w io.Writer) { fmt.Fprintf(w, "removed %s\n", what) })
		}),
	}
	cmd.Flags().BoolVar(&ancestors, "ancestors", false, "delete only the trees that it keeps for merges, which may then need --base")
	return cmd
}

// warnIfHeldElsewhere comes before a command copies a workspace. A holder that this host
// cannot ask may have newer writes than the store.
func warnIfHeldElsewhere(cmd *cobra.Command, s *fs.Store, spec string) {
	// A snapshot's spec is no workspace name, and the command itself reports any other error.
	status, err := s.Status(cmd.Context(), spec)
	if err == nil && !status.Local && status.Holder != nil {
		cli.Say("wsfs", slog.LevelWarn, fmt.Sprintf("workspace %s is held by %s, so this copies only what that has stored", spec, status.Holder))
	}
}
