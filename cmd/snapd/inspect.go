package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"wsfs/client"
	"wsfs/internal/cli"
)

func (a *app) processCommands() []*cobra.Command {
	return []*cobra.Command{a.signalCommand(), a.logsCommand(), a.statsCommand(), a.healthCommand()}
}

func (a *app) logsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "logs NAME [JOB]", Short: "Print the output of a sandbox's jobs, or its console", Args: cobra.RangeArgs(1, 2)}
	var opts client.LogOptions
	tail := cmd.Flags().IntP("tail", "n", 0, "only the last `N` lines")
	cmd.Flags().BoolVarP(&opts.Follow, "follow", "f", false, "keep printing new output")
	console := cmd.Flags().Bool("console", false, "print the messages of the VM's kernel and agent since it booted")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		if len(args) > 1 {
			opts.Job = args[1]
		}
		if cmd.Flags().Changed("tail") {
			opts.Tail = tail
		}
		switch {
		case *tail < 0:
			return cli.Usagef("--tail cannot be negative")
		case *console && (opts.Follow || opts.Job != ""):
			return cli.Usagef("--console takes neither a job nor --follow")
		case *console:
			return a.printConsole(ctx, args[0], opts.Tail)
		}
		return a.client.Logs(ctx, args[0], opts, a.printLogEvent)
	})
}

func (a *app) printLogEvent(e client.Event) (err error) {
	if a.json() {
		return json.NewEncoder(os.Stdout).Encode(e)
	}
	if e.DroppedJobs > 0 {
		progress(fmt.Sprintf("the output of %s was dropped to make room for newer jobs", cli.Count(e.DroppedJobs, "finished job")))
	}
	if e.Dropped > 0 {
		progress(fmt.Sprintf("%d bytes of %s of job %s were dropped while nobody read them", e.Dropped, e.Stream, e.JobID))
	}
	if e.Stream == "stderr" {
		_, err = os.Stderr.Write(e.Data)
	} else {
		_, err = os.Stdout.Write(e.Data)
	}
	return err
}

func (a *app) printConsole(ctx context.Context, sandbox string, tail *int) error {
	console, err := a.client.Console(ctx, sandbox)
	if err != nil {
		return err
	}
	if lines := slices.Collect(strings.Lines(console.Text)); tail != nil {
		console.Text = strings.Join(lines[max(0, len(lines)-*tail):], "")
	}
	return a.print(console, func(w io.Writer) { fmt.Fprint(w, console.Text) })
}

func (a *app) statsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "stats [NAME...]", Short: "Show the resource use of sandboxes; by default, of all that run on the daemon"}
	return a.remote(cmd, func(ctx context.Context, names []string) error {
		all, err := a.measureSandboxes(ctx, names)
		if err != nil {
			return err
		}
		return a.print(all, func(w io.Writer) {
			fmt.Fprintln(w, "NAME\tSTATE\tCPU\tMEMORY\tDISK\tWORKSPACE\tTASKS")
			for _, s := range all {
				if s.State != client.Running {
					fmt.Fprintf(w, "%s\t%s\t-\t-\t-\t-\t-\n", s.Name, s.State)
					continue
				}
				fmt.Fprintf(w, "%s\t%s\t%.0f%%\t%s / %s\t%s / %s\t%s\t%d\n", s.Name, s.State, s.CPUPercent, cli.Bytes(s.MemoryBytes),
					cli.Bytes(s.MemoryLimitBytes), cli.Bytes(s.DiskBytes), cli.Bytes(s.DiskLimitBytes), cli.Bytes(s.WorkspaceBytes), s.Tasks)
			}
		})
	})
}

// measureSandboxes returns the statistics of the named sandboxes. Without names it measures all
// that are running, and skips those that it cannot: silently if they run on another daemon or have
// just been removed, and otherwise with a note on stderr.
func (a *app) measureSandboxes(ctx context.Context, names []string) ([]client.Stats, error) {
	named := len(names) > 0
	if !named {
		list, err := a.client.Sandboxes(ctx)
		if err != nil {
			return nil, err
		}
		for _, s := range list {
			if s.State == client.Running {
				names = append(names, s.Name)
			}
		}
	}
	all := make([]client.Stats, len(names))
	var group errgroup.Group
	group.SetLimit(16)
	for i, name := range names {
		group.Go(func() (err error) {
			all[i], err = a.client.Stats(ctx, name)
			code := client.CodeOf(err)
			if named || code == "" {
				return err
			}
			if code != client.CodeBusy && code != client.CodeNotFound {
				progress(name + ": " + err.Error())
			}
			return nil
		})
	}
	err := group.Wait()
	return slices.DeleteFunc(all, func(s client.Stats) bool { return s.Name == "" }), err
}

func (a *app) healthCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "health NAME", Short: "Check a sandbox's agent, mounts and root disk", Args: cobra.ExactArgs(1)}
	timeout := cli.Duration(cmd.Flags(), "timeout", 10*time.Second, "how long the checks may take")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		health, err := a.client.CheckHealth(ctx, args[0], *timeout)
		if err != nil {
			return err
		}
		verdict := "is healthy"
		if !health.Healthy {
			verdict = "is not healthy: " + cli.Text(health.Problem)
		}
		if err := a.print(health, func(w io.Writer) { fmt.Fprintln(w, health.Name, verdict) }); err != nil || health.Healthy {
			return err
		}
		return cli.ExitError(1)
	})
}
