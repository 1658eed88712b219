package main

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"wsfs/internal/cli"
	"wsfs/internal/server/mcp"
	"wsfs/internal/storage/volume"
)

func (a *app) mcpCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "mcp", Short: "Give an MCP host tools for sandboxes, on stdin and stdout", Args: cobra.NoArgs}
	sandbox := cmd.Flags().String("sandbox", "", "confine the tools to the sandbox of this `NAME`")
	return a.remote(cmd, func(ctx context.Context, _ []string) error {
		cmd.SetOut(os.Stderr) // stdout is the protocol's, even for an error with --json
		// An empty name, as from a variable that is not set, must not open all the sandboxes.
		if err := volume.CheckName("sandbox", *sandbox); err != nil && cmd.Flags().Changed("sandbox") {
			return cli.Usagef("--sandbox: %w", err)
		}
		return mcp.Serve(ctx, mcp.Caller{Client: a.client, Sandbox: *sandbox}, os.Stdin, os.Stdout)
	})
}
