// Command wsfs mounts workspaces, and works on their history and archives.
package main

import (
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/cli"
)

// settings holds the flags that every command takes.
var settings cli.StoreFlags

func main() {
	root := &cobra.Command{
		Use:   "wsfs",
		Short: "A workspace that acts like a local disk and lives in a bucket",
	}
	settings.Register(root.PersistentFlags())
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, cmd := range commands {
			cmd.GroupID = title
			root.AddCommand(cmd)
		}
	}
	cobra.EnableCommandSorting = false
	group("Mounts", mountCommand(), syncCommand(), unmountCommand(), statusCommand(), listCommand())
	group("History", snapshotCommand(), logCommand(), restoreCommand(), forkCommand(), diffCommand(), mergeCommand(), lsCommand(), catCommand(), rmCommand())
	group("Archives", persistCommand(), hydrateCommand(), validateCommand())
	group("Objects", importCommand(), exportCommand())
	group("Upkeep", duCommand(), gcCommand(), fsckCommand(), doctorCommand())
	// A write to a closed pipe then fails, where it would kill the process before
	// it has dropped its pin or lease.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	cli.Program.Completions, cli.Program.StopLimit = completions(), cli.DefaultStopLimit
	os.Exit(cli.Main(root))
}

// withStore makes the RunE of a command that needs the store.
func withStore(run func(cmd *cobra.Command, s *fs.Store, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		s, err := settings.Open(cmd)
		if err != nil {
			return err
		}
		defer s.Close()
		return run(cmd, (*fs.Store)(s), args)
	}
}
