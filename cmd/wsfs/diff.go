package main

import (
	"context"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/fs"
	"wsfs/internal/base/rawname"
	"wsfs/internal/cli"
	"wsfs/snapshot"
)

func diffCommand() *cobra.Command {
	var opts client.DiffOptions
	cmd := &cobra.Command{
		Use:   "diff A B",
		Short: "Show what changed between two workspaces or snapshots",
		Args:  cobra.ExactArgs(2),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			return cli.PrintDiff(cmd, opts, func(yield func(client.Change, error) bool) {
				stopped := false
				err := snapshot.Compare(cmd.Context(), s, args[0], args[1], snapshot.DiffOptions(opts), func(c snapshot.Change) error {
					if stopped = !yield(printable(c), nil); stopped {
						return context.Canceled
					}
					return nil
				})
				if err != nil && !stopped {
					yield(client.Change{}, err)
				}
			})
		}),
	}
	cli.DiffFlags(cmd.Flags(), &opts)
	return cmd
}

// printable returns a change as the daemon sends it, so that both programs print the same.
func printable(c snapshot.Change) client.Change {
	return client.Change{
		Path: c.Path, Kind: c.Kind, Type: c.Type, From: c.From, Fields: c.Fields,
		Additions: c.Additions, Deletions: c.Deletions, Omitted: c.Omitted, Patch: c.Patch,
		RawPath: rawname.Bytes(c.Path), RawFrom: rawname.Bytes(c.From), RawPatch: rawname.Bytes(c.Patch),
	}
}
