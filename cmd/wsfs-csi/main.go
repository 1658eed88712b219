// Command wsfs-csi is the CSI driver that gives Kubernetes pods workspaces as volumes.
package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/spf13/cobra"

	"wsfs/internal/base/version"
	"wsfs/internal/cli"
	"wsfs/internal/fuse/device"
	"wsfs/internal/server/csi"
	"wsfs/snapshot"
)

func main() {
	var settings cli.StoreFlags
	var opts csi.Options
	root := &cobra.Command{
		Use:   "wsfs-csi --socket PATH [--node-id NAME]",
		Short: "Give Kubernetes pods workspaces as volumes",
		Long: "Serve CSI's identity and controller services, and with --node-id its node service.\n" +
			"SIGTERM syncs the node's volumes and leaves them mounted.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if opts.Socket == "" {
				return cli.Usagef("give --socket PATH")
			} else if cmd.Flags().Changed("node-id") && opts.NodeID == "" {
				return cli.Usagef("--node-id is empty: give the name of this node")
			} else if opts.GCEvery < 0 || opts.GCGrace < 0 {
				return cli.Usagef("--gc-every and --gc-grace cannot be negative")
			}
			if opts.NodeID != "" {
				if opts.Program, err = prepareNode(); err != nil {
					return err
				}
			}
			s, err := settings.Open(cmd)
			if err != nil {
				return err
			}
			defer s.Close()
			opts.Version = version.Of(cmd.Name(), nil).Version
			return csi.Serve(cmd.Context(), s, opts)
		},
	}
	settings.Register(root.Flags())
	root.Flags().StringVar(&opts.Socket, "socket", "", "the `PATH` of the Unix socket to listen on")
	root.Flags().StringVar(&opts.NodeID, "node-id", "", "mount volumes here, as the node of this `NAME`; needs root")
	cli.DurationVar(root.Flags(), &opts.GCEvery, "gc-every", snapshot.DefaultGCEvery, "collect the namespace's garbage if nobody has for this long; 0 never does")
	cli.DurationVar(root.Flags(), &opts.GCGrace, "gc-grace", snapshot.DefaultGrace, "how long garbage waits before it is removed")
	cli.Program.StopLimit = csi.ShutdownTime
	os.Exit(cli.Main(root))
}

// prepareNode checks that this host can mount, and returns the path of wsfs.
func prepareNode() (string, error) {
	if os.Geteuid() != 0 {
		return "", cli.Usagef("--node-id needs root, to make bind mounts")
	} else if err := device.Check(); err != nil {
		return "", err
	}
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	program, err := exec.LookPath(filepath.Join(filepath.Dir(self), "wsfs"))
	if err != nil {
		return "", fmt.Errorf("the node service needs wsfs in the directory of wsfs-csi: %w", err)
	}
	return program, nil
}
