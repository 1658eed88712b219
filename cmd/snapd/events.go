package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/cli"
)

const linesOfJSON = " With --json it prints one object to a line, each with the cursor from which to go on."

func (a *app) eventsCommand() *cobra.Command {
	const short = "Print changes of state, jobs, snapshots and denials; by default, of the whole namespace"
	cmd := &cobra.Command{Use: "events [NAME]", Short: short, Args: cobra.MaximumNArgs(1),
		Long: short + ".\nIt has those of all daemons, for about a day." + linesOfJSON}
	var opts client.EventOptions
	cmd.Flags().BoolVarP(&opts.Follow, "follow", "f", false, "keep printing new events")
	cmd.Flags().StringVar(&opts.Cursor, "cursor", "", "only those after the `CURSOR` of an earlier event, or after \"now\"")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		if len(args) > 0 {
			if opts.Sandbox = args[0]; opts.Sandbox == "" {
				return cli.Usagef("the name is empty; leave it out for the whole namespace")
			}
		}
		return a.client.Events(ctx, opts, func(e client.SandboxEvent) error {
			return a.print(e, func(w io.Writer) { printEvent(w, e) })
		})
	})
}

func printEvent(w io.Writer, e client.SandboxEvent) {
	if e.Type == client.EventPosition {
		return
	}
	words := []string{cli.Time(e.Time), cli.Text(cmp.Or(e.Sandbox, "-")), cli.Text(string(e.Type))}
	for _, word := range []string{string(e.State), e.Job, e.Action, e.Target} {
		if word != "" {
			words = append(words, cli.Text(word))
		}
	}
	if e.ExitCode != nil {
		words = append(words, fmt.Sprint("with status ", *e.ExitCode))
	}
	if e.Type == client.EventState {
		words = append(words, "on", cli.Text(e.Host))
	}
	if e.Skipped > 0 {
		words = append(words, fmt.Sprintf("and %d more", e.Skipped))
	}
	line := strings.Join(words, " ")
	if e.Reason != "" {
		line += ": " + cli.Text(e.Reason)
	}
	fmt.Fprintln(w, line)
}

func (a *app) watchCommand() *cobra.Command {
	const short = "Print the changes of a sandbox's workspace as they happen"
	cmd := &cobra.Command{Use: "watch NAME [PATH]", Short: short, Args: cobra.RangeArgs(1, 2),
		Long: short + ".\nPATH is a file or directory in the workspace. The watch neither wakes the sandbox nor keeps it awake." + linesOfJSON}
	var opts client.WatchOptions
	cmd.Flags().StringVar(&opts.Cursor, "cursor", "", "begin after the `CURSOR` of an earlier change")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		if len(args) > 1 {
			opts.Path = args[1]
		}
		announced := a.json()
		return a.client.Watch(ctx, args[0], opts, func(change client.FileChange) error {
			if change.Type == client.EventPosition && !announced {
				announced = true
				progress("watching " + args[0])
			}
			return a.print(change, func(w io.Writer) { printFileChange(w, change) })
		})
	})
}

func printFileChange(w io.Writer, change client.FileChange) {
	name := func(path string) string {
		if change.Dir {
			path += "/"
		}
		return cli.Text(path)
	}
	switch change.Type {
	case client.EventPosition:
	case client.EventMissed:
		fmt.Fprintln(w, change.Type, cli.Text(change.Reason))
	case client.FileRenamed:
		fmt.Fprintln(w, change.Type, name(change.From), "->", name(change.Path))
	default:
		fmt.Fprintf(w, "%-6s %s\n", cli.Text(string(change.Type)), name(change.Path))
	}
}
