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
	d := details{w}
	d.line("state", fmt.Sprintf("%s since %s", s.State, cli.Time(s.Changed)))
	d.line("reason", s.Reason)
	d.line("moving", when(s.Moving, "a drain has paused it, and it will resume automatically"))
	d.line("id", s.ID)
	d.line("created", cli.Time(s.Created))
	d.line("host", s.Host)
	d.line("from", s.From)
	d.line("image", s.Image)
	d.line("user", s.User)
	d.hardware(s.MemoryMiB, s.CPUs, s.DiskBytes)
	d.line("next boot", describePending(s.Pending))
	d.line("local-disk", when(s.LocalDisk, "yes"))
	d.line("track-jobs", when(s.TrackJobs, "yes"))
	d.line("cold", when(s.Cold, "yes"))
	d.line("workspace", commaList(cmp.Or(s.Workspace, "(private)")+" at "+s.WorkspacePath, string(s.WorkspaceMode), when(s.ReadOnly, "read-only")))
	d.line("read-only", strings.Join(s.ReadOnlyPaths, " "))
	d.mounts(s.Mounts)
	d.line("egress", cmp.Or(strings.Join(s.Egress, " "), "none"))
	d.line("secrets", strings.Join(s.Secrets, " "))
	d.line("env", strings.Join(s.EnvNames, " "))
	d.labels(s.Labels)
	d.line("idle-pause", timeLimit(s.IdlePauseSeconds))
	d.line("ttl", timeLimit(s.TTLSeconds))
	d.line("ttl left", when(s.TTLSeconds > 0, units.FormatDuration(time.Duration(s.TTLLeftSeconds)*time.Second)))
	d.line("on-ttl", string(s.OnTTL))
	d.line("auto-resume", string(s.AutoResume))
	d.line("expire-paused", timeLimit(s.ExpirePausedSeconds))
	d.line("checkpoint-every", timeLimit(s.CheckpointEverySeconds))
	d.line("recover", when(s.Recover, "yes"))
	d.line("last checkpoint", s.LastCheckpoint)
	d.platform(s.Platform)
	d.line("running time", units.FormatDuration(time.Duration(s.RanSeconds)*time.Second))
	d.line("problem", s.Problems...)
	d.line("notice", s.Notices...)
}

// details writes the description of one sandbox or checkpoint.
type details struct{ w io.Writer }

// line writes each value that is not empty, after the name.
func (d details) line(name string, values ...string) {
	for _, value := range values {
		if value = strings.TrimSpace(value); value != "" {
			fmt.Fprintf(d.w, "%s\t%s\n", name, cli.Text(value))
		}
	}
}

func (d details) hardware(memoryMiB, cpus int, diskBytes int64) {
	d.line("memory", units.FormatSize(int64(memoryMiB)<<20))
	d.line("cpus", strconv.Itoa(cpus))
	d.line("disk", units.FormatSize(diskBytes))
}

func (d details) mounts(mounts []client.Mount) {
	for _, m := range mounts {
		d.line("mount", commaList(m.Source+" at "+m.Path, when(m.ReadOnly, "read-only"),
			when(m.Endpoint != "", "endpoint "+m.Endpoint), when(m.Profile != "", "profile "+m.Profile),
			when(m.Region != "", "region "+m.Region), when(m.Anonymous, "anonymous")))
	}
}

func (d details) labels(labels map[string]string) {
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		d.line("label", name+"="+labels[name])
	}
}

func (d details) platform(p client.Platform) {
	d.line("platform", strings.Join([]string{p.Driver, p.Version, p.Accelerator, p.CPU}, " "))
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
