package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"

	"wsfs/internal/base/buildfile"
	"wsfs/tarutil"
)

// BuildDir is Build for the files in a directory. It sets the spec's Dockerfile from the file at the
// path dockerfile, or else from the directory's Dockerfile, unless the spec has one.
//
// It does not send what the ignore file names. That is the Dockerfile's path with .dockerignore
// added if there is such a file, and otherwise the directory's .dockerignore.
func (c *Client) BuildDir(ctx context.Context, spec BuildSpec, dir, dockerfile string, progress func(BuildEvent)) (Checkpoint, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return Checkpoint{}, err
	}
	defer root.Close()
	dockerfile = cmp.Or(dockerfile, filepath.Join(dir, "Dockerfile"))
	if spec.Dockerfile == "" {
		if spec.Dockerfile, err = readText(dockerfile); err != nil {
			return Checkpoint{}, err
		}
	}
	for _, name := range []string{dockerfile + buildfile.IgnoreName, filepath.Join(dir, buildfile.IgnoreName)} {
		if spec.Ignore != "" {
			break
		} else if text, err := readText(name); err == nil {
			spec.Ignore = text + "\n" // an empty file counts too
		} else if !errors.Is(err, fs.ErrNotExist) {
			return Checkpoint{}, err
		}
	}
	ignore, err := buildfile.ParseIgnore(spec.Ignore)
	if err != nil {
		return Checkpoint{}, err
	}
	archive, pipe := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		pipe.CloseWithError(writeContext(ctx, pipe, root, ignore))
	}()
	defer func() {
		_ = archive.Close()
		<-written
	}()
	return c.Build(ctx, spec, archive, progress)
}

func readText(name string) (string, error) {
	file, err := os.Open(name)
	if err != nil {
		return "", err
	}
	defer file.Close()
	return buildfile.Text(name, file)
}

// contextWriter archives the files, directories and symbolic links that are not ignored.
type contextWriter struct {
	root    *os.Root
	ignore  buildfile.Ignore
	archive *tarutil.Writer
}

func writeContext(ctx context.Context, dst io.Writer, root *os.Root, ignore buildfile.Ignore) error {
	archive, err := tarutil.NewWriter(dst, tarutil.WriteOptions{})
	if err == nil {
		err = contextWriter{root, ignore, archive}.addDir(ctx, ".")
	}
	if err == nil {
		_, err = archive.Close()
	}
	return err
}

func (w contextWriter) addDir(ctx context.Context, name string) error {
	dir, err := w.root.Open(name)
	if err != nil {
		return err
	}
	children, err := dir.Readdirnames(0)
	if err = errors.Join(err, dir.Close(), context.Cause(ctx)); err != nil {
		return err
	}
	slices.Sort(children)
	for _, child := range children {
		if err := w.add(ctx, path.Join(name, child)); err != nil {
			return err
		}
	}
	return nil
}

func (w contextWriter) add(ctx context.Context, name string) error {
	ignored, err := w.ignore.Has(name)
	if err != nil || ignored && !w.ignore.MayKeepBeneath(name) {
		return err
	}
	info, err := w.root.Lstat(name)
	if err != nil {
		return err
	}
	entry := &tarutil.Entry{Path: name, Mode: uint32(info.Mode().Perm()), ModTime: info.ModTime()}
	if info.Mode()&fs.ModeSticky != 0 {
		entry.Mode |= 0o1000
	}
	switch {
	case info.IsDir(): // the daemon drops an ignored one if nothing in it is kept
		entry.Type = tarutil.Dir
		if err := w.archive.Add(entry, tarutil.Content{}); err != nil {
			return err
		}
		return w.addDir(ctx, name)
	case ignored:
	case info.Mode().IsRegular():
		entry.Type, entry.Size = tarutil.File, info.Size()
		return w.archive.Add(entry, tarutil.Content{Copy: func(data *tarutil.DataWriter) error { return w.copy(data, entry) }})
	case info.Mode()&fs.ModeSymlink != 0:
		entry.Type = tarutil.Symlink
		if entry.Link, err = w.root.Readlink(name); err != nil {
			return err
		}
		return w.archive.Add(entry, tarutil.Content{})
	}
	return nil
}

func (w contextWriter) copy(data *tarutil.DataWriter, entry *tarutil.Entry) error {
	file, err := w.root.Open(entry.Path)
	if err != nil {
		return fmt.Errorf("%w; make it readable, or add it to %s", err, buildfile.IgnoreName)
	}
	defer file.Close()
	if _, err = io.CopyN(io.NewOffsetWriter(data, 0), file, entry.Size); errors.Is(err, io.EOF) {
		return errors.New("it changed while it was read")
	}
	return err
}
