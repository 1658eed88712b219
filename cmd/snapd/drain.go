package main

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"wsfs/internal/cli"
)

func (a *app) drainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "drain", Short: "Move a daemon's sandboxes to other daemons, and stop it accepting new ones", Args: cobra.NoArgs,
		Long: "Pause all of a daemon's sandboxes, which the other daemons on its store then resume.\n" +
			"The daemon starts no sandbox, and reports that it is not ready, until it is restarted or the drain is undone.",
	}
	undo := cmd.Flags().Bool("undo", false, "accept sandboxes again")
	return a.remote(cmd, func(ctx context.Context, _ []string) error {
		if *undo {
			if err := a.client.Undrain(ctx); err != nil {
				return err
			}
			return a.print(map[string]bool{"draining": false}, func(w io.Writer) { fmt.Fprintln(w, "the daemon takes sandboxes again") })
		}
		drained, err := a.client.Drain(ctx)
		if err != nil {
			return err
		}
		return a.print(drained, func(w io.Writer) {
			for _, s := range drained.Paused {
				fmt.Fprintf(w, "paused %s of namespace %s\n", s.Name, s.Namespace)
			}
			fmt.Fprintln(w, cli.Text(drained.Host), "is drained")
		})
	})
}
