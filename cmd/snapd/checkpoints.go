package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/base/units"
	"wsfs/internal/cli"
)

func (a *app) checkpointCommands() []*cobra.Command {
	group := &cobra.Command{Use: "checkpoint", Short: "Create, list, show and remove checkpoints of whole sandboxes", Args: cobra.NoArgs}
	group.RunE = func(*cobra.Command, []string) error { return cli.Usagef("give a subcommand: create, list, show or rm") }
	group.AddCommand(a.checkpointCreateCommand(), a.checkpointListCommand(), a.checkpointShowCommand(), a.checkpointRmCommand())
	return []*cobra.Command{group, a.rollbackCommand()}
}

func (a *app) checkpointCreateCommand() *cobra.Command {
	const short = "Keep a sandbox's workspace, disk and memory as they are now"
	cmd := &cobra.Command{Use: "create NAME CHECKPOINT", Short: short, Args: cobra.ExactArgs(2), ValidArgsFunction: completeNewCheckpoint,
		Long: short + ".\nA running sandbox runs on. The checkpoint outlives it, and stays until it is removed."}
	var spec client.CheckpointSpec
	cmd.Flags().BoolVar(&spec.Cold, "cold", false, "leave the memory out, as for a stopped sandbox")
	labels := cmd.Flags().StringArray("label", nil, "a label `K=V`; may be repeated")
	return a.remote(cmd, func(ctx context.Context, args []string) (err error) {
		spec.Name = args[1]
		if spec.Labels, err = cli.Pairs("label", *labels); err != nil {
			return err
		}
		made, err := a.client.CreateCheckpoint(ctx, args[0], spec)
		if err != nil {
			return err
		}
		return a.print(made, func(w io.Writer) {
			fmt.Fprintf(w, "%s is a %s checkpoint of %s\n", made.Name, warmth(made), made.Sandbox)
		})
	})
}

func (a *app) checkpointListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the namespace's checkpoints and templates", Args: cobra.NoArgs}
	var filter client.CheckpointFilter
	cmd.Flags().StringArrayVar(&filter.Labels, "label", nil, "only those with the label `K[=V]`; may be repeated")
	cmd.Flags().StringVar(&filter.Sandbox, "sandbox", "", "only those that were taken of the sandbox `NAME`")
	return a.remote(cmd, func(ctx context.Context, _ []string) error {
		// A script whose variable is empty must not go on to remove every checkpoint.
		if err := refuseEmpty(cmd, "sandbox"); err != nil {
			return err
		}
		list, err := a.client.Checkpoints(ctx, filter)
		if err != nil {
			return err
		}
		return a.print(list, func(w io.Writer) { printCheckpoints(w, list, time.Now()) })
	})
}

// printCheckpoints writes a table. The source of a template is its image.
func printCheckpoints(w io.Writer, list []client.Checkpoint, now time.Time) {
	fmt.Fprintln(w, "NAME\tKIND\tSTART\tSOURCE\tAGE\tPROBLEM")
	for _, c := range list {
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\n", cli.Text(c.Name), cli.Text(cmp.Or(string(c.Kind), "-")), cmp.Or(warmth(c), "-"),
			cli.Text(cmp.Or(c.Sandbox, c.Image, "-")), age(c.Created, now), cli.Text(cmp.Or(c.Problem, "-")))
	}
}

// warmth says how a sandbox starts from a checkpoint, or nothing if none can.
func warmth(c client.Checkpoint) string {
	switch {
	case c.Problem != "":
		return ""
	case c.Cold:
		return "cold"
	}
	return "warm"
}

// age returns the time since then, in the largest unit of which two have passed.
func age(then, now time.Time) string {
	if then.IsZero() {
		return "-"
	}
	passed := max(0, now.Sub(then)) // the daemon's clock may be ahead
	for _, unit := range []time.Duration{24 * time.Hour, time.Hour, time.Minute} {
		if passed >= 2*unit {
			return units.FormatDuration(passed.Truncate(unit))
		}
	}
	return units.FormatDuration(passed.Truncate(time.Second))
}

func (a *app) checkpointShowCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "show CHECKPOINT", Short: "Describe a checkpoint, with the variables and secrets that a warm start needs", Args: cobra.ExactArgs(1)}
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		c, err := a.client.Checkpoint(ctx, args[0])
		if err != nil {
			return err
		}
		return a.print(c, func(w io.Writer) { printCheckpoint(w, c) })
	})
}

func printCheckpoint(w io.Writer, c client.Checkpoint) {
	d := details{w}
	d.line("kind", string(c.Kind))
	d.line("start", warmth(c))
	d.line("id", c.ID)
	d.line("created", cli.Time(c.Created))
	d.line("sandbox", c.Sandbox)
	d.line("image", c.Image)
	d.line("user", c.User)
	d.hardware(c.MemoryMiB, c.CPUs, c.DiskBytes)
	d.line("workspace", "at "+c.WorkspacePath)
	d.mounts(c.Mounts)
	d.line("secrets", strings.Join(c.Secrets, " "))
	d.line("env", strings.Join(c.EnvNames, " "))
	d.labels(c.Labels)
	d.platform(c.Platform)
	d.line("problem", c.Problem)
}

func (a *app) checkpointRmCommand() *cobra.Command {
	const short = "Delete checkpoints or templates; sandboxes that came from them are not affected"
	cmd := &cobra.Command{Use: "rm CHECKPOINT...", Short: short, Args: cobra.MinimumNArgs(1),
		Long: short + ".\nA failure does not stop it from trying the other names. With --json it prints one object for each that it has removed."}
	return a.remote(cmd, forEachName(func(ctx context.Context, name string) error {
		if err := a.client.RemoveCheckpoint(ctx, name); err != nil {
			return err
		}
		return a.print(map[string]string{"removed": name}, func(w io.Writer) { fmt.Fprintln(w, name, "is removed") })
	}))
}

func (a *app) rollbackCommand() *cobra.Command {
	const short = "Put a sandbox back to one of its checkpoints"
	cmd := &cobra.Command{Use: "rollback NAME CHECKPOINT", Short: short, Args: cobra.ExactArgs(2),
		Long: short + ", or to the one that it was created from.\n" +
			"It keeps its ports, its settings and its workspace's history. What is replaced becomes a checkpoint, which a notice names."}
	cold := cmd.Flags().Bool("cold", false, "leave the checkpoint's memory out")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		return a.printState(a.client.Rollback(ctx, args[0], client.RollbackSpec{Checkpoint: args[1], Cold: *cold}))
	})
}
