package build

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"iter"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/buildfile"
	"wsfs/internal/base/errcode"
	"wsfs/tarutil"
)

// The bounds of a build's context.
const (
	maxContextBytes = 4 << 30 // with holes
	maxContextFiles = 500_000
	maxContextNames = 64 << 20 // bytes of paths and links' targets, which are kept in memory
	maxLinks        = 40       // followed for one source
)

var errContextTooLarge = errcode.Errorf(errcode.Limit, "a build's context may have %d GiB in %d files; leave some out with %s",
	maxContextBytes>>30, maxContextFiles, buildfile.IgnoreName)

// file is a file, directory, symbolic link or FIFO of the context.
type file struct {
	kind    tarutil.Type
	mode    uint32
	modTime time.Time
	link    string

	offset, size int64  // in the spool
	digest       []byte // once a step needs it
}

// contextFiles is the files that COPY can read. Their data is in one file without a name, so no
// path in the archive ever means anything on the host, and a daemon that dies leaves nothing.
type contextFiles struct {
	spool *os.File
	files map[string]*file
	names []string // sorted

	end       int64 // of the spool
	nameBytes int
}

// readContext reads an archive, which may be nil, and drops what the ignore file names. That is the
// archive's own, unless its text is given. The caller must close the result.
func readContext(ctx context.Context, src io.Reader, ignore, tempDir string) (*contextFiles, error) {
	spool, err := os.CreateTemp(tempDir, "build-")
	if err != nil {
		return nil, err
	}
	c := &contextFiles{spool: spool, files: map[string]*file{".": impliedDir()}}
	if err = os.Remove(spool.Name()); err == nil && src != nil {
		err = c.read(ctx, src, ".")
	}
	if err == nil {
		err = c.dropIgnored(ctx, ignore)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	c.names = slices.Sorted(maps.Keys(c.files))
	return c, nil
}

func (c *contextFiles) close() { _ = c.spool.Close() }

func impliedDir() *file { return &file{kind: tarutil.Dir, mode: 0o755, modTime: time.Now()} }

// read adds an archive's files beneath a directory.
func (c *contextFiles) read(ctx context.Context, src io.Reader, under string) error {
	archive, err := tarutil.NewReader(ctx, src, tarutil.ReadOptions{})
	if err != nil {
		return err
	}
	defer archive.Close()
	for {
		e, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return c.spool.Truncate(c.end) // the last file may end in a hole
		} else if err != nil {
			return err
		}
		if c.nameBytes += len(e.Path) + len(e.Link); e.Size > maxContextBytes-c.end || c.nameBytes > maxContextNames || len(c.files) > maxContextFiles {
			return errContextTooLarge
		}
		f := &file{kind: e.Type, mode: e.Mode, modTime: e.ModTime, link: e.Link, offset: c.end, size: e.Size}
		switch e.Type {
		case tarutil.HardLink:
			f = c.files[path.Join(under, e.Link)]
		case tarutil.File:
			if err := c.spoolData(archive, c.end); err != nil {
				return err
			}
			c.end += e.Size
		}
		name := path.Join(under, e.Path)
		c.files[name] = f
		for dir := path.Dir(name); c.files[dir] == nil; dir = path.Dir(dir) {
			c.files[dir] = impliedDir()
		}
	}
}

func (c *contextFiles) spoolData(archive *tarutil.Reader, start int64) error {
	for {
		offset, data, err := archive.ReadRun()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err == nil {
			_, err = c.spool.WriteAt(data, start+offset)
		}
		if err != nil {
			return err
		}
	}
}

func (c *contextFiles) dropIgnored(ctx context.Context, given string) error {
	var src io.Reader = strings.NewReader(given)
	if own := c.files[c.resolve(buildfile.IgnoreName)]; given == "" && own != nil {
		src = c.open(own)
	}
	text, err := buildfile.Text(buildfile.IgnoreName, src)
	if err != nil {
		return err
	}
	ignore, err := buildfile.ParseIgnore(text)
	if err != nil {
		return err
	}
	kept := map[string]*file{".": c.files["."]}
	for name := range c.files {
		ignored, err := ignore.Has(name)
		if err = errors.Join(err, context.Cause(ctx)); err != nil {
			return err
		}
		for ; !ignored && kept[name] == nil; name = path.Dir(name) {
			kept[name] = c.files[name]
		}
	}
	c.files = kept
	return nil
}

func (c *contextFiles) open(f *file) io.Reader { return io.NewSectionReader(c.spool, f.offset, f.size) }

func (c *contextFiles) digest(f *file) ([]byte, error) {
	if f.digest == nil && f.kind == tarutil.File {
		hash := sha256.New()
		if _, err := io.Copy(hash, c.open(f)); err != nil {
			return nil, err
		}
		f.digest = hash.Sum(nil)
	}
	return f.digest, nil
}

// resolve follows the symbolic links in a path, with the context as the root. It returns "" for a
// path that leads nowhere.
func (c *contextFiles) resolve(name string) string {
	at, rest := ".", strings.Split(name, "/")
	for links := 0; len(rest) > 0; {
		next := inContext(at + "/" + rest[0])
		rest = rest[1:]
		switch f := c.files[next]; {
		case f == nil || links > maxLinks:
			return ""
		case f.kind != tarutil.Symlink:
			at = next
		default:
			if path.IsAbs(f.link) {
				at = "."
			}
			rest, links = append(strings.Split(f.link, "/"), rest...), links+1
		}
	}
	return at
}

// inContext returns a path as the context names it. As in Docker, ".." stops at its root.
func inContext(name string) string { return path.Join(".", path.Join("/", name)) }

// match returns the names that a source of COPY stands for.
func (c *contextFiles) match(source string) (names []string, err error) {
	source = inContext(source)
	wildcard := strings.IndexAny(source, "*?[")
	if wildcard < 0 {
		return []string{source}, nil
	}
	dir, _ := path.Split(source[:wildcard])
	pattern := source[len(dir):]
	if _, err := path.Match(pattern, ""); err != nil {
		return nil, invalid("%.200q: %v", source, err)
	}
	for name := range c.beneath(c.resolve(dir)) {
		if matches, _ := path.Match(pattern, name); matches {
			names = append(names, dir+name)
		}
	}
	return names, nil
}

// beneath yields all that lies in a directory, by relative paths.
func (c *contextFiles) beneath(dir string) iter.Seq2[string, *file] {
	prefix := dir + "/"
	if dir == "." {
		prefix = ""
	}
	return func(yield func(string, *file) bool) {
		first, _ := slices.BinarySearch(c.names, prefix)
		for _, name := range c.names[first:] {
			relative, ok := strings.CutPrefix(name, prefix)
			if !ok || name != "." && !yield(relative, c.files[name]) {
				return
			}
		}
	}
}
