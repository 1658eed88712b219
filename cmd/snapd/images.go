package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/tarutil"
)

func (a *app) imageCommands() []*cobra.Command {
	group := &cobra.Command{Use: "image", Short: "Pull, load, list and remove images", Args: cobra.NoArgs}
	group.RunE = func(*cobra.Command, []string) error { return cli.Usagef("give a subcommand: pull, load, list or rm") }
	pull := &cobra.Command{Use: "pull IMAGE", Short: "Fetch an image from its registry, or refresh it", Args: cobra.ExactArgs(1)}
	list := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the namespace's images", Args: cobra.NoArgs}
	rm := &cobra.Command{Use: "rm IMAGE", Short: "Remove an image; existing sandboxes keep their disks", Args: cobra.ExactArgs(1)}
	group.AddCommand(
		a.remote(pull, func(ctx context.Context, args []string) error {
			image, err := a.client.PullImage(ctx, args[0])
			if err != nil {
				return err
			}
			return a.print(image, imageTable(image))
		}),
		a.loadCommand(),
		a.remote(list, func(ctx context.Context, _ []string) error {
			images, err := a.client.Images(ctx)
			if err != nil {
				return err
			}
			return a.print(images, imageTable(images...))
		}),
		a.remote(rm, func(ctx context.Context, args []string) error {
			if err := a.client.RemoveImage(ctx, args[0]); err != nil {
				return err
			}
			return a.print(map[string]string{"removed": args[0]}, func(io.Writer) {})
		}),
	)
	return []*cobra.Command{group}
}

func imageTable(images ...client.Image) func(io.Writer) {
	return func(w io.Writer) {
		fmt.Fprintln(w, "NAME\tID\tDISK\tADDED")
		for _, i := range images {
			fmt.Fprintf(w, "%s\t%.12s\t%s\t%s\n", cli.Text(i.Name), cli.Text(strings.TrimPrefix(i.Digest, "sha256:")), cli.Bytes(i.DiskBytes), cli.Time(i.Added))
		}
	}
}

func (a *app) loadCommand() *cobra.Command {
	const short = "Add the images of an OCI layout or of `docker save`"
	cmd := &cobra.Command{Use: "load PATH", Short: short, Args: cobra.ExactArgs(1),
		Long: short + ".\nPATH is a directory, or a tar archive, which may be compressed, or - for stdin."}
	name := cmd.Flags().String("name", "", "name the image `IMAGE`; the archive must have only one")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		src, size, err := openImages(ctx, args[0])
		if err != nil {
			return err
		}
		defer src.Close()
		bar := cli.NewProgress("load")
		images, err := a.client.LoadImages(ctx, bar.Reader(src, size), *name)
		bar.Close()
		if err != nil {
			return err
		}
		return a.print(images, imageTable(images...))
	})
}

func openImages(ctx context.Context, path string) (io.ReadCloser, int64, error) {
	if objstore.IsS3URL(path) {
		return nil, 0, cli.Usagef("give a local path, or pipe the object to `snapd image load -`")
	} else if info, err := os.Stat(path); err != nil || !info.IsDir() || path == s3io.Stdio {
		return s3io.Open(ctx, path, objstore.Config{})
	}
	_, noLayout := os.Stat(filepath.Join(path, "index.json"))
	if _, err := os.Stat(filepath.Join(path, "manifest.json")); err != nil && noLayout != nil {
		return nil, 0, fmt.Errorf("the directory is not an OCI layout: %w", noLayout)
	}
	archive, pipe := io.Pipe()
	go func() {
		_, err := tarutil.ArchiveDir(ctx, pipe, path, tarutil.WriteOptions{Compression: tarutil.Plain})
		pipe.CloseWithError(err)
	}()
	return archive, 0, nil
}
