package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/base/units"
	"wsfs/internal/cli"
)

func (a *app) statusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status NAME", Short: "Describe a sandbox", Args: cobra.ExactArgs(1)}
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		s, err := a.client.Sandbox(ctx, args[0])
		if err != nil {
			return err
		}
		return a.print(s, func(w io.Writer) { printStatus(w, s) })
	})
}

// printStatus writes a line for each setting, and none for an empty list.
func printStatus(w io.Writer, s client.Sandbox) {
	line := func(name string, values ...string) {
		for _, value := range values {
			if value = strings.TrimSpace(value); value != "" {
				fmt.Fprintf(w, "%s\t%s\n", name, cli.Text(value))
			}
		}
	}
	line("state", fmt.Sprintf("%s since %s", s.State, cli.Time(s.Changed)))
	line("reason", s.Reason)
	line("moving", when(s.Moving, "a drain has paused it, and it will resume automatically"))
	line("id", s.ID)
	line("created", cli.Time(s.Created))
	line("host", s.Host)
	line("image", s.Image)
	line("user", s.User)
	line("memory", units.FormatSize(int64(s.MemoryMiB)<<20))
	line("cpus", strconv.Itoa(s.CPUs))
	line("disk", units.FormatSize(s.DiskBytes))
	line("cold", when(s.Cold, "yes"))
	line("workspace", commaList(cmp.Or(s.Workspace, "(private)")+" at "+s.WorkspacePath, string(s.WorkspaceMode), when(s.ReadOnly, "read-only")))
	line("read-only", strings.Join(s.ReadOnlyPaths, " "))
	for _, m := range s.Mounts {
		line("mount", commaList(m.Source+" at "+m.Path, when(m.ReadOnly, "read-only"),
			when(m.Endpoint != "", "endpoint "+m.Endpoint), when(m.Profile != "", "profile "+m.Profile)))
	}
	line("egress", cmp.Or(strings.Join(s.Egress, " "), "none"))
	line("secrets", strings.Join(s.Secrets, " "))
	line("env", strings.Join(s.EnvNames, " "))
	for _, name := range slices.Sorted(maps.Keys(s.Labels)) {
		line("label", name+"="+s.Labels[name])
	}
	line("idle-pause", timeLimit(s.IdlePauseSeconds))
	line("ttl", timeLimit(s.TTLSeconds))
	line("expire-paused", timeLimit(s.ExpirePausedSeconds))
	line("platform", strings.Join([]string{s.Platform.Driver, s.Platform.Version, s.Platform.Accelerator, s.Platform.CPU}, " "))
	line("running time", units.FormatDuration(time.Duration(s.RanSeconds)*time.Second))
	line("problem", s.Problems...)
	line("notice", s.Notices...)
}

// when returns text if the condition holds, and otherwise nothing.
func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

// commaList joins the parts that are not empty.
func commaList(parts ...string) string {
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ", ")
}

func timeLimit(seconds float64) string {
	if seconds == 0 {
		return "never"
	}
	return units.FormatDuration(time.Duration(seconds * float64(time.Second)).Round(time.Millisecond))
}
