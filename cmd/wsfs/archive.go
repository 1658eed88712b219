package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"wsfs/fs"
	"wsfs/internal/cli"
	"wsfs/internal/fuse/device"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/storage/volume"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

const archiveHelp = "\nARCHIVE is a file, - for a pipe, or s3://BUCKET/KEY."

func persistCommand() *cobra.Command {
	var opts snapshot.PersistOptions
	var plainDir bool
	cmd := &cobra.Command{
		Use:   "persist WORKSPACE[@SNAPSHOT] ARCHIVE",
		Short: "Write a workspace to a tarball",
		Long:  "Write a workspace to a tarball, as of one point in time." + archiveHelp,
		Args:  cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			archive, err := cli.Destination(args[1])
			if err != nil {
				return err
			}
			return writeArchive(cmd, archive, &opts.WriteOptions, func(dst *destination, bar *cli.Progress) (tarutil.Summary, error) {
				if plainDir {
					return persistDir(cmd, dst, bar, args[0], archive, opts.WriteOptions)
				}
				s, err := settings.Open(cmd)
				if err != nil {
					return tarutil.Summary{}, err
				}
				defer s.Close()
				dst.notes = s3io.NotesIn(s.Config().StateDir, s)
				warnIfHeldElsewhere(cmd, (*fs.Store)(s), args[0])
				opts.Progress, opts.Roots = bar.Set, []string{"/workspace"}
				return snapshot.Persist(cmd.Context(), (*fs.Store)(s), args[0], dst, opts)
			})
		},
	}
	cli.WriteFlags(cmd.Flags(), &opts.WriteOptions)
	cmd.Flags().BoolVar(&plainDir, "dir", false, "archive a plain directory in place of WORKSPACE")
	return cmd
}

// destination creates its file at the first Write. By then persist has chosen its point
// in time. So an archive that is written into the workspace's own mount does not contain
// its own beginning.
type destination struct {
	create func(s3io.Notes) (s3io.Writer, error)
	notes  s3io.Notes
	w      s3io.Writer
}

func (d *destination) open() (err error) {
	if d.w == nil {
		d.w, err = d.create(d.notes)
	}
	return err
}

func (d *destination) Write(p []byte) (int, error) {
	if err := d.open(); err != nil {
		return 0, err
	}
	return d.w.Write(p)
}

// writeArchive gives the archive its name only once write has finished.
func writeArchive(cmd *cobra.Command, name string, opts *tarutil.WriteOptions, write func(*destination, *cli.Progress) (tarutil.Summary, error)) error {
	if s3io.IsStdout(name) {
		cmd.SetOut(cmd.ErrOrStderr()) // the archive takes the place of the result
	}
	cfg, err := settings.Config()
	if err != nil {
		return err
	}
	err = s3io.Check(name)
	if err == nil && opts.Compression == "" {
		opts.Compression, err = tarutil.CompressionForName(name)
	}
	if err == nil {
		_, err = tarutil.NewWriter(io.Discard, *opts)
	}
	switch {
	case err != nil:
		return cli.Usagef("%w", err)
	case s3io.InsideStore(name, cfg.Store):
		return cli.Usagef("%s lies inside the store, where nothing else may be kept: choose a place outside %s", name, cfg.Store.URL)
	case s3io.IsStdout(name) && term.IsTerminal(int(os.Stdout.Fd())):
		return cli.Usagef("stdout is a terminal: redirect it, or name a file")
	}
	dst := &destination{notes: s3io.LocalNotes(cfg.StateDir), create: func(notes s3io.Notes) (s3io.Writer, error) {
		return s3io.Create(cmd.Context(), name, cfg.Store, notes)
	}}
	bar := cli.NewProgress("persist")
	summary, err := write(dst, bar)
	if err == nil {
		err = dst.w.Commit()
	} else if dst.w != nil {
		err = errors.Join(err, dst.w.Abort())
	}
	bar.Close()
	if err != nil {
		return err
	}
	return cli.Print(cmd, summary, func(w io.Writer) { cli.PrintSummary(w, summary) })
}

// within returns the path of a local archive relative to dir, if it lies there.
func within(dir, archive string) (string, bool) {
	if archive == s3io.Stdio || objstore.IsS3URL(archive) {
		return "", false
	}
	dir, dirErr := device.Canonical(dir)
	parent, parentErr := device.Canonical(filepath.Dir(archive))
	rel, err := filepath.Rel(dir, filepath.Join(parent, filepath.Base(archive)))
	return rel, cmp.Or(dirErr, parentErr, err) == nil && filepath.IsLocal(rel)
}

func persistDir(cmd *cobra.Command, dst *destination, bar *cli.Progress, dir, archive string, opts tarutil.WriteOptions) (tarutil.Summary, error) {
	dir, err := cli.Source(dir)
	if err == nil {
		err = dst.open()
	}
	if err != nil {
		return tarutil.Summary{}, err
	}
	if abs, err := filepath.Abs(dir); err == nil {
		opts.Roots = []string{abs}
	}
	if rel, inside := within(dir, archive); inside {
		if _, err := os.Lstat(archive); err == nil { // an earlier archive, which this one replaces
			opts.Skip = append(opts.Skip, rel)
		}
	}
	out := bar.Writer(dst)
	// The Stat method lets ArchiveDir recognize the file that is being written, and leave
	// it out.
	if file, ok := dst.w.(statter); ok {
		out = struct {
			io.Writer
			statter
		}{out, file}
	}
	return tarutil.ArchiveDir(cmd.Context(), out, dir, opts)
}

