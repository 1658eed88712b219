package oci

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"strings"
	"time"
)

const (
	// These bound the memory of a build, over all layers. A name counts each time that it occurs,
	// and so do attributes and link targets.
	maxMembers, maxNameBytes = 1_000_000, 256 << 20

	// The limits of Linux.
	maxPath, maxComponent, maxHops = 4095, 255, 40
	maxMajor, maxMinor             = 1<<12 - 1, 1<<20 - 1

	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

// inode is a file of any type. Hard links share one.
type inode struct {
	kind         byte // a type flag of package tar
	mode         int64
	uid, gid     int
	modified     time.Time
	major, minor int64
	target       string
	xattrs       map[string]string // as PAX records
	data         span
}

// node is a name in the tree.
type node struct {
	*inode
	parent   *node // the root's is the root
	children map[string]*node
	length   int // of its path
	layer    int // the last layer that contains it or something beneath it
	cleared  int // the last layer that hid everything that lower layers put beneath it
}

func (n *node) isDir() bool { return n.kind == tar.TypeDir }

// tree is the layers so far, merged.
type tree struct {
	root     *node
	layer    int // counted from 1
	contents *dataFile
	budget   *budget

	members, nameBytes int
}

func newDir(mode int64) *inode {
	return &inode{kind: tar.TypeDir, mode: mode, modified: time.Unix(0, 0)}
}

func newTree(s *dataFile, b *budget) *tree {
	root := &node{inode: newDir(0o755)}
	root.parent = root
	return &tree{root: root, contents: s, budget: b}
}

func (t *tree) charge(members, nameBytes int) error {
	t.members, t.nameBytes = t.members+members, t.nameBytes+nameBytes
	if t.members > maxMembers || t.nameBytes > maxNameBytes {
		return invalid("an image may have at most %d members, and %d MiB of names and attributes", maxMembers, maxNameBytes>>20)
	}
	return nil
}

// apply applies one layer, an uncompressed tar stream, to the tree.
func (t *tree) apply(layer io.Reader) error {
	t.layer++
	for members := tar.NewReader(layer); ; {
		h, err := members.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return malformed(err)
		}
		if err := t.add(h, members); err != nil {
			return fmt.Errorf("member %.200q: %w", h.Name, err)
		}
	}
}

// split splits a member's name into directory and base. A ".." cannot climb above the root.
func split(name string) (dir, base string) { return path.Split(path.Clean("/" + name)) }

func (t *tree) add(h *tar.Header, content io.Reader) error {
	size := len(h.Name) + len(h.Linkname)
	for key, value := range h.PAXRecords {
		size += len(key) + len(value) + 16
	}
	if err := t.charge(1, size); err != nil || h.Typeflag == tar.TypeXGlobalHeader {
		return err
	}
	dirName, base := split(h.Name)
	hidden, whiteout := strings.CutPrefix(base, whiteoutPrefix)
	// The guest's overlayfs would also treat device 0:0 as a whiteout.
	if h.Typeflag == tar.TypeChar && h.Devmajor == 0 && h.Devminor == 0 {
		whiteout = true
	}
	dir, err := t.walk(dirName, !whiteout)
	if err != nil || dir == nil || !dir.isDir() {
		return err
	}
	if base == opaqueMarker {
		t.clear(dir)
		return nil
	} else if whiteout {
		t.hide(dir, hidden)
		return nil
	}
	file, err := t.inodeOf(h, content)
	if err != nil {
		return err
	}
	old := dir.children[base]
	if base == "" {
		old = t.root
	}
	switch {
	case old != nil && old.isDir() && file.kind == tar.TypeDir:
		old.inode, old.layer = file, t.layer
	case base == "":
		return invalid("the root must be a directory")
	default:
		_, err = t.put(dir, base, file)
	}
	return err
}

// hide applies a whiteout, which does not affect files of its own layer.
func (t *tree) hide(dir *node, name string) {
	if n := dir.children[name]; n != nil && n.layer == t.layer {
		t.clear(n)
	} else {
		delete(dir.children, name)
	}
}

