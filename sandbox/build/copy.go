package build

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"wsfs/internal/base/buildfile"
	"wsfs/sandbox/model"
	"wsfs/tarutil"
)

// copyAction is a COPY. Its exported fields go into the name of its step.
type copyAction struct {
	To      string
	IntoDir bool // To is a directory even if it does not exist yet
	Owner   string
	Mode    *uint32
	Digest  []byte // of the names, modes and content of the files

	patterns []string
	literal  bool // they have no wildcards, and follow no symbolic link
	sources  int
}

// choose checks the sources, and fills in what follows from them.
func (c *copyAction) choose(files *contextFiles, patterns []string) error {
	c.patterns = patterns
	tree, sources, dirs, err := c.tree(files)
	if err != nil {
		return err
	}
	if c.sources = sources; !c.IntoDir && sources > 1 && dirs < sources {
		return invalid("with several sources, the destination must end in a slash")
	}
	c.IntoDir = c.IntoDir || dirs > 0
	hash := sha256.New()
	for _, name := range slices.Sorted(maps.Keys(tree)) {
		f := tree[name]
		digest, err := files.digest(f)
		if err != nil {
			return err
		}
		fmt.Fprintf(hash, "%q %d %o %q %x\n", name, f.kind, c.modeOf(f), f.link, digest)
	}
	c.Digest = hash.Sum(nil)
	return nil
}

func (c *copyAction) modeOf(f *file) uint32 { return *cmp.Or(c.Mode, &f.mode) }

// tree returns what is copied, by its paths in the destination. It counts the sources, and those
// that are directories. A plan does not keep the trees, since each may be as large as the context.
func (c *copyAction) tree(files *contextFiles) (tree map[string]*file, sources, dirs int, err error) {
	tree = map[string]*file{}
	match, resolve := files.match, files.resolve
	if c.literal {
		match, resolve = func(name string) ([]string, error) { return []string{name}, nil }, path.Clean
	}
	for _, pattern := range c.patterns {
		names, err := match(pattern)
		if err != nil {
			return nil, 0, 0, err
		}
		for _, name := range names {
			resolved := resolve(name)
			switch f := files.files[resolved]; {
			case f == nil:
				return nil, 0, 0, invalid("%.200q is not in the build's directory, or %s leaves it out", name, buildfile.IgnoreName)
			case f.kind == tarutil.Dir:
				maps.Insert(tree, files.beneath(resolved))
				dirs++
			default:
				tree[path.Base(name)] = f
			}
		}
		if sources += len(names); len(tree) > maxContextFiles {
			return nil, 0, 0, errContextTooLarge
		}
	}
	return tree, sources, dirs, nil
}

// copy carries out a COPY.
func (w *workshop) copy(ctx context.Context, c *copyAction, line int) error {
	tree, _, _, err := c.tree(w.files)
	if err != nil || c.sources == 0 {
		return err
	}
	dir := c.To
	if !c.IntoDir {
		to, err := w.as(root).Stat(ctx, c.To, model.StatOptions{MissingOK: true})
		if err != nil {
			return err
		} else if to.Type != model.TypeDirectory { // the one file gets this name
			dir, tree = path.Dir(to.Path), map[string]*file{path.Base(to.Path): slices.Collect(maps.Values(tree))[0]}
		}
	}
	if err := w.makeDir(ctx, dir, cmp.Or(c.Owner, root)); err != nil {
		return err
	}
	return w.unpack(ctx, c, tree, dir, line)
}

func (w *workshop) unpack(ctx context.Context, c *copyAction, tree map[string]*file, dir string, line int) error {
	linked, err := w.takeLinkedDirs(ctx, tree, dir)
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(linked)) {
		if err := w.unpack(ctx, c, linked[name], path.Join(dir, name), line); err != nil {
			return err
		}
	}
	// A directory comes just before what is in it.
	names := slices.SortedFunc(maps.Keys(tree), func(a, b string) int {
		return strings.Compare(strings.ReplaceAll(a, "/", "\x00"), strings.ReplaceAll(b, "/", "\x00"))
	})
	archive, pipe := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		pipe.CloseWithError(c.write(pipe, w.files, tree, names))
	}()
	summary, err := w.as(root).Unpack(ctx, archive, dir, ".")
	_ = archive.Close()
	<-written
	if err != nil {
		return err
	} else if left := summary.LeftOut.First; len(left) > 0 {
		return invalid("cannot write %.300q: %s", path.Join(dir, left[0].Path), left[0].Reason)
	}
	for _, changed := range summary.Changed.First {
		if err := w.emit(Event{Line: line, Note: fmt.Sprintf("%.300q: %s", path.Join(dir, changed.Path), changed.Reason)}); err != nil {
			return err
		}
	}
	if c.Owner == "" {
		return nil
	}
	return w.as(c.Owner).Own(ctx, dir, names...)
}

// takeLinkedDirs takes the directories out of a tree that are symbolic links in the guest, as /bin
// is in many images, and returns their trees. It looks only at the top level of the guest's root.
func (w *workshop) takeLinkedDirs(ctx context.Context, tree map[string]*file, dir string) (map[string]map[string]*file, error) {
	if dir != "/" {
		return nil, nil
	}
	top, err := w.as(root).List(ctx, dir, "", maxRootEntries)
	linked := map[string]map[string]*file{}
	for _, entry := range top.Entries {
		if f := tree[entry.Name]; entry.Type == model.TypeSymlink && f != nil && f.kind == tarutil.Dir {
			linked[entry.Name] = map[string]*file{}
		}
	}
	for name, f := range tree {
		if first, rest, isBeneath := strings.Cut(name, "/"); linked[first] != nil {
			if delete(tree, name); isBeneath {
				linked[first][rest] = f
			}
		}
	}
	return linked, err
}

const maxRootEntries = 1000

func (c *copyAction) write(dst io.Writer, files *contextFiles, tree map[string]*file, names []string) error {
	archive, err := tarutil.NewWriter(dst, tarutil.WriteOptions{Compression: tarutil.Plain, KeepUnfinished: true})
	if err != nil {
		return err
	}
	for _, name := range names {
		f := tree[name]
		entry := &tarutil.Entry{Path: name, Type: f.kind, Mode: c.modeOf(f), ModTime: f.modTime, Size: f.size, Link: f.link}
		err := archive.Add(entry, tarutil.Content{Copy: func(data *tarutil.DataWriter) error {
			_, err := io.Copy(io.NewOffsetWriter(data, 0), files.open(f))
			return err
		}})
		if err != nil {
			return err
		}
	}
	_, err = archive.Close()
	return err
}
