package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/internal/fuse/device"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
)

func statusCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "status [WORKSPACE|DIR]",
		Short: "Show holder, uncommitted bytes, last commit and last error",
		Long:  "Show holder, uncommitted bytes, last commit and last error: of one workspace,\nof the mount at DIR, or of everything that is open on this host.\nFor a bucket mount: files not uploaded yet, failed uploads, and keys that cannot be paths.",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return allStatuses(cmd)
			}
			show := func(status fs.Status, err error) error {
				if err != nil {
					return err
				}
				return cli.Print(cmd, status, func(w io.Writer) { printStatus(w, status) })
			}
			path, _ := device.Canonical(args[0])
			if isMount, _ := device.IsMount(path); isMount || strings.Contains(args[0], "/") || strings.HasPrefix(args[0], ".") {
				return show(fs.MountStatus(cmd.Context(), args[0]))
			}
			return show(workspaceStatus(cmd, args[0]))
		},
	}
}

// statusOpenTimeout is how long status waits to open the store, if a process on this
// host can answer instead.
const statusOpenTimeout = 2 * time.Second

func workspaceStatus(cmd *cobra.Command, name string) (fs.Status, error) {
	cfg, err := settings.Config()
	if err != nil {
		return fs.Status{}, err
	}
	// Only the store's ID tells for certain which process holds the workspace. If the
	// store is out of order, match by its URL instead.
	local, _ := control.Statuses(cmd.Context(), cfg.StateDir) // Status below reports a holder that is silent
	holder := slices.IndexFunc(local, func(s fs.Status) bool {
		return s.Store == cfg.Store.URL && s.Namespace == cfg.Namespace && s.Workspace == name && !s.ReadOnly && !s.Lost
	})
	opening := cmd.Context()
	if holder >= 0 {
		var cancel context.CancelFunc
		opening, cancel = context.WithTimeout(opening, statusOpenTimeout)
		defer cancel()
	}
	s, err := volume.OpenStore(opening, cfg)
	if err != nil && holder >= 0 {
		fmt.Fprintln(cmd.ErrOrStderr(), "wsfs:", err)
		return local[holder], nil
	} else if err != nil {
		return fs.Status{}, err
	}
	defer s.Close()
	status, err := (*fs.Store)(s).Status(cmd.Context(), name)
	printStranded(cmd.ErrOrStderr(), s.Stranded())
	return status, err
}

func allStatuses(cmd *cobra.Command) error {
	cfg, err := settings.Config()
	if err != nil {
		return err
	}
	all, err := control.Statuses(cmd.Context(), cfg.StateDir)
	if err != nil {
		fmt.Fprintln(cmd.ErrOrStderr(), "wsfs:", err)
	}
	return cli.Print(cmd, append([]fs.Status{}, all...), func(w io.Writer) {
		if len(all) == 0 {
			fmt.Fprintln(w, "no workspace is open on this host")
		}
		for i, status := range all {
			if i > 0 {
				fmt.Fprintln(w)
			}
			printStatus(w, status)
		}
	})
}

func printBucketStatus(w io.Writer, s fs.Status) {
	fmt.Fprintf(w, "bucket\t%s\nmounted on\t%s\n", cli.Text(s.Bucket), cli.Text(s.Mountpoint))
	if s.ReadOnly {
		fmt.Fprintln(w, "access\tread-only")
	} else {
		fmt.Fprintf(w, "not uploaded\t%s in %s\n", cli.Bytes(s.UncommittedBytes), cli.Count(s.UncommittedChanges, "file"))
	}
	if len(s.Problems) == 0 {
		fmt.Fprintln(w, "problems\tnone")
	}
	for _, problem := range s.Problems {
		fmt.Fprintf(w, "problem\t%s\n", cli.Text(problem))
	}
}

func printStatus(w io.Writer, s fs.Status) {
	if s.Bucket != "" {
		printBucketStatus(w, s)
		return
	}
	fmt.Fprintf(w, "workspace\t%s\nstore\t%s (namespace %s)\n", s.Workspace, cli.Text(s.Store), s.Namespace)
	if s.Mountpoint != "" {
		fmt.Fprintf(w, "mounted on\t%s\n", cli.Text(s.Mountpoint))
	}
	fmt.Fprintf(w, "size\t%s in %s\n", cli.Bytes(s.Bytes), cli.Count(s.Inodes, "inode"))
	switch {
	case s.ReadOnly:
		fmt.Fprintln(w, "access\tread-only")
		if !s.CurrentAt.IsZero() {
			printFollowing(w, s)
		}
		if s.Requests.Overdue != "" {
			fmt.Fprintf(w, "problem\t%s\n", cli.Text(s.Requests.Overdue))
		}
		return
	case s.Holder == nil:
		fmt.Fprintln(w, "holder\tnone")
	case s.Lost:
		fmt.Fprintf(w, "holder\twas %s, until another writer took over\n", s.Holder)
	case time.Now().After(s.LeaseExpires):
		fmt.Fprintf(w, "holder\t%s, whose lease expired %s\n", s.Holder, cli.Time(s.LeaseExpires))
	default:
		fmt.Fprintf(w, "holder\t%s, lease until %s\n", s.Holder, cli.Time(s.LeaseExpires))
	}
	if s.Local {
		fmt.Fprintf(w, "uncommitted\t%s in %s\n", cli.Bytes(s.UncommittedBytes), cli.Count(s.UncommittedChanges, "change"))
	}
	fmt.Fprintf(w, "last commit\t%s\n", cli.Time(s.LastCommit))
	if s.LastError != "" {
		fmt.Fprintf(w, "last error\t%s: %s\n", cli.Time(s.LastErrorAt), cli.Text(s.LastError))
	} else if s.Local {
		fmt.Fprintln(w, "last error\tnone")
	}
}

func printFollowing(w io.Writer, s fs.Status) {
	if s.Removed {
		fmt.Fprintf(w, "following\tno longer: the mount keeps the state of %s until it is unmounted\n", cli.Time(s.CurrentAt))
	} else {
		fmt.Fprintf(w, "following\tat most %s behind the store\n", time.Since(s.CurrentAt).Truncate(time.Second)+time.Second)
	}
	if s.LastError != "" {
		fmt.Fprintf(w, "problem\t%s\n", cli.Text(s.LastError))
	}
}

func listCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list",
		Short: "List the workspaces in the store",
		Args:  cobra.NoArgs,
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, _ []string) error {
			list, err := s.List(cmd.Context())
			if err != nil {
				return err
			}
			printStranded(cmd.ErrOrStderr(), (*volume.Store)(s).Stranded())
			return cli.Print(cmd, list, func(w io.Writer) {
				fmt.Fprintln(w, "NAME\tSIZE\tINODES\tLAST COMMIT\tHOLDER\tORIGIN")
				for _, ws := range list {
					holder, origin := "-", "-"
					if ws.Holder != nil {
						holder = fmt.Sprintf("%s:%d", cli.Text(ws.Holder.Host), ws.Holder.PID)
					}
					if ws.Recovered {
						origin = "recovery of " + ws.Origin
					} else if ws.Origin != "" {
						origin = "fork of " + ws.Origin
					}
					fmt.Fprintf(w, "%s\t%s\t%d\t%s\t%s\t%s\n", ws.Name, cli.Bytes(ws.Bytes), ws.Inodes, cli.Time(ws.LastCommit), holder, cli.Text(origin))
				}
			})
		}),
	}
}
