package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"wsfs/client"
	"wsfs/internal/cli"
)

func (a *app) printState(s client.Sandbox, err error) error {
	if err != nil {
		return err
	}
	return a.print(s, func(w io.Writer) {
		fmt.Fprintf(w, "%s is %s\n", s.Name, s.State)
		printNotices(w, s.Notices)
	})
}

func printNotices(w io.Writer, notices []string) {
	for _, text := range notices {
		fmt.Fprintln(w, "notice:", cli.Text(text))
	}
}

// stateCommands returns the commands that change a sandbox's state. Each calls a route that
// sandboxRoutes in package api binds to the sandbox.Manager's method of the same name.
func (a *app) stateCommands() (commands []*cobra.Command) {
	for _, change := range []struct {
		verb, short string
		do          func(*client.Client, context.Context, string) (client.Sandbox, error)
	}{
		{"pause", "Move a sandbox, with its memory and disks, into the store", (*client.Client).Pause},
		{"stop", "End a sandbox's processes, and keep its disk and workspace", (*client.Client).Stop},
		{"kill", "Stop a sandbox without waiting for its guest, keeping only the writes that have reached the host", (*client.Client).Kill},
		{"start", "Boot a stopped or lost sandbox", (*client.Client).Start},
	} {
		cmd := &cobra.Command{Use: change.verb + " NAME", Short: change.short, Args: cobra.ExactArgs(1)}
		commands = append(commands, a.remote(cmd, func(ctx context.Context, args []string) error {
			return a.printState(change.do(a.client, ctx, args[0]))
		}))
	}
	return slices.Insert(commands, 1, a.resumeCommand(), a.forkCommand())
}

func (a *app) resumeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "resume NAME", Short: "Continue a paused sandbox", Args: cobra.ExactArgs(1)}
	check := cmd.Flags().Bool("check", false, "only check whether this daemon can resume it")
	cold := cmd.Flags().Bool("cold", false, "discard its memory, and boot it on its disks and workspace")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		switch {
		case *check && *cold:
			return cli.Usagef("give --check or --cold, not both")
		case *cold:
			return a.printState(a.client.ResumeCold(ctx, args[0]))
		case !*check:
			return a.printState(a.client.Resume(ctx, args[0]))
		}
		if err := a.client.CheckResume(ctx, args[0]); err != nil {
			return err
		}
		return a.print(map[string]string{"resumable": args[0]}, func(w io.Writer) { fmt.Fprintln(w, args[0], "can be resumed here") })
	})
}

func (a *app) forkCommand() *cobra.Command {
	const short = "Copy a running or paused sandbox, with its memory and workspace"
	cmd := &cobra.Command{Use: "fork NAME NEW", Short: short, Args: cobra.ExactArgs(2),
		Long: short + ".\nThe copy has its source's settings, unless a flag gives others. --env, --label and --read-only-path add to the source's.\n" +
			"Other hardware, mounts or user, another value for a variable, and fewer secrets need --cold."}
	readSpec, flags := withLastingFlags(cmd, specFlags(cmd)), cmd.Flags()
	flags.VisitAll(func(f *pflag.Flag) { f.Usage, _, _ = strings.Cut(f.Usage, " (default ") })
	flags.Lookup("workspace").Usage = "a new workspace for the copy (default a private one)"
	flags.Lookup("cold").Usage = "leave the memory out: the copy boots, or is stopped if its source is paused"
	flags.Lookup("image").Hidden, flags.Lookup("disk").Hidden = true, true // they can only repeat the source's
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		spec, err := readSpec(args[1])
		if err = cmp.Or(err, refuseTurningOff(flags)); err != nil {
			return err
		}
		return a.printState(a.client.ForkSandbox(ctx, args[0], client.ForkSpec(spec)))
	})
}

// refuseTurningOff fails for a flag of fork that is set to zero, which would keep the source's setting.
func refuseTurningOff(flags *pflag.FlagSet) error {
	for _, name := range []string{"idle-pause", "ttl", "expire-paused", "checkpoint-every", "recover", "local-disk", "track-jobs"} {
		if f := flags.Lookup(name); f.Changed && f.Value.String() == f.DefValue {
			return cli.Usagef("a fork cannot turn --%s off; make a checkpoint, and run `snapd create --from`", name)
		}
	}
	return nil
}

func (a *app) rmCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "rm NAME[@SNAPSHOT]...", Short: "Delete sandboxes, or their snapshots; named workspaces are kept", Args: cobra.MinimumNArgs(1),
		Long: "Delete sandboxes, or their snapshots; named workspaces are kept. A failure does not stop it from trying the other names.\n" +
			"With --json it prints one object for each that it has removed.",
	}
	var opts client.DeleteOptions
	cmd.Flags().BoolVar(&opts.Force, "force", false, "discard writes that cannot be stored")
	return a.remote(cmd, forEachName(func(ctx context.Context, name string) error {
		if name, snapshot, found := strings.Cut(name, "@"); found {
			return a.removeSnapshot(ctx, name, snapshot)
		}
		result, err := a.client.Delete(ctx, name, opts)
		if err != nil {
			return err
		}
		return a.print(result, func(w io.Writer) {
			fmt.Fprintln(w, name, "is removed")
			printNotices(w, result.Notices)
		})
	}))
}

// forEachName runs do for each argument, also after a failure, until it is interrupted.
func forEachName(do func(ctx context.Context, name string) error) runFunc {
	return func(ctx context.Context, names []string) (failures error) {
		for _, name := range names {
			failures = errors.Join(failures, do(ctx, name))
			if ctx.Err() != nil {
				break
			}
		}
		return failures
	}
}