func (t *tree) clear(dir *node) {
	if dir.cleared != t.layer {
		dir.cleared = t.layer
		for name := range dir.children {
			t.hide(dir, name)
		}
	}
}

// put adds a file to a directory, replacing anything of that name.
func (t *tree) put(dir *node, name string, file *inode) (*node, error) {
	n := &node{inode: file, parent: dir, length: dir.length + 1 + len(name), layer: t.layer}
	if len(name) > maxComponent || n.length > maxPath {
		return nil, invalid("a path may have at most %d bytes, and each part of it %d", maxPath, maxComponent)
	}
	if dir.children == nil {
		dir.children = map[string]*node{}
	}
	dir.children[strings.Clone(name)] = n
	return n, t.charge(0, n.length)
}

// walk returns the node at a path, or nil. It follows symlinks as a process chrooted into the tree
// would. With create, it creates missing directories and returns a directory, which is marked as
// part of the current layer.
func (t *tree) walk(name string, create bool) (_ *node, err error) {
	at := t.root
	for hops := 0; name != ""; {
		var part string
		part, name, _ = strings.Cut(name, "/")
		next := at.children[part]
		switch {
		case part == "" || part == ".":
			continue
		case part == "..":
			next = at.parent
		case next != nil && next.kind == tar.TypeSymlink:
			hops++
			if hops > maxHops {
				return nil, invalid("its path leads through a loop of symbolic links")
			}
			if err := t.charge(0, len(next.target)+len(name)); err != nil {
				return nil, err
			}
			name = next.target + "/" + name
			if path.IsAbs(name) {
				at = t.root
			}
			continue
		case !create && next == nil:
			return nil, nil
		case !create || next != nil && next.isDir():
		case next != nil && next.layer == t.layer:
			return nil, invalid("its path leads through %.200q, which is not a directory", part)
		default:
			if next, err = t.put(at, part, t.implied(at, part)); err == nil {
				err = t.charge(1, 0)
			}
			if err != nil {
				return nil, err
			}
		}
		at = next
	}
	for n := at; create && n.layer != t.layer; n = n.parent {
		n.layer = t.layer
	}
	return at, nil
}

// implied returns the inode for a directory that is needed but has no member.
func (t *tree) implied(parent *node, name string) *inode {
	if parent == t.root && name == "tmp" {
		return newDir(0o1777)
	}
	return newDir(0o755)
}

func (t *tree) inodeOf(h *tar.Header, content io.Reader) (_ *inode, err error) {
	if h.Typeflag == tar.TypeLink {
		dirName, base := split(h.Linkname)
		dir, err := t.walk(dirName, false)
		if err != nil {
			return nil, err
		} else if dir == nil || dir.children[base] == nil || dir.children[base].isDir() {
			return nil, invalid("it is a hard link to %.200q, which is not a file in the image", h.Linkname)
		}
		return dir.children[base].inode, nil
	}
	if min(h.Uid, h.Gid) < 0 || max(h.Uid, h.Gid) >= math.MaxUint32 {
		return nil, invalid("its owner %d:%d is out of range", h.Uid, h.Gid)
	}
	file := &inode{kind: h.Typeflag, mode: h.Mode & 0o7777, uid: h.Uid, gid: h.Gid, modified: h.ModTime}
	if file.xattrs, err = xattrsOf(h); err != nil {
		return nil, err
	}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		file.kind = tar.TypeReg
		file.data, err = t.contents.add(content, h.Size, t.budget)
	case tar.TypeSymlink:
		file.target = strings.Clone(h.Linkname)
		if file.target == "" || len(file.target) > maxPath {
			err = invalid("the target of a symbolic link must have 1 to %d bytes", maxPath)
		}
	case tar.TypeChar, tar.TypeBlock:
		file.major, file.minor = h.Devmajor, h.Devminor
		if min(file.major, file.minor) < 0 || file.major > maxMajor || file.minor > maxMinor {
			err = invalid("its device number %d:%d is out of range", file.major, file.minor)
		}
	case tar.TypeDir, tar.TypeFifo:
	default:
		err = invalid("it has the unknown type %q", h.Typeflag)
	}
	return file, err
}
