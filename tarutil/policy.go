package tarutil

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"strings"

	"wsfs/internal/base/acl"
)

// pathKey is a 16-byte hash that stands in for a path of any length. The seeds are random, so an
// archive cannot be crafted to cause collisions.
type pathKey [16]byte

var pathSeeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}

func keyOf(path string) (k pathKey) {
	a, b := maphash.String(pathSeeds[0], path), maphash.String(pathSeeds[1], path)
	for i := range 8 {
		k[i], k[8+i] = byte(a>>(8*i)), byte(b>>(8*i))
	}
	return k
}

// splitPath returns the parent and the last component of a clean path.
func splitPath(path string) (parent, name string) {
	i := strings.LastIndexByte(path, '/')
	if i < 0 {
		return ".", path
	}
	return path[:i], path[i+1:]
}

func joinPath(parent, name string) string {
	if parent == "." {
		return name
	}
	return parent + "/" + name
}

// cleanName turns a member's name into a Path, without its first strip components. As in GNU tar,
// "." counts as a component. The result is empty if stripping leaves nothing.
func cleanName(name string, strip int) (string, error) {
	switch {
	case name == "":
		return "", errors.New("the name is empty")
	case name[0] == '/':
		return "", errors.New("the name is absolute; make the archive with relative names (tar -C DIR .)")
	case strings.IndexByte(name, 0) >= 0:
		return "", errors.New("the name holds a NUL byte")
	}
	var path strings.Builder
	path.Grow(len(name))
	seen := 0
	for part := range strings.SplitSeq(name, "/") {
		if part == ".." {
			return "", errors.New(`the name has a ".." component, which could lead out of the root`)
		}
		if part == "" {
			continue
		}
		seen++
		if seen <= strip || part == "." {
			continue
		}
		if path.Len() > 0 {
			path.WriteByte('/')
		}
		path.WriteString(part)
	}
	switch {
	case seen <= strip:
		return "", nil
	case path.Len() == 0:
		return ".", nil
	}
	return path.String(), nil
}

// policy has the rules that Reader and Writer share, and what those rules must remember about
// earlier members. Its errors are plain, and become the Reason of an Error.
type policy struct {
	limits         Limits
	members, bytes int64
	types          map[pathKey]Type
	// climbed has the paths that a confined symlink's target passes through before a "..".
	climbed map[pathKey]struct{}
	// replaced is set if the last entry admitted has the path of an earlier one.
	replaced bool
}

func newPolicy(limits Limits) (*policy, error) {
	limits, err := limits.withDefaults()
	if err != nil {
		return nil, err
	}
	return &policy{
		limits:  limits,
		types:   map[pathKey]Type{keyOf("."): Dir},
		climbed: map[pathKey]struct{}{},
	}, nil
}

// charge counts one member against the limits, before any of its data is read.
func (p *policy) charge(data, headers int64) error {
	headers = max(0, headers-freeHeaderBytes)
	if left := p.limits.Bytes - p.bytes; data > left || headers > left-data {
		return fmt.Errorf("the archive holds more than the limit of %d bytes; raise it with --max-bytes", p.limits.Bytes)
	}
	p.bytes += data + headers
	return p.chargeName()
}

func (p *policy) chargeName() error {
	p.members++
	if p.members > p.limits.Members {
		return fmt.Errorf("the archive holds more than the limit of %d members; raise it with --max-members", p.limits.Members)
	}
	return nil
}

// admit checks an entry with a clean Path, both by itself and against the earlier entries, and
// remembers it.
func (p *policy) admit(e *Entry) error {
	if err := p.checkPath(e.Path); err != nil {
		return err
	}
	if err := checkAttributes(e); err != nil {
		return err
	}
	t := e.Type
	if t == HardLink {
		t = p.types[keyOf(e.Link)]
		switch t {
		case 0:
			return fmt.Errorf("hard link to %s, which is not an earlier file of the archive", quote(e.Link))
		case Dir:
			return fmt.Errorf("hard link to %s, which is a directory", quote(e.Link))
		}
	}
	key := keyOf(e.Path)
	old := p.types[key]
	switch {
	case e.Path == "." && t != Dir:
		return fmt.Errorf("the root must be a directory, not a %s", e.Type)
	case old != 0 && (old == Dir) != (t == Dir):
		return fmt.Errorf("a %s and a %s have the same name", old, t)
	}
	if err := p.implyParents(e.Path); err != nil {
		return err
	}
	p.types[key], p.replaced = t, old != 0
	return nil
}

