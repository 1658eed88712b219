package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/cli"
	"wsfs/internal/storage/s3io"
	"wsfs/tarutil"
)

const (
	setIDBits = 0o6000

	cpHelp = `One side is in a sandbox, where a relative path starts in the commands' working directory.
If TO is a directory, FROM goes into it; DIR/. means the contents of DIR.
Missing parents of TO are created, and so is TO if it ends with a slash.
A symlink named as TO is followed in a sandbox, but on this host only with a trailing slash.
- is stdin or stdout, for the bytes of one file.
Modes, times and symlinks are kept; owners and set-ID bits are not.`
)

func (a *app) fileCommands() []*cobra.Command {
	const short = "Copy a file or a tree to or from a sandbox"
	cmd := &cobra.Command{Use: "cp [NAME:]FROM [NAME:]TO", Short: short, Long: short + ".\n" + cpHelp, Args: cobra.ExactArgs(2)}
	user := cmd.Flags().StringP("user", "u", "", "act in the sandbox as `USER[:GROUP]` (default: the sandbox's user)")
	follow := cmd.Flags().BoolP("follow-link", "L", false, "if FROM is a symlink, copy its target")
	cmd.Flags().BoolP("recursive", "r", false, "has no effect: a directory is always copied whole")
	return []*cobra.Command{a.remote(cmd, func(ctx context.Context, args []string) error {
		from, err := a.place(args[0], *user, cli.Source)
		if err != nil {
			return err
		}
		to, err := a.place(args[1], *user, cli.Destination)
		if err != nil {
			return err
		}
		c := &copying{from: from, to: to, follow: *follow}
		switch {
		case c.from.onHost() == c.to.onHost():
			return cli.Usagef("exactly one of FROM and TO must be NAME:PATH; for a local file with a colon in its name, write ./a:b")
		case c.from.path == "" || c.to.path == "":
			return cli.Usagef("a path is empty")
		case c.to.isStdio():
			a.root.SetOut(os.Stderr)
		}
		c.bar = cli.NewProgress("cp")
		err = c.run(ctx)
		c.bar.Close()
		if err != nil {
			return err
		}
		return a.reportCopy(c.result)
	})}
}

// copied is the result of cp. Its paths are relative to the directory copied into.
type copied struct {
	Files   int64          `json:"files"`
	Bytes   int64          `json:"bytes"`
	LeftOut tarutil.Report `json:"left_out,omitzero"`
	Changed tarutil.Report `json:"changed,omitzero"`
}

func (a *app) reportCopy(c copied) error {
	name := func(verb string, r tarutil.Report) {
		for _, note := range r.First {
			progress(fmt.Sprintf("%s %s: %s", verb, cli.Text(note.Path), note.Reason))
		}
		if more := r.Count - int64(len(r.First)); more > 0 {
			progress(fmt.Sprintf("%s %d more", verb, more))
		}
	}
	name("changed", c.Changed)
	name("left out", c.LeftOut)
	if err := a.print(c, func(io.Writer) {}); err != nil || c.LeftOut.Count == 0 {
		return err
	}
	return cli.ExitError(1)
}

// filesystem is a sandbox's client.Files, or hostFiles.
type filesystem interface {
	Stat(ctx context.Context, path string, opts client.StatOptions) (client.FileInfo, error)
	Read(ctx context.Context, path string, dst io.Writer, part client.FileRange) error
	Write(ctx context.Context, path string, src io.Reader, opts client.WriteFileOptions) (client.FileInfo, error)
	Mkdir(ctx context.Context, path string, opts client.MkdirOptions) error
	Pack(ctx context.Context, dst io.Writer, path, as string) (tarutil.Summary, error)
	Unpack(ctx context.Context, src io.Reader, dir, only string) (tarutil.Summary, error)
}

// place is one side of a copy.
type place struct {
	filesystem
	path string
}

// place parses an argument of cp. hostPath checks and expands a path on the host.
func (a *app) place(arg, user string, hostPath func(string) (string, error)) (place, error) {
	name, inside, found := strings.Cut(arg, ":")
	if !found || name == "" || strings.Contains(name, "/") {
		expanded, err := hostPath(arg)
		return place{hostFiles{}, expanded}, err
	}
	if strings.HasPrefix(inside, "~") {
		return place{}, cli.Usagef("the path %q starts with ~, which is not expanded in a sandbox; "+
			"give the full path, such as /root/.ssh, or put ./ in front for a name that really starts with ~", inside)
	}
	return place{a.client.Files(name, user), cmp.Or(inside, ".")}, nil
}

func (p place) onHost() bool  { return p.filesystem == hostFiles{} }
func (p place) isStdio() bool { return p.onHost() && p.path == s3io.Stdio }

// split is like path.Split, but does not clean the path, and treats "a/" as "a".
func (p place) split() (dir, name string) {
	dir, name = path.Split(strings.TrimRight(p.path, "/"))
	if dir == "" {
		dir = "."
	}
	return dir, name
}

