package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/tarutil"
)

const archiveHelp = "ARCHIVE is a file, - or s3://BUCKET/KEY. The daemon accesses S3 with its own credentials."

// treeFlag adds --workspace, and returns a function that reads NAME as a sandbox or a workspace.
func treeFlag(cmd *cobra.Command) func(name string) client.Tree {
	workspace := cmd.Flags().Bool("workspace", false, "NAME is a workspace, not a sandbox")
	return func(name string) client.Tree {
		if *workspace {
			return client.OfWorkspace(name)
		}
		return client.OfSandbox(name)
	}
}

func (a *app) persistCommand() *cobra.Command {
	const short = "Write a sandbox's workspace to an archive"
	cmd := &cobra.Command{Use: "persist NAME ARCHIVE", Short: short, Long: short + ".\n" + archiveHelp, Args: cobra.ExactArgs(2)}
	var opts client.PersistOptions
	cli.WriteFlags(cmd.Flags(), &opts)
	tree := treeFlag(cmd)
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		if args[1] == s3io.Stdio {
			if term.IsTerminal(int(os.Stdout.Fd())) {
				return cli.Usagef("stdout is a terminal; redirect it, or name a file")
			}
			a.root.SetOut(os.Stderr)
		}
		summary, err := a.persist(ctx, tree(args[0]), args[1], opts)
		if err != nil {
			return err
		}
		return a.print(summary, func(w io.Writer) { cli.PrintSummary(w, summary) })
	})
}

func (a *app) persist(ctx context.Context, from client.Tree, archive string, opts client.PersistOptions) (summary tarutil.Summary, err error) {
	if archive, err = cli.Destination(archive); err != nil {
		return summary, err
	}
	if objstore.IsS3URL(archive) {
		return a.client.PersistTo(ctx, from, archive, opts)
	}
	if opts.Compression == "" {
		if opts.Compression, err = tarutil.CompressionForName(archive); err != nil {
			return summary, cli.Usagef("%w", err)
		}
	}
	dst, err := s3io.Create(ctx, archive, objstore.Config{}, s3io.Notes{})
	if err != nil {
		return summary, err
	}
	bar := cli.NewProgress("persist")
	defer bar.Close()
	if summary, err = a.client.Persist(ctx, from, bar.Writer(dst), opts); err != nil {
		return summary, errors.Join(err, dst.Abort())
	}
	return summary, dst.Commit()
}

func (a *app) hydrateCommand() *cobra.Command {
	const short = "Fill a sandbox's workspace from an archive"
	cmd := &cobra.Command{Use: "hydrate NAME ARCHIVE", Short: short, Long: short + ".\n" + archiveHelp, Args: cobra.ExactArgs(2)}
	var opts client.HydrateOptions
	var owner cli.OwnerFlag
	cli.ReadFlags(cmd.Flags(), &opts.ReadOptions)
	cmd.Flags().BoolVar(&opts.Merge, "merge", false, "keep existing files that are not in the archive")
	cmd.Flags().Var(&owner, "owner", "set the owner of every member")
	tree := treeFlag(cmd)
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		opts.Owner = owner.String()
		result, err := a.hydrate(ctx, tree(args[0]), args[1], opts)
		if err != nil {
			return err
		}
		return a.print(result, func(w io.Writer) {
			cli.PrintSummary(w, result.Summary)
			if result.KeptIsWorkspace {
				fmt.Fprintln(w, "what it replaced is kept as the workspace", result.Kept)
			} else if result.Kept != "" {
				fmt.Fprintln(w, "what it replaced is kept as the snapshot", result.Kept)
			}
		})
	})
}

func (a *app) hydrate(ctx context.Context, into client.Tree, archive string, opts client.HydrateOptions) (client.Hydrated, error) {
	if objstore.IsS3URL(archive) {
		return a.client.HydrateFrom(ctx, into, archive, opts)
	}
	archive, err := cli.Source(archive)
	if err != nil {
		return client.Hydrated{}, err
	}
	src, size, err := s3io.Open(ctx, archive, objstore.Config{})
	if err != nil {
		return client.Hydrated{}, err
	}
	defer src.Close()
	bar := cli.NewProgress("hydrate")
	defer bar.Close()
	return a.client.Hydrate(ctx, into, bar.Reader(src, size), opts)
}
