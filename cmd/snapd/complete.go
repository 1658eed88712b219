package main

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/sandbox"
	"wsfs/sandbox/vmm"
)

func init() {
	maps.Copy(cli.Program.Formats, sandbox.Formats())
	cli.Program.Completions = cli.Completions{
		"NAME": completeSandbox(), "create NAME": cobra.NoFileCompletions,
		"pause NAME": completeSandbox(client.Running), "resume NAME": completeSandbox(client.Paused),
		"start NAME":  completeSandbox(client.Stopped, client.Lost),
		"[NAME:]FROM": cli.Files, "[NAME:]TO": cli.Files, "load PATH": cli.Files,
		"--workspace": fromDaemon(workspaceSpecs), "--workspace-mode": cli.Choices(string(client.FUSE), string(client.Bridge)),
		"--driver": cli.Choices("auto", "firecracker", "qemu"), "--accel": cli.Choices("auto", vmm.KVM, vmm.TCG),
		"--cpu-model": cli.Choices(vmm.CPUModels...),
	}
}

// fromDaemon completes from the daemon that the command being typed would call.
func fromDaemon(list func(ctx context.Context, c *client.Client, typed string) ([]string, error)) cobra.CompletionFunc {
	return cli.Names(func(ctx context.Context, cmd *cobra.Command, typed string) (names []string, err error) {
		a := &app{root: cmd.Root()}
		ask := a.remote(&cobra.Command{}, func(ctx context.Context, _ []string) (err error) {
			names, err = list(ctx, a.client, typed)
			return err
		})
		ask.SetContext(ctx)
		if url := cmd.Flags().Lookup("url"); url != nil {
			err = ask.Flags().Set("url", url.Value.String())
		}
		if err == nil {
			err = ask.RunE(ask, nil)
		}
		return names, err
	})
}

// completeSandbox offers the sandboxes in the given states, or all of them if no state is given.
func completeSandbox(states ...client.State) cobra.CompletionFunc {
	return fromDaemon(func(ctx context.Context, c *client.Client, _ string) (names []string, err error) {
		all, err := c.Sandboxes(ctx)
		for _, s := range all {
			if len(states) == 0 || slices.Contains(states, s.State) {
				names = append(names, cobra.CompletionWithDesc(s.Name, string(s.State)))
			}
		}
		return names, err
	})
}

func workspaceSpecs(ctx context.Context, c *client.Client, typed string) (names []string, err error) {
	if workspace, _, found := strings.Cut(typed, "@"); found {
		snapshots, err := c.Snapshots(ctx, workspace)
		for _, s := range snapshots {
			names = append(names, workspace+"@"+s.Name)
		}
		return names, err
	}
	workspaces, err := c.Workspaces(ctx)
	for _, w := range workspaces {
		names = append(names, w.Name)
	}
	return names, err
}
