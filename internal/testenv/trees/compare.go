package trees

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Ignore is a set of things that a comparison does not look at.
type Ignore uint

// What a comparison can ignore. The zero Ignore compares everything.
const (
	Owners Ignore = 1 << iota
	Modes
	Xattrs
	HardLinks
	Times
	// DirTimes and SymlinkTimes ignore the times of those types only.
	DirTimes
	SymlinkTimes
	// Subseconds compares times in whole seconds.
	Subseconds
	// Root ignores the attributes of the top directory.
	Root
)

// Node is what is compared of one name.
type Node struct {
	Type     fs.FileMode
	Mode     uint32
	UID, GID uint32
	ModTime  time.Time
	Size     int64
	// Content is a digest that does not tell holes from zeros.
	Content string
	Target  string
	// SameAs is the first name of the same inode, if that is another one.
	SameAs string
	Xattrs map[string]string
}

// Tree maps relative paths to nodes. The root is ".".
type Tree map[string]Node

// Scan is Read that fails the test on an error.
func Scan(t testing.TB, dir string) Tree {
	t.Helper()
	tree, err := Read(dir)
	if err != nil {
		t.Fatalf("scan %s: %v", dir, err)
	}
	return tree
}

// Read reads the tree at dir. Holes cost no time where lseek can find them.
func Read(dir string) (Tree, error) {
	tree, first, buf := Tree{}, map[[2]uint64]string{}, make([]byte, 256<<10)
	err := filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		rel, err := filepath.Rel(dir, path)
		if err != nil {
			return err
		}
		info, err := d.Info()
		if err != nil {
			return err
		}
		st := info.Sys().(*syscall.Stat_t)
		n := Node{Type: info.Mode().Type(), Mode: st.Mode & 0o7777, UID: st.Uid, GID: st.Gid, ModTime: info.ModTime()}
		if id := [2]uint64{st.Dev, st.Ino}; st.Nlink > 1 && !d.IsDir() {
			if n.SameAs = first[id]; n.SameAs == "" {
				first[id] = rel
			}
		}
		switch n.Type {
		case 0:
			n.Size = st.Size
			n.Content, err = digest(path, st.Size, buf)
		case fs.ModeSymlink:
			n.Target, err = os.Readlink(path)
		}
		if err == nil {
			n.Xattrs, err = readXattrs(path, buf[:64<<10])
		}
		tree[rel] = n
		return err
	})
	return tree, err
}

// digest hashes each page that is not all zeros, with its offset.
func digest(path string, size int64, buf []byte) (sum string, err error) {
	const page = 4096
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	h := sha256.New()
	for at := int64(0); at < size; {
		if at > 0 {
			if data, err := f.Seek(at, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
				break
			} else if err == nil {
				at = data &^ (page - 1)
			}
		}
		n, err := f.ReadAt(buf[:min(int64(len(buf)), size-at)], at)
		if errors.Is(err, io.EOF) {
			return "", fmt.Errorf("%s ends before its size of %d", path, size)
		} else if err != nil {
			return "", err
		}
		for p := range slices.Chunk(buf[:n], page) {
			if bytes.Count(p, []byte{0}) < len(p) {
				h.Write(fmt.Appendf(nil, "%d:", at))
				h.Write(p)
			}
			at += int64(len(p))
		}
	}
	return fmt.Sprintf("%x", h.Sum(nil)[:12]), nil
}

func readXattrs(path string, buf []byte) (map[string]string, error) {
	n, err := unix.Llistxattr(path, buf)
	if errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	} else if err != nil {
		return nil, &fs.PathError{Op: "listxattr", Path: path, Err: err}
	}
	xattrs := map[string]string{}
	for name := range strings.SplitSeq(string(buf[:n]), "\x00") {
		if name == "" || name == "security.selinux" { // the label belongs to the place
			continue
		}
		n, err := unix.Lgetxattr(path, name, buf)
		if errors.Is(err, unix.ENODATA) { // a hydrate can give a symlink an attribute that Linux hides
			continue
		} else if err != nil {
			return nil, &fs.PathError{Op: "getxattr " + name, Path: path, Err: err}
		}
		xattrs[name] = string(buf[:n])
	}
	return xattrs, nil
}

// Diff returns a line for each difference, in the order of the paths.
func Diff(want, got Tree, ignore Ignore) (lines []string) {
	all := Tree{}
	maps.Copy(all, want)
	maps.Copy(all, got)
	for _, path := range slices.Sorted(maps.Keys(all)) {
		w, wanted := want[path]
		g, found := got[path]
		differ := func(unless Ignore, what, format string, want, got any) {
			if w, g := fmt.Sprintf(format, want), fmt.Sprintf(format, got); ignore&unless == 0 && w != g {
				lines = append(lines, fmt.Sprintf("%q: %s is %s, want %s", path, what, g, w))
			}
		}
		switch {
		case !found:
			lines = append(lines, fmt.Sprintf("%q: missing", path))
		case !wanted:
			lines = append(lines, fmt.Sprintf("%q: unexpected", path))
		case w.Type != g.Type:
			differ(0, "type", "%v", w.Type, g.Type)
		case path != "." || ignore&Root == 0:
			differ(0, "size", "%d", w.Size, g.Size)
			differ(0, "content", "%s", w.Content, g.Content)
			differ(0, "target", "%q", w.Target, g.Target)
			differ(Modes, "mode", "%04o", w.Mode, g.Mode)
			differ(Owners, "owner", "%d", []uint32{w.UID, w.GID}, []uint32{g.UID, g.GID})
			differ(HardLinks, "earlier hard link", "%q", w.SameAs, g.SameAs)
			differ(Xattrs, "xattrs", "%q", w.Xattrs, g.Xattrs)
			if ignore&Subseconds != 0 {
				w.ModTime, g.ModTime = w.ModTime.Truncate(time.Second), g.ModTime.Truncate(time.Second)
			}
			times := Times | map[fs.FileMode]Ignore{fs.ModeDir: DirTimes, fs.ModeSymlink: SymlinkTimes}[w.Type]
			differ(times, "mtime", "%v", w.ModTime.UTC(), g.ModTime.UTC())
		}
	}
	return lines
}

// Check fails the test unless dir holds the tree want.
func (want Tree) Check(t testing.TB, dir string, ignore Ignore) {
	t.Helper()
	const show = 20
	if lines := Diff(want, Scan(t, dir), ignore); len(lines) > 0 {
		t.Errorf("%s has %d differences:\n%s", dir, len(lines), strings.Join(lines[:min(len(lines), show)], "\n"))
	}
}

// Equal fails the test unless the directories want and got hold the same tree.
func Equal(t testing.TB, want, got string, ignore Ignore) {
	t.Helper()
	Scan(t, want).Check(t, got, ignore)
}
