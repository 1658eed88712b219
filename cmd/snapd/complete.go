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
		"start NAME": completeSandbox(client.Stopped, client.Lost),
		"CHECKPOINT": completeCheckpoint(func(client.Checkpoint) bool { return true }), "--from": completeCheckpoint(isUsable),
		"rollback CHECKPOINT": completeRollback, "--sandbox": completeSandbox(),
		"restore NAME[@SNAPSHOT]": completeSnapshot("@"), "NAME[@SNAPSHOT]": completeSnapshot(""), "OTHER": completeSnapshot(""),
		"SECRET": completeSecret(false), "--secret": completeSecret(true), "--add-secret": completeSecret(true), "--remove-secret": completeSecret(true),
		"JOB": completeJob, "--job": completeJob, "--before-job": completeJob,
		"FROM[@SNAPSHOT]": completeSnapshot(""), "INTO": completeSandbox(), "--base": completeSnapshot("@"), "--prefer": cli.Choices("from", "into"),
		"[NAME:]FROM": cli.Files, "[NAME:]TO": cli.Files, "load PATH": cli.Files,
		"--workspace": fromDaemon(workspaceSpecs), "--workspace-mode": cli.Choices(string(client.FUSE), string(client.Bridge)),
		"--driver": cli.Choices("auto", "firecracker", "qemu"), "--accel": cli.Choices("auto", vmm.KVM, vmm.TCG),
		"--on-ttl": cli.Choices("remove", "pause", "stop"), "--auto-resume": cli.Choices("default", "always", "never"),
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

// completeCheckpoint offers the checkpoints that are wanted.
func completeCheckpoint(wanted func(client.Checkpoint) bool) cobra.CompletionFunc {
	return fromDaemon(func(ctx context.Context, c *client.Client, _ string) ([]string, error) {
		return checkpointNames(ctx, c, wanted)
	})
}

func checkpointNames(ctx context.Context, c *client.Client, wanted func(client.Checkpoint) bool) (names []string, err error) {
	all, err := c.Checkpoints(ctx, client.CheckpointFilter{})
	for _, checkpoint := range all {
		if wanted(checkpoint) {
			names = append(names, cobra.CompletionWithDesc(checkpoint.Name, commaList(string(checkpoint.Kind), warmth(checkpoint))))
		}
	}
	return names, err
}

// isUsable reports whether a sandbox can be told to start from a checkpoint.
func isUsable(c client.Checkpoint) bool { return c.Problem == "" && c.Kind != client.KindTemplate }

// completeRollback offers the checkpoints that the sandbox in the first argument can go back to.
func completeRollback(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	return fromDaemon(func(ctx context.Context, c *client.Client, _ string) ([]string, error) {
		s, err := c.Sandbox(ctx, args[0])
		if err != nil {
			return nil, err
		}
		return checkpointNames(ctx, c, func(c client.Checkpoint) bool { return isUsable(c) && (c.Sandbox == s.Name || c.Name == s.From) })
	})(cmd, args, typed)
}

// completeNewCheckpoint offers a sandbox, and then nothing. The keys of Completions cannot tell
// `checkpoint create` from `create`.
func completeNewCheckpoint(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return completeSandbox(client.Running, client.Paused, client.Stopped)(cmd, args, typed)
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