type statter interface{ Stat() (os.FileInfo, error) }

// readArchive calls read with the bytes of an archive.
func readArchive[T any](cmd *cobra.Command, name string, opts tarutil.ReadOptions, read func(io.Reader) (T, error)) (result T, err error) {
	cfg, err := settings.Config()
	if err != nil {
		return result, err
	}
	if name, err = cli.Source(name); err != nil {
		return result, err
	}
	probe, err := tarutil.NewReader(cmd.Context(), strings.NewReader(""), opts)
	if err != nil {
		return result, cli.Usagef("%w", err)
	}
	probe.Close()
	if err := s3io.Check(name); err != nil {
		return result, cli.Usagef("%w", err)
	} else if name == s3io.Stdio && term.IsTerminal(int(os.Stdin.Fd())) {
		return result, cli.Usagef("stdin is a terminal: redirect it, or name a file")
	}
	src, size, err := s3io.Open(cmd.Context(), name, cfg.Store)
	if err != nil {
		return result, err
	}
	defer src.Close()
	bar := cli.NewProgress(cmd.Name())
	defer bar.Close()
	return read(bar.Reader(src, size))
}

func hydrateCommand() *cobra.Command {
	var opts snapshot.HydrateOptions
	var owner cli.OwnerFlag
	var plainDir bool
	cmd := &cobra.Command{
		Use:   "hydrate WORKSPACE ARCHIVE",
		Short: "Fill a workspace from a tarball",
		Long:  "Fill a workspace from a tarball. A bad archive changes nothing,\nand what a good one replaces is kept as a snapshot." + archiveHelp,
		Args:  cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			opts.Owner, opts.Adopt, opts.LocalNames = owner.Value, os.Geteuid() != 0, true
			if plainDir {
				return hydrateDir(cmd, args[0], args[1], opts)
			}
			if err := volume.CheckName("workspace", args[0]); err != nil {
				return fmt.Errorf("%w; a plain directory needs --dir", err)
			}
			return withStore(func(cmd *cobra.Command, s *fs.Store, args []string) error {
				result, err := readArchive(cmd, args[1], opts.ReadOptions, func(src io.Reader) (snapshot.Hydrated, error) {
					return snapshot.Hydrate(cmd.Context(), s, args[0], src, opts)
				})
				if err != nil {
					return err
				}
				return cli.Print(cmd, result, func(w io.Writer) {
					cli.PrintSummary(w, result.Summary)
					if result.Created {
						fmt.Fprintf(w, "created workspace %s\n", args[0])
					} else {
						printKept(w, args[0], result.Kept)
					}
				})
			})(cmd, args)
		},
	}
	cli.ReadFlags(cmd.Flags(), &opts.ReadOptions)
	cmd.Flags().BoolVar(&opts.Merge, "merge", false, "keep what the archive does not name")
	cmd.Flags().Var(&owner, "owner", "give every member this owner")
	cmd.Flags().BoolVar(&plainDir, "dir", false, "extract into a plain directory in place of WORKSPACE")
	cmd.MarkFlagsMutuallyExclusive("dir", "owner")
	return cmd
}

func hydrateDir(cmd *cobra.Command, dir, archive string, opts snapshot.HydrateOptions) error {
	dir, dirErr := cli.Destination(dir)
	archive, err := cli.Source(archive)
	if err := cmp.Or(dirErr, err); err != nil {
		return err
	}
	if _, inside := within(dir, archive); inside && !opts.Merge {
		return cli.Usagef("%s lies inside %s, whose content would be replaced: move it out, or use --merge", archive, dir)
	}
	summary, err := readArchive(cmd, archive, opts.ReadOptions, func(src io.Reader) (tarutil.Summary, error) {
		defer cli.FinishFirst()() // a rollback must not be cut short
		return tarutil.ExtractDir(cmd.Context(), src, dir, tarutil.ExtractOptions{ReadOptions: opts.ReadOptions, Merge: opts.Merge})
	})
	if err != nil {
		return err
	}
	return cli.Print(cmd, summary, func(w io.Writer) { cli.PrintSummary(w, summary) })
}

func validateCommand() *cobra.Command {
	opts := tarutil.ReadOptions{LocalNames: true}
	cmd := &cobra.Command{
		Use:   "validate ARCHIVE",
		Short: "Check that hydrate would accept a tarball",
		Long:  "Check that hydrate would accept a tarball." + archiveHelp,
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			summary, err := readArchive(cmd, args[0], opts, func(src io.Reader) (tarutil.Summary, error) {
				return tarutil.Validate(cmd.Context(), src, opts)
			})
			if err != nil {
				return err
			}
			return cli.Print(cmd, summary, func(w io.Writer) { cli.PrintSummary(w, summary) })
		},
	}
	cli.ReadFlags(cmd.Flags(), &opts)
	return cmd
}
