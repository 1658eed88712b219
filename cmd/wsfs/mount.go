package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/internal/hostmount"
	"wsfs/internal/volume"
)

// mounted is the result of the mount command.
type mounted struct {
	Workspace  string `json:"workspace"`
	Mountpoint string `json:"mountpoint"`
	Created    bool   `json:"created"`
	ReadOnly   bool   `json:"read_only"`
	PID        int    `json:"pid"`
	Log        string `json:"log,omitempty"`
}

func (m mounted) print(cmd *cobra.Command) error {
	return cli.Print(cmd, m, func(w io.Writer) {
		if m.Created {
			fmt.Fprintf(w, "created workspace %s\n", m.Workspace)
		}
		how := ""
		if m.ReadOnly {
			how = ", read-only"
		}
		fmt.Fprintf(w, "mounted %s on %s%s\n", m.Workspace, cli.Text(m.Mountpoint), how)
	})
}

func mountCommand() *cobra.Command {
	var opts fs.MountOptions
	var owner cli.OwnerFlag
	var foreground bool
	var fsync string
	cmd := &cobra.Command{
		Use:   "mount WORKSPACE[@SNAPSHOT] DIR",
		Short: "Mount a workspace, creating it if it is new",
		Long:  "Mount a workspace, creating it if it is new. Returns once DIR is usable.\nSIGTERM makes the serving process commit and unmount.",
		Args:  cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case fsync != "store" && fsync != "local":
				return cli.Usagef("--fsync %q: give store or local", fsync)
			case opts.Lease < time.Second || opts.SyncTimeout <= 0 || opts.Wait < 0:
				return cli.Usagef("--lease must be at least 1s, --sync-timeout above zero, and --wait not negative")
			}
			opts.FsyncLocal, opts.Owner = fsync == "local", owner.Value
			cfg, err := settings.Config()
			if err == nil {
				_, err = volume.ParseSpec(args[0])
			}
			switch {
			case err != nil:
				return err
			case isBackground():
				return inBackground(cfg, args[0], func(cfg volume.Config, ready func(mounted) error) error {
					return serve(cmd.Context(), cfg, args[0], args[1], opts, ready)
				})
			case foreground:
				return serve(cmd.Context(), cfg, args[0], args[1], opts, func(m mounted) error { return m.print(cmd) })
			}
			m, err := startBackground(cmd.Context())
			if err != nil {
				return err
			}
			return m.print(cmd)
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&foreground, "foreground", false, "serve the mount from this process, and log to stderr")
	flags.BoolVar(&opts.ReadOnly, "read-only", false, "take no lease, and show the workspace as it is now")
	flags.StringVar(&fsync, "fsync", "store", "what fsync waits for: `store` or local")
	flags.Var((*cli.Size)(&opts.Quota), "quota", "limit on the data in the workspace")
	flags.Var(&owner, "owner", "show the workspace's owner as this one (default for a user other than root: that user)")
	flags.DurationVar(&opts.Wait, "wait", 0, "wait this long for another writer to let go")
	flags.BoolVar(&opts.TakeOver, "take-over", false, "replace another writer; what it has not committed goes to a recovery workspace")
	flags.DurationVar(&opts.Lease, "lease", volume.DefaultLease, "how long others wait if this writer goes silent")
	flags.DurationVar(&opts.SyncTimeout, "sync-timeout", volume.DefaultSyncTimeout, "how long fsync and unmount wait for a store that accepts nothing")
	return cmd
}

// serve mounts, calls ready, and returns once the mount is gone.
func serve(ctx context.Context, cfg volume.Config, spec, dir string, opts fs.MountOptions, ready func(mounted) error) error {
	tuneRuntime()
	s, err := volume.OpenStore(ctx, cfg)
	if err != nil {
		return err
	}
	defer s.Close()
	m, err := (*fs.Store)(s).Mount(ctx, spec, dir, opts)
	if err != nil {
		return err
	}
	status := m.Status()
	forget := remember(cfg, status)
	// The directory that we were started in may be unmounted one day.
	err = errors.Join(os.Chdir("/"), ready(mounted{spec, status.Mountpoint, m.Created(), status.ReadOnly, os.Getpid(), ""}))
	if err != nil {
		cfg.Log.Warn("cannot report that the mount is ready", "error", err)
	}
	defer context.AfterFunc(ctx, func() {
		if err := m.Unmount(context.WithoutCancel(ctx), true); err != nil && !hostmount.Dead(status.Mountpoint) {
			cfg.Log.Warn("unmount", "error", err)
		}
	})()
	err = m.Wait()
	forget()
	return err
}

// tuneRuntime suits the runtime to a process that serves one mount, unless the
// user has chosen otherwise.
func tuneRuntime() {
	if os.Getenv("GOMAXPROCS") == "" {
		// With slots to spare, the loop never queues behind a commit's workers:
		// the kernel shares the cores out, in much finer slices.
		runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 2)
	}
	if os.Getenv("GOGC") == "" && os.Getenv("GOMEMLIMIT") == "" {
		debug.SetGCPercent(300)
		debug.SetMemoryLimit(240 << 20)
	}
}

func syncCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "sync DIR",
		Short: "Return once everything written to a mount is in the store",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := fs.Sync(cmd.Context(), args[0]); err != nil {
				return err
			}
			return cli.Print(cmd, map[string]string{"synced": args[0]}, func(io.Writer) {})
		},
	}
}

func unmountCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:     "unmount DIR",
		Aliases: []string{"umount"},
		Short:   "Commit everything, unmount and release the workspace",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			err := fs.Unmount(cmd.Context(), args[0], force)
			if errors.Is(err, fs.ErrDeadMount) {
				err = unmountDead(cmd.Context(), args[0])
			}
			if err != nil {
				return err
			}
			return cli.Print(cmd, map[string]string{"unmounted": args[0]}, func(io.Writer) {})
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "unmount even if programs use DIR or the store is away; the journal is kept")
	return cmd
}
