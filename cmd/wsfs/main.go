// Command wsfs mounts workspaces, and works on their history and archives.
package main

import (
	"os"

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
	group("History", snapshotCommand(), logCommand(), restoreCommand(), forkCommand(), diffCommand(), lsCommand(), catCommand(), rmCommand())
	group("Archives", persistCommand(), hydrateCommand(), validateCommand())
	group("Upkeep", gcCommand(), fsckCommand(), doctorCommand())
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
