package main

import (
	"context"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"wsfs/internal/cli"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
)

// maxHeadsRead is how many heads a completion reads to leave out the removed
// workspaces. If more match, it offers all their names.
const maxHeadsRead = 64

func completions() cli.Completions {
	workspace, spec := completeSpec(false, ""), completeSpec(true, "")
	return cli.Completions{
		"WORKSPACE": workspace, "WORKSPACE|DIR": workspace, "WORKSPACE@SNAPSHOT": completeSpec(true, "@"),
		"WORKSPACE[@SNAPSHOT]": spec, "WORKSPACE[@SNAPSHOT]|s3://BUCKET/PREFIX": spec, "diff A": spec, "diff B": spec,
		"FROM[@SNAPSHOT]": spec, "INTO": workspace, "--base": spec, "--prefer": cli.Choices("from", "into"),
		"--fsync": cli.Choices("store", "local"),
	}
}

// completeSpec offers workspaces, each followed by suffix, and after an '@' their
// snapshots. It makes no store, replays no journal and takes no lease.
func completeSpec(snapshots bool, suffix string) cobra.CompletionFunc {
	names := cli.Names(func(ctx context.Context, _ *cobra.Command, typed string) ([]string, error) {
		cfg, err := settings.Config()
		if err != nil {
			return nil, err
		}
		cfg.Log = cli.LogTo(io.Discard)
		objects, err := objstore.OpenExisting(ctx, cfg.Store)
		if err != nil {
			return nil, err
		}
		s, err := volume.NewStore(objects, objects.ID(), cfg)
		if err != nil {
			return nil, err
		}
		defer s.Close()
		if workspace, _, found := strings.Cut(typed, "@"); found && snapshots {
			return snapshotNames(ctx, s, workspace)
		}
		return workspaceNames(ctx, s, typed, suffix)
	})
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		// --dir stands in for the workspace, and a path is not one.
		if cmd.Flags().Changed("dir") || strings.HasPrefix(typed, ".") || strings.Contains(typed, "/") {
			return cli.Files(cmd, args, typed)
		}
		return names(cmd, args, typed)
	}
}

func workspaceNames(ctx context.Context, s *volume.Store, prefix, suffix string) ([]string, error) {
	names, err := s.HeadNames(ctx)
	if err != nil {
		return nil, err
	}
	names = slices.DeleteFunc(names, func(name string) bool {
		return volume.CheckName("workspace", name) != nil || !strings.HasPrefix(name, prefix)
	})
	var group errgroup.Group
	for i, name := range names {
		names[i] += suffix
		if len(names) > maxHeadsRead {
			continue
		}
		group.Go(func() error {
			head, err := s.ReadHead(ctx, name)
			if err == nil && head.State != volume.Live {
				names[i] = ""
			}
			return err
		})
	}
	err = group.Wait()
	return slices.DeleteFunc(names, func(name string) bool { return name == "" }), err
}

func snapshotNames(ctx context.Context, s *volume.Store, workspace string) (names []string, err error) {
	head, err := s.LiveHead(ctx, workspace)
	if err != nil {
		return nil, err
	}
	all, err := s.Snapshots(ctx, head.Snapshots)
	for _, snapshot := range all {
		if volume.CheckName("snapshot", snapshot.Name) == nil {
			names = append(names, workspace+"@"+snapshot.Name)
		}
	}
	return names, err
}