func (p *policy) implyParents(path string) error {
	for {
		path, _ = splitPath(path)
		key := keyOf(path)
		switch t := p.types[key]; t {
		case Dir:
			return nil
		case 0:
			if err := p.chargeName(); err != nil {
				return err
			}
			p.types[key] = Dir
		default:
			return fmt.Errorf("it lies beneath the %s %s", t, quote(path))
		}
	}
}

// Check applies the rules for a single member to an entry with a clean Path. It is for a tree that
// does not come from an archive, and must fit into one. A refusal is an [*Error].
func (l Limits) Check(e *Entry) error {
	l, err := l.withDefaults()
	if err != nil {
		return err
	}
	if err := cmp.Or((&policy{limits: l}).checkPath(e.Path), checkAttributes(e)); err != nil {
		return refuse(e.Path, "%v", err)
	}
	return nil
}

func (p *policy) checkPath(path string) error {
	if len(path) > p.limits.NameLength {
		return fmt.Errorf("the name is longer than the limit of %d bytes; raise it with --max-name-length", p.limits.NameLength)
	}
	depth := 0
	for part := range strings.SplitSeq(path, "/") {
		if len(part) > maxComponent {
			return fmt.Errorf("a component of the name is longer than the %d bytes that Linux allows", maxComponent)
		}
		depth++
	}
	if depth > p.limits.Depth {
		return fmt.Errorf("the name is deeper than the limit of %d levels; raise it with --max-depth", p.limits.Depth)
	}
	return nil
}

func checkAttributes(e *Entry) error {
	switch {
	case e.Type == Device:
		return errors.New("devices are not allowed; make the archive without them")
	case e.UID > maxID || e.GID > maxID:
		return errors.New("the owner or group is out of range")
	case e.Type == Symlink && (e.Link == "" || strings.IndexByte(e.Link, 0) >= 0):
		return errors.New("the symlink's target is empty or holds a NUL byte")
	case e.Type == Symlink && len(e.Link) > maxLinkTarget:
		return fmt.Errorf("the symlink's target is longer than the %d bytes that Linux allows", maxLinkTarget)
	}
	for name, value := range e.Xattrs {
		if err := checkXattr(name, value); err != nil {
			return err
		} else if !acl.IsName(name) {
			continue
		}
		if _, err := parseACL(e.Type, name, value); err != nil {
			return fmt.Errorf("extended attribute %s is not a valid ACL: %w", quote(name), err)
		}
	}
	return nil
}

func checkXattr(name, value string) error {
	switch {
	case name == "" || strings.IndexByte(name, 0) >= 0:
		return errors.New("the name of an extended attribute is empty or holds a NUL byte")
	case len(name) > maxXattrName:
		return fmt.Errorf("the name of an extended attribute is longer than the %d bytes that Linux allows", maxXattrName)
	case len(value) > maxXattrValue:
		return fmt.Errorf("extended attribute %s is larger than the %d bytes that Linux allows", quote(name), maxXattrValue)
	}
	return nil
}

// confine checks that a symlink cannot lead out of the root.
//
// Counting ".." is not enough: with "a/up -> ..", the target "a/up/.." appears to stay inside. A
// target must therefore not pass through any symlink before a "..", whichever of the two symlinks
// comes first in the archive.
func (p *policy) confine(path, target string) error {
	if strings.HasPrefix(target, "/") {
		return fmt.Errorf("the symlink has the absolute target %s", quote(target))
	}
	if _, ok := p.climbed[keyOf(path)]; ok {
		return errors.New(`an earlier symlink passes this one before a "..", and so could leave the root`)
	}
	at, _ := splitPath(path)
	var passed []string
	climbed := 0
	for part := range strings.SplitSeq(target, "/") {
		switch part {
		case "", ".":
		case "..":
			if at == "." {
				return fmt.Errorf("the symlink's target %s leaves the root", quote(target))
			}
			at, _ = splitPath(at)
			climbed = len(passed)
		default:
			at = joinPath(at, part)
			passed = append(passed, at)
		}
	}
	for _, step := range passed[:climbed] {
		key := keyOf(step)
		if step == path || p.types[key] == Symlink {
			return fmt.Errorf(`the symlink's target passes the symlink %s before a "..", and so could leave the root`, quote(step))
		}
		p.climbed[key] = struct{}{}
	}
	if int64(len(p.climbed)) > p.limits.Members {
		return fmt.Errorf("symlinks pass more than the limit of %d paths; raise it with --max-members", p.limits.Members)
	}
	return nil
}
