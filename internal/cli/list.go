package cli

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"wsfs/client"
	"wsfs/internal/storage/s3io"
)

// PrintEach prints the items of a list as they come, since there may be millions. If the list fails
// partway, its JSON array is left open, and the error follows on a line of its own.
func PrintEach[T any](cmd *cobra.Command, describe func(T) string, each func(func(T) error) error) error {
	out := streamOf(cmd)
	asJSON, before := WantsJSON(cmd), "["
	err := each(func(item T) error {
		if !asJSON {
			_, err := fmt.Fprintln(out, describe(item))
			return err
		}
		entry, err := Marshal(item)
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

// streamOf returns the writer of a long output, which a stalled reader cannot keep from being interrupted.
func streamOf(cmd *cobra.Command) *bufio.Writer {
	return bufio.NewWriter(s3io.Interruptible(cmd.Context(), cmd.OutOrStdout()))
}

// ChangedFlag adds the --path of a log command.
func ChangedFlag(flags *pflag.FlagSet, paths *[]string) {
	flags.StringArrayVar(paths, "path", nil, "only the snapshots in which this `PATH`, or anything beneath it, changed (repeatable)")
}

// PrintSnapshots prints the result of a log command.
func PrintSnapshots(cmd *cobra.Command, list []client.Snapshot) error {
	return Print(cmd, list, func(w io.Writer) {
		fmt.Fprintln(w, "NAME\tCREATED\tKIND\tSIZE\tINODES\tLABELS")
		for _, info := range list {
			var labels []string
			for _, key := range slices.Sorted(maps.Keys(info.Labels)) {
				labels = append(labels, Text(key+"="+info.Labels[key]))
			}
			fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%d\t%s\n", info.Name, Time(info.Created), info.Kind, Bytes(info.Bytes), info.Inodes, strings.Join(labels, ", "))
		}
	})
}
