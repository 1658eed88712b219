package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/internal/storage/objstore"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

func importCommand() *cobra.Command {
	return transferCommand(snapshot.Import, &cobra.Command{
		Use:   "import WORKSPACE s3://BUCKET/PREFIX",
		Short: "Copy ordinary objects into a workspace",
		Long: "Copy the objects that have changed into a workspace, all at once. What that\n" +
			"replaces is kept as a snapshot. Where a file has changed too, the object wins.",
	}, "remove the files that have no object", "also replace files that were changed only in the workspace, and what is in an object's way")
}

func exportCommand() *cobra.Command {
	return transferCommand(snapshot.Export, &cobra.Command{
		Use:   "export WORKSPACE[@SNAPSHOT] s3://BUCKET/PREFIX",
		Short: "Copy a workspace to ordinary objects",
		Long: "Copy the files that have changed to objects, as of one point in time. An object\n" +
			"that someone else has changed is left alone; if its file has changed too, the\nexit status is 1.",
	}, "delete the objects that have no file", "also overwrite or delete objects whose content was never imported")
}

type transferFunc func(context.Context, *fs.Store, string, string, snapshot.TransferOptions) (snapshot.Transferred, error)

func transferCommand(transfer transferFunc, cmd *cobra.Command, deleteUsage, forceUsage string) *cobra.Command {
	var opts snapshot.TransferOptions
	cmd.Args = cobra.MatchAll(cobra.ExactArgs(2), func(_ *cobra.Command, args []string) error {
		if objstore.IsS3URL(args[0]) {
			return errors.New("the workspace comes first, in either direction")
		}
		_, _, err := objstore.ParseS3URL(args[1])
		return err
	})
	cmd.RunE = withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
		if cmd.Name() == "export" {
			warnIfHeldElsewhere(cmd, s, args[0])
		}
		bar := cli.NewProgress(cmd.Name())
		opts.Progress = bar.Set
		result, err := transfer(cmd.Context(), s, args[0], args[1], opts)
		bar.Close()
		if err != nil && !errors.Is(err, snapshot.ErrConflict) {
			// Say what a forced export has overwritten, even if it then failed.
			printNotes(cmd.ErrOrStderr(), "overwritten", result.Overwritten)
			return err
		}
		printErr := cli.Print(cmd, result, func(w io.Writer) { printTransfer(w, args[0], result, opts.DryRun) })
		if printErr != nil || err == nil {
			return printErr
		}
		fmt.Fprintf(cmd.ErrOrStderr(), "wsfs: %v\n", err)
		return cli.ExitError(1)
	})
	flags := cmd.Flags()
	flags.StringVar(&opts.Path, "path", "", "the `DIR` of the workspace that stands for the prefix (default: its root)")
	flags.BoolVar(&opts.Delete, "delete", false, deleteUsage)
	flags.BoolVar(&opts.Force, "force", false, forceUsage)
	flags.BoolVar(&opts.DryRun, "dry-run", false, "list what would be done, and change nothing")
	flags.StringVar(&opts.Endpoint, "objects-endpoint", "", "`URL` of the objects' S3 server (default: the store's)")
	flags.StringVar(&opts.Profile, "objects-profile", "", "AWS profile `NAME` with the keys for the objects (default: the store's keys)")
	flags.StringVar(&opts.Region, "objects-region", "", "`REGION` of the objects' bucket (default: the store's)")
	return cmd
}

func printTransfer(w io.Writer, workspace string, r snapshot.Transferred, dryRun bool) {
	if dryRun {
		printNotes(w, "to copy", r.Copied)
		printNotes(w, "to remove", r.Removed)
	}
	printNotes(w, "left out", r.LeftOut)
	printNotes(w, "changed", r.Changed)
	printNotes(w, "newer", r.Newer)
	printNotes(w, "overwritten", r.Overwritten)
	printNotes(w, "conflict", r.Conflicts)
	fmt.Fprintf(w, "%d copied (%s), %d removed, %d unchanged\n", r.Copied.Count, cli.Bytes(r.Copied.Bytes), r.Removed.Count, r.Unchanged)
	switch {
	case dryRun:
		fmt.Fprintln(w, "this was a dry run, and changed nothing")
	case r.Created:
		fmt.Fprintf(w, "created workspace %s\n", workspace)
	case r.Kept != "":
		printKept(w, workspace, r.Kept)
	}
}

func printNotes(w io.Writer, label string, r tarutil.Report) {
	for _, note := range r.First {
		fmt.Fprintf(w, "%s: %s: %s\n", label, cli.Text(note.Path), note.Reason)
	}
	if more := r.Count - int64(len(r.First)); more > 0 {
		fmt.Fprintf(w, "%s: %d more\n", label, more)
	}
}
