package main

import (
	"context"
	"fmt"
	"io"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/internal/storage/volume"
	"wsfs/snapshot"
)

func gcCommand() *cobra.Command {
	var opts snapshot.GCOptions
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Free the space that nothing needs any more",
		Long:  "Free the space that nothing needs any more. Others may work meanwhile.\nGarbage goes once a run finds it still there a grace period after an earlier run did.",
		Args:  cobra.NoArgs,
		RunE: withStore(func(cmd *cobra.Command, s *fs.Store, _ []string) error {
			result, err := snapshot.GC(cmd.Context(), s, opts)
			if err != nil {
				return err
			}
			return cli.Print(cmd, result, func(w io.Writer) {
				verb, gather := "freed", "gathered"
				if opts.DryRun {
					verb, gather = "would free", "would gather"
				}
				fmt.Fprintf(w, "%s %s: %s deleted, %d compacted; %s in use\n",
					verb, cli.Bytes(result.FreedBytes), cli.Count(result.Deleted, "pack"), result.Compacted, cli.Bytes(result.LiveBytes))
				if result.Repacked > 0 {
					fmt.Fprintf(w, "%s %s into larger ones\n", gather, cli.Count(result.Repacked, "small pack"))
				}
				if result.Waiting > 0 {
					fmt.Fprintf(w, "%s in %s will go in the first run after %s, when the grace period ends\n",
						cli.Bytes(result.WaitingBytes), cli.Count(result.Waiting, "pack"), cli.Time(result.WaitingUntil.Add(time.Second-1)))
				}
				if len(result.Revoked) > 0 {
					fmt.Fprintf(w, "replaced the silent writers of %s\n", strings.Join(result.Revoked, ", "))
				}
				printPurge(w, result)
			})
		}),
	}
	cli.DurationVar(cmd.Flags(), &opts.Grace, "grace", snapshot.DefaultGrace, "how long garbage, and the lease of a silent writer, stay; 0 frees all in one run")
	cmd.Flags().BoolVar(&opts.DryRun, "dry-run", false, "change nothing, and say what would go")
	cmd.Flags().BoolVar(&opts.PurgeVersions, "purge-versions", false, "on a versioned bucket, also remove the old versions of this namespace's objects, for good")
	return cmd
}

// mountGCMemory bounds what a mount's collection knows of the namespace.
const mountGCMemory = 64 << 20

// startGC takes a mount's part in collecting the namespace, until ctx ends or stop is called.
func startGC(ctx context.Context, s *volume.Store, gc snapshot.AutoGC) (stop func()) {
	gc.MaxMemory = mountGCMemory
	gc.Around = func(collect func()) {
		// A busy mount needs all of its own limit, and would otherwise spend its time in Go's collector.
		if debug.SetMemoryLimit(-1) == mountMemory {
			debug.SetMemoryLimit(mountMemory + mountGCMemory + snapshot.GCBuffers)
			defer debug.SetMemoryLimit(mountMemory)
		}
		collect()
	}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { gc.Run(ctx, (*fs.Store)(s)) })
	return func() {
		cancel()
		running.Wait()
	}
}
