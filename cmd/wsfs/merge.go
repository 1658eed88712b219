package main

import (
	"errors"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/snapshot"
)

func mergeCommand() *cobra.Command {
	var opts snapshot.MergeOptions
	cmd := &cobra.Command{
		Use:   "merge FROM[@SNAPSHOT] INTO",
		Short: "Bring a workspace's changes since the common ancestor into another",
		Long: "Bring a workspace's changes since the common ancestor into another, in one step that a restore undoes.\n" +
			"On a conflict it changes nothing, and exits with 1.",
		Args: cobra.ExactArgs(2),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			warnIfHeldElsewhere(cmd, s, args[0])
			result, err := snapshot.Merge(cmd.Context(), s, args[0], args[1], opts)
			if err != nil && !errors.Is(err, snapshot.ErrMergeConflict) {
				return err
			}
			return cli.PrintMerged(cmd, args[1], result)
		}),
	}
	cli.MergeFlags(cmd.Flags(), &opts)
	return cmd
}
