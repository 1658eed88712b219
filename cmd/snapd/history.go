package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/snapshot"
)

func (a *app) historyCommands() []*cobra.Command {
	return []*cobra.Command{a.snapshotCommand(), a.logCommand(), a.restoreCommand(), a.diffCommand(), a.mergeCommand()}
}

func (a *app) snapshotCommand() *cobra.Command {
	const short = "Keep a sandbox's workspace as it is now, as NAME@SNAPSHOT"
	cmd := &cobra.Command{Use: "snapshot NAME SNAPSHOT", Short: short, Args: cobra.ExactArgs(2)}
	labels := cmd.Flags().StringArray("label", nil, "a label `K=V`; may be repeated")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		pairs, err := cli.Pairs("label", *labels)
		if err != nil {
			return err
		}
		taken, err := a.client.History(args[0]).Snapshot(ctx, args[1], pairs)
		if err != nil {
			return err
		}
		return a.print(taken, func(w io.Writer) { fmt.Fprintf(w, "%s@%s\n", args[0], taken.Name) })
	})
}

func (a *app) logCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "log NAME", Short: "List a sandbox's snapshots, the oldest first", Args: cobra.ExactArgs(1)}
	var paths []string
	cli.ChangedFlag(cmd.Flags(), &paths)
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		list, err := a.client.History(args[0]).Log(ctx, paths...)
		if err != nil {
			return err
		}
		return cli.PrintSnapshots(cmd, list)
	})
}

func (a *app) restoreCommand() *cobra.Command {
	const short = "Make a sandbox's workspace what it was, and keep what that replaces as a snapshot"
	cmd := &cobra.Command{Use: "restore NAME[@SNAPSHOT]", Short: short, Args: cobra.ExactArgs(1)}
	var spec client.RestoreSpec
	cli.PathFlag(cmd.Flags(), &spec.Paths)
	cmd.Flags().StringVar(&spec.BeforeJob, "before-job", "", "in place of a snapshot, go back to the start of `JOB`; needs --track-jobs")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		name, source, found := strings.Cut(args[0], "@")
		what := args[0]
		switch spec.Snapshot = source; {
		case cmd.Flags().Changed("before-job") && (found || spec.BeforeJob == ""):
			return cli.Usagef("--before-job takes a job's ID, and a NAME without a snapshot")
		case spec.BeforeJob != "":
			what += " to before job " + spec.BeforeJob
		case source == "":
			return cli.Usagef("name the snapshot to restore, as %s@SNAPSHOT; `snapd log %[1]s` shows them", name)
		}
		restored, err := a.client.History(name).Restore(ctx, spec)
		if err != nil {
			return err
		} else if restored.Changes != nil {
			return cli.PrintMerged(cmd, name, snapshot.Merged(*restored.Changes))
		}
		result := map[string]string{"restored": args[0], "kept": restored.Kept}
		if spec.BeforeJob != "" {
			result["before_job"] = spec.BeforeJob
		}
		return a.print(result, func(w io.Writer) {
			if restored.Kept == "" {
				fmt.Fprintln(w, name, "is up to date")
				return
			}
			fmt.Fprintf(w, "restored %s\nwhat it replaced is kept as %s@%s\n", what, name, restored.Kept)
		})
	})
}

func (a *app) diffCommand() *cobra.Command {
	const short = "Show what a sandbox has changed since it was made, or since a snapshot"
	cmd := &cobra.Command{Use: "diff NAME[@SNAPSHOT] [OTHER]", Short: short, Args: cobra.RangeArgs(1, 2),
		Long: short + ".\nWith OTHER, which is NAME[@SNAPSHOT] too, it shows what changed from the first to that."}
	var spec client.DiffSpec
	cli.DiffFlags(cmd.Flags(), &spec.DiffOptions)
	cmd.Flags().StringVar(&spec.Job, "job", "", "show what changed while `JOB` ran; needs --track-jobs")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		// A script's empty variable must not choose another comparison.
		name, snapshot, found := strings.Cut(args[0], "@")
		if found && snapshot == "" || len(args) == 2 && args[1] == "" {
			return cli.Usagef("a name is empty")
		} else if cmd.Flags().Changed("job") && (found || len(args) == 2 || spec.Job == "") {
			return cli.Usagef("--job takes a job's ID, and one NAME without a snapshot")
		}
		if spec.From = snapshot; len(args) == 2 {
			spec.To = args[1]
		}
		return cli.PrintDiff(cmd, spec.DiffOptions, warningOfOverlaps(spec.Job, a.client.History(name).Diff(ctx, spec)))
	})
}

func (a *app) mergeCommand() *cobra.Command {
	const short = "Bring a sandbox's changes since the common ancestor into another"
	cmd := &cobra.Command{Use: "merge FROM[@SNAPSHOT] INTO", Short: short, Args: cobra.ExactArgs(2),
		Long: short + ", in one step that a restore undoes.\nOn a conflict it changes nothing, and exits with 1."}
	var opts snapshot.MergeOptions
	cli.MergeFlags(cmd.Flags(), &opts)
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		merged, err := a.client.History(args[1]).Merge(ctx, args[0], client.MergeOptions(opts))
		if err != nil && !errors.Is(err, client.ErrMergeConflict) {
			return err
		}
		return cli.PrintMerged(cmd, args[1], snapshot.Merged(merged))
	})
}

func (a *app) removeSnapshot(ctx context.Context, name, snapshot string) error {
	if snapshot == "" {
		return cli.Usagef("name the snapshot to remove, as %s@SNAPSHOT", name)
	} else if err := a.client.History(name).RemoveSnapshot(ctx, snapshot); err != nil {
		return err
	}
	removed := name + "@" + snapshot
	return a.print(client.Removal{Removed: removed}, func(w io.Writer) { fmt.Fprintln(w, removed, "is removed") })
}

// completeSnapshot offers sandboxes, each followed by suffix, and after an @ their snapshots.
func completeSnapshot(suffix string) cobra.CompletionFunc {
	return fromDaemon(func(ctx context.Context, c *client.Client, typed string) (names []string, err error) {
		if name, _, found := strings.Cut(typed, "@"); found {
			snapshots, err := c.History(name).Log(ctx)
			for _, s := range snapshots {
				names = append(names, cobra.CompletionWithDesc(name+"@"+s.Name, s.Kind))
			}
			return names, err
		}
		all, err := c.Sandboxes(ctx)
		for _, s := range all {
			if suffix == "" {
				names = append(names, cobra.CompletionWithDesc(s.Name, string(s.State)))
			} else {
				names = append(names, s.Name+suffix)
			}
		}
		return names, err
	})
}
