package cli

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"wsfs/internal/base/errcode"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

// MergeFlags adds the flags of a merge.
func MergeFlags(flags *pflag.FlagSet, opts *snapshot.MergeOptions) {
	flags.StringVar(&opts.Prefer, "prefer", "", "let this `SIDE` win each conflict: from or into")
	PathFlag(flags, &opts.Paths)
	ExcludeFlag(flags, &opts.Exclude)
	flags.StringVar(&opts.Base, "base", "", "take `NAME@SNAPSHOT` as the common ancestor")
	flags.BoolVar(&opts.DryRun, "dry-run", false, "change nothing, and report what would be done")
}

// PrintMerged prints the result of a merge into a workspace or sandbox, or of restoring some of its
// paths. It fails if there are conflicts.
func PrintMerged(cmd *cobra.Command, into string, r snapshot.Merged) error {
	err := Print(cmd, r, func(w io.Writer) {
		printMergeNotes(w, "added", r.Added)
		printMergeNotes(w, "modified", r.Modified)
		printMergeNotes(w, "renamed", r.Renamed)
		printMergeNotes(w, "removed", r.Removed)
		printMergeNotes(w, "settled", r.Settled)
		printMergeNotes(w, "conflict", r.Conflicts)
		switch {
		case r.Conflicts.Count > 0:
		case r.Added.Count+r.Modified.Count+r.Renamed.Count+r.Removed.Count+r.Settled.Count == 0:
			fmt.Fprintf(w, "%s is up to date\n", into)
		case r.DryRun:
			fmt.Fprintln(w, "this was a dry run, and changed nothing")
		default:
			fmt.Fprintf(w, "to undo this, restore %s@%s\n", into, r.Kept)
		}
	})
	switch {
	case err != nil || r.Conflicts.Count == 0:
		return err
	case WantsJSON(cmd):
		return ExitError(exitFailure)
	}
	return errcode.Errorf(errcode.Conflict, "%s, so nothing was merged: choose a side with --prefer from or --prefer into, or leave paths out with --exclude",
		Count(r.Conflicts.Count, "conflict"))
}

func printMergeNotes(w io.Writer, verb string, r tarutil.Report) {
	for _, note := range r.First {
		if note.Reason == "" {
			fmt.Fprintf(w, "%s\t%s\n", verb, Text(note.Path))
		} else {
			fmt.Fprintf(w, "%s\t%s: %s\n", verb, Text(note.Path), printable(note.Reason))
		}
	}
	if more := r.Count - int64(len(r.First)); more > 0 {
		fmt.Fprintf(w, "%s\t%d more\n", verb, more)
	}
}