type copying struct {
	from, to place
	follow   bool
	bar      *cli.Progress
	result   copied
}

// run does the copy. Every destination name comes from the command line, and none from the
// untrusted guest.
func (c *copying) run(ctx context.Context) error {
	if c.from.isStdio() || c.to.isStdio() {
		return c.file(ctx, c.to.path, 0, client.WriteFileOptions{})
	}
	source, err := c.from.Stat(ctx, c.from.path, client.StatOptions{NoFollow: !c.follow})
	if err != nil {
		return err
	}
	// Do not follow a symlink on the host: an earlier copy from the guest may have created it.
	_, toHost := c.to.filesystem.(hostFiles)
	noFollow := toHost && !strings.HasSuffix(c.to.path, "/") && !isDescriptor(c.to.path)
	target, err := c.to.Stat(ctx, c.to.path, client.StatOptions{MissingOK: true, NoFollow: noFollow})
	if err != nil {
		return err
	} else if target.Type == client.TypeSymlink {
		return errcode.Errorf(errcode.FileExists, "%q is a symlink, and cp does not write a sandbox's files through one; name its target, or end it with a slash", c.to.path)
	}
	dir, name := c.to.split()
	whole := c.to.path
	isDir, missing := source.Type == client.TypeDirectory, target.Type == client.TypeMissing
	namesDirectory := !isDir && strings.HasSuffix(c.to.path, "/") || name == "." || name == ".."
	switch {
	case target.Type == client.TypeDirectory || missing && namesDirectory:
		_, name = c.from.split()
		if name == "" || name == ".." {
			name = "."
		}
		dir, whole = c.to.path, strings.TrimSuffix(c.to.path, "/")+"/"+name
	case isDir && !missing:
		return errcode.Errorf(errcode.NotDirectory, "a directory cannot be copied over %q, which is a %s", c.to.path, target.Type)
	}
	if missing && dir != "." {
		if err := c.to.Mkdir(ctx, dir, client.MkdirOptions{Parents: true}); err != nil {
			return err
		}
	}
	from := c.from.path
	switch {
	case source.Type == client.TypeFile:
		if source.Mode&setIDBits != 0 {
			c.result.Changed = tarutil.Report{Count: 1, First: []tarutil.Note{{Path: name, Reason: "its set-ID bits were cleared"}}}
		}
		return c.file(ctx, whole, source.Size, client.WriteFileOptions{Mode: new(source.Mode &^ setIDBits), ModTime: source.ModTime})
	case c.follow:
		from = source.Path
	}
	return c.tree(ctx, from, dir, name)
}

// file copies one file as a plain stream. An archive would need its size in advance, which stdin
// and the files in /proc do not have.
func (c *copying) file(ctx context.Context, to string, size int64, opts client.WriteFileOptions) error {
	return connect(ctx, func(ctx context.Context, w io.Writer) error {
		return c.from.Read(ctx, c.from.path, w, client.FileRange{})
	}, func(r io.Reader) error {
		info, err := c.to.Write(ctx, to, c.bar.Reader(r, size), opts)
		c.result.Files, c.result.Bytes = 1, info.Size
		return err
	})
}

func (c *copying) tree(ctx context.Context, from, dir, name string) error {
	read := make(chan tarutil.Summary, 1)
	var written tarutil.Summary
	err := connect(ctx, func(ctx context.Context, w io.Writer) error {
		summary, err := c.from.Pack(ctx, w, from, name)
		read <- summary
		return err
	}, func(r io.Reader) (err error) {
		written, err = c.to.Unpack(ctx, c.bar.Reader(r, 0), dir, name)
		return err
	})
	if err != nil {
		return err
	}
	packed := <-read
	c.result = copied{written.Files + written.HardLinks, written.Bytes, joined(packed.LeftOut, written.LeftOut), joined(packed.Changed, written.Changed)}
	return nil
}

func joined(a, b tarutil.Report) tarutil.Report {
	return tarutil.Report{Count: a.Count + b.Count, Bytes: a.Bytes + b.Bytes, First: append(a.First, b.First...)}
}

// connect pipes the output of produce into consume, and returns the first error. After a failure it
// does not wait for produce, which may be blocked reading a terminal.
func connect(ctx context.Context, produce func(context.Context, io.Writer) error, consume func(io.Reader) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r, w := io.Pipe()
	context.AfterFunc(ctx, func() { _ = w.CloseWithError(context.Cause(ctx)) })
	produced := make(chan error, 1)
	go func() {
		err := produce(ctx, w)
		produced <- err
		_ = w.CloseWithError(err)
	}()
	err := consume(r)
	if err == nil {
		_ = r.Close()
		return <-produced
	}
	select {
	case first := <-produced:
		if first != nil && !errors.Is(first, io.ErrClosedPipe) {
			return first
		}
	default:
	}
	return err
}
