package cli

import (
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"wsfs/internal/storage/objstore"
	"wsfs/tarutil"
)

const jsonFlag = "json"

// WantsJSON reports whether --json was given.
func WantsJSON(cmd *cobra.Command) bool {
	on, _ := cmd.Root().PersistentFlags().GetBool(jsonFlag)
	return on
}

// Print prints a result as JSON if --json was given. Otherwise it calls text, and aligns its
// tab-separated output in columns.
func Print(cmd *cobra.Command, result any, text func(w io.Writer)) error {
	if WantsJSON(cmd) {
		return printJSON(cmd.OutOrStdout(), result)
	}
	w := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
	text(w)
	return w.Flush()
}

// Text returns a user's string unchanged, or quoted if it has characters that a terminal could
// misinterpret.
func Text(s string) string {
	if !utf8.ValidString(s) || strings.HasPrefix(s, `"`) || strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(s)
	}
	return s
}

// printable is Text for a message, which may have several lines.
func printable(message string) string {
	lines := strings.Split(message, "\n")
	for i, line := range lines {
		if !strings.HasPrefix(line, `"`) || Text(line[1:]) != line[1:] {
			lines[i] = Text(line)
		}
	}
	return strings.Join(lines, "\n")
}

// Bytes formats a size for people to read.
func Bytes(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

// Count returns a number with its noun, which is given in the singular.
func Count[N ~int | ~int64 | ~uint64](n N, noun string) string {
	return english.Plural(int(n), noun, "")
}

// Time formats a time for people to read, or returns "-" for the zero time.
func Time(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.Local().Format(time.DateTime)
}

// PrintChecks prints the results of a doctor command, and fails if any check failed.
func PrintChecks(cmd *cobra.Command, checks []objstore.Check) error {
	err := Print(cmd, checks, func(w io.Writer) {
		for _, c := range checks {
			verdict := "ok"
			if !c.OK {
				verdict = "FAIL"
			}
			fmt.Fprintf(w, "%s\t%s\t%s\n", verdict, c.Name, printable(c.Detail))
			if c.Hint != "" {
				fmt.Fprintf(w, "\t\t%s\n", printable(c.Hint))
			}
		}
	})
	if err == nil && slices.ContainsFunc(checks, func(c objstore.Check) bool { return !c.OK }) {
		return ExitError(exitFailure)
	}
	return err
}

// PrintSummary describes an archive, with all that was left out of it.
func PrintSummary(w io.Writer, s tarutil.Summary) {
	fmt.Fprintf(w, "%s (%s, %s), %s of data in an archive of %s\nsha256 %s\n",
		Count(s.Members, "member"), Count(s.Files, "file"), Count(s.Dirs, "directory"), Bytes(s.Bytes), Bytes(s.ArchiveBytes), s.SHA256)
	if s.Excluded.Count > 0 {
		fmt.Fprintf(w, "excluded on request: %s, %s\n", Count(s.Excluded.Count, "entry"), Bytes(s.Excluded.Bytes))
	}
	printReport(w, "unmatched", s.Unmatched)
	printReport(w, "left out", s.LeftOut)
	printReport(w, "changed", s.Changed)
}

func printReport(w io.Writer, verb string, r tarutil.Report) {
	for _, note := range r.First {
		fmt.Fprintf(w, "%s: %s: %s\n", verb, Text(note.Path), note.Reason)
	}
	if more := r.Count - int64(len(r.First)); more > 0 {
		fmt.Fprintf(w, "%s: %d more\n", verb, more)
	}
}
