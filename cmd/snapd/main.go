// Command snapd is both the daemon that runs microVM sandboxes on wsfs workspaces and that daemon's
// client. It is unrelated to Canonical's snapd.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/cli"
)

type app struct {
	root   *cobra.Command
	client *client.Client // set for a remote command
	url    string         // of the daemon that client calls
}

func main() {
	a := &app{root: &cobra.Command{Use: "snapd", Short: "MicroVM sandboxes that pause into a bucket"}}
	cobra.EnableCommandSorting = false
	cli.Program.StopLimit = cli.DefaultStopLimit
	a.root.AddCommand(a.serveCommand(), a.drainCommand(), a.setupCommand(), a.doctorCommand(), a.demoCommand(),
		a.createCommand(), a.runCommand(), a.execCommand(), a.jobsCommand(), a.waitCommand(), a.attachCommand())
	a.root.AddCommand(a.stateCommands()...)
	a.root.AddCommand(a.updateCommand(), a.rmCommand(), a.listCommand(), a.statusCommand(), a.persistCommand(), a.hydrateCommand())
	a.root.AddCommand(slices.Concat(a.historyCommands(), a.checkpointCommands(), a.processCommands(), a.fileCommands(), a.portCommands(), a.imageCommands())...)
	a.root.AddCommand(a.sshCommand(), a.sshConfigCommand(), a.forwardCommand())
	a.root.AddCommand(a.eventsCommand(), a.watchCommand(), a.buildCommand())
	a.root.AddCommand(a.secretCommand(), a.mcpCommand(), a.consoleCommand())
	os.Exit(cli.Main(a.root))
}

type runFunc func(ctx context.Context, args []string) error

// local sets the run function of a command that needs no daemon.
func local(cmd *cobra.Command, run runFunc) *cobra.Command {
	cmd.RunE = func(cmd *cobra.Command, args []string) error { return withCode(run(cmd.Context(), args)) }
	return cmd
}

// remote sets the run function of a command that calls the daemon. The API key has no flag, because
// any user of the host can read a command line.
func (a *app) remote(cmd *cobra.Command, run runFunc) *cobra.Command {
	url := cmd.Flags().String("url", "", "the daemon's `URL` ($SNAPD_URL; default "+client.DefaultURL+")")
	return local(cmd, func(ctx context.Context, args []string) (err error) {
		a.url = cmp.Or(*url, os.Getenv("SNAPD_URL"), client.DefaultURL)
		if a.client, err = client.New(a.url, client.Options{APIKey: os.Getenv("SNAPD_API_KEY")}); err != nil {
			return cli.Usagef("%w", err)
		}
		return run(ctx, args)
	})
}

// withCode converts the daemon's error, so that --json and the exit status show its code.
func withCode(err error) error {
	if e, ok := errors.AsType[*client.Error](err); ok {
		return &cli.Failure{Code: string(e.Code), Message: err.Error(), Member: e.Member, Reason: e.Reason}
	}
	return err
}

// exitWith reports err, and exits with the given status.
func (a *app) exitWith(status int, err error) error {
	failure := cli.FailureOf(withCode(err))
	progress(failure.Message)
	return errors.Join(a.print(map[string]*cli.Failure{"error": failure}, func(io.Writer) {}), cli.ExitError(status))
}

func (a *app) json() bool { return cli.WantsJSON(a.root) }

func (a *app) print(result any, text func(io.Writer)) error { return cli.Print(a.root, result, text) }

func progress(message string) { fmt.Fprintln(os.Stderr, "snapd:", message) }
