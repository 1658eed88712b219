package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/snapshot"
)

func duCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "du [WORKSPACE]",
		Short: "Show what takes up the store, and what gc would free",
		Long: "Show what takes up the store, and what gc would free. Removing something makes garbage of its exclusive bytes.\n" +
			"With the name of a workspace, sandbox or checkpoint, show its parts and snapshots.",
		Args: cobra.MaximumNArgs(1),
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
			name := strings.Join(args, "")
			usage, err := snapshot.Usage(cmd.Context(), s, snapshot.UsageOptions{Name: name})
			if err != nil {
				return err
			}
			return cli.Print(cmd, usage, func(w io.Writer) {
				printOwners(w, usage.Owners, name != "")
				if name == "" {
					printCategories(w, usage)
				}
				notes := append(ancestorNotes(usage.Owners), usage.Notes...)
				if len(notes) > 0 {
					fmt.Fprintln(w)
				}
				printVersionsAdvice(w, usage.LifecycleRule, notes...)
			})
		}),
	}
}

// ancestorNotes names the workspaces whose ancestors keep much that nothing else has.
func ancestorNotes(owners []snapshot.OwnerUsage) (notes []string) {
	const much, maxNotes = 1 << 20, 5
	for _, o := range owners {
		for _, p := range o.Parts {
			if o.Kind == "workspace" && p.Kind == "ancestors" && p.ExclusiveBytes >= much && len(notes) < maxNotes {
				notes = append(notes, fmt.Sprintf("%s keeps %s only for merges; `wsfs rm %[1]s --ancestors` gives that up", o.Name, cli.Bytes(p.ExclusiveBytes)))
			}
		}
	}
	return notes
}

// column aligns a size to the right.
func column(bytes int64) string { return fmt.Sprintf("%9s", cli.Bytes(bytes)) }

func printOwners(w io.Writer, owners []snapshot.OwnerUsage, withParts bool) {
	if len(owners) > 0 {
		fmt.Fprintf(w, "%9s\t%9s\t%9s\tKIND\tNAME\n", "SIZE", "EXCLUSIVE", "SHARED")
	}
	row := func(bytes, exclusive, shared int64, kind, name string) {
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\n", column(bytes), column(exclusive), column(shared), kind, cli.Text(name))
	}
	for _, o := range owners {
		if withParts {
			row(o.Bytes, o.ExclusiveBytes, o.SharedBytes, o.Kind, o.Name)
			for _, p := range o.Parts {
				row(p.Bytes, p.ExclusiveBytes, p.SharedBytes, "  "+p.Kind, strings.TrimSuffix(o.Name+"@"+p.Snapshot, "@"))
			}
			continue
		}
		name, snapshots := o.Name, 0
		for _, p := range o.Parts {
			if p.Snapshot != "" {
				snapshots++
			}
		}
		if snapshots > 0 {
			name += " (" + cli.Count(snapshots, "snapshot") + ")"
		}
		row(o.Bytes, o.ExclusiveBytes, o.SharedBytes, o.Kind, name)
	}
}

var categoryLabels = map[string]string{
	snapshot.UsageWorkspaces:  "exclusive to workspaces",
	snapshot.UsageSandboxes:   "exclusive to sandboxes",
	snapshot.UsageCheckpoints: "exclusive to checkpoints",
	snapshot.UsageImages:      "exclusive to images",
	snapshot.UsageTemplates:   "exclusive to templates",
	snapshot.UsageInternal:    "exclusive to internal workspaces",
	snapshot.UsageShared:      "shared among those",
	snapshot.UsageReaders:     "kept only for readers",
	snapshot.UsageCommitting:  "uploaded for commits that have not ended",
	snapshot.UsageRecords:     "records and tombstones",
	snapshot.UsageForeign:     "objects that are not ours",
}

func printCategories(w io.Writer, usage snapshot.StoreUsage) {
	if len(usage.Owners) > 0 {
		fmt.Fprintln(w)
	}
	for _, c := range usage.Categories {
		label, ok := categoryLabels[c.Name]
		switch {
		case c.Bytes == 0:
			continue
		case c.Name == snapshot.UsageGarbage && usage.Versioning != "":
			label = "garbage, of which gc would turn " + cli.Bytes(usage.CollectableBytes) + " into old versions"
		case c.Name == snapshot.UsageGarbage:
			label = "garbage, of which gc would free " + cli.Bytes(usage.CollectableBytes)
		case !ok:
			label = strings.ReplaceAll(c.Name, "_", " ")
		}
		fmt.Fprintf(w, "%s\t%3.0f%%\t%s\n", column(c.Bytes), 100*float64(c.Bytes)/float64(usage.TotalBytes), label)
	}
	fmt.Fprintf(w, "%s\t\ttotal\n", column(usage.TotalBytes))
}
