package tarutil

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/acl"
)

// swap moves a staged tree into the target directory by renames. Its steps are prepare, plan, move
// and commit. Until commit, rollBack can undo them all.
type swap struct {
	ctx       context.Context
	merge     bool
	stageName string
	stage     *stage
	types     map[pathKey]Type // of the staged tree
	buf       []byte
	// Both cursors start at the target. There are two, because a rename needs two open directories.
	source, target cursor

	renames   []rename
	displaces bool       // some of them move an old file away
	marked    bool       // the marker file exists; see swapSuffix
	done      int        // how many renames have been made
	visited   []savedDir // existing directories that may be changed, parents first
	moved     []string   // new directories that are renamed, and so must stay writable
}

type rename struct {
	from, to string
	path     string // the path in the user's tree, for errors
}

// savedDir is a directory's state before the swap.
type savedDir struct {
	path         string
	mode         uint32
	modTime      time.Time
	madeWritable bool // its mode was changed to make it writable
	stays        bool // it is still there after the swap
}

func (s *swap) newPath(path string) string {
	if path == "." {
		return s.stageName + "/new"
	}
	return s.stageName + "/new/" + path
}

// makeWritable records an existing directory's state, and gives its owner full access to it.
func (s *swap) makeWritable(path string, stays bool) error {
	n, err := s.target.node(path)
	if err != nil {
		return err
	}
	st, err := n.stat()
	if err != nil {
		return err
	}
	d := savedDir{path: path, mode: st.Mode, modTime: time.Unix(st.Mtim.Unix()), stays: stays}
	if uid := os.Geteuid(); uid != 0 && st.Uid == uint32(uid) && st.Mode&0o700 != 0o700 {
		if err := n.chmod(st.Mode | 0o700); err != nil {
			return err
		}
		d.madeWritable = true
	}
	s.visited = append(s.visited, d)
	return nil
}

func (s *swap) prepare(changed *Report) error {
	if err := s.makeWritable(".", true); err != nil {
		return err
	}
	s.source.create = true
	defer func() { s.source.create = false }()
	if _, err := s.source.open(s.stageName + "/old"); err != nil {
		return err
	}
	dir, err := s.source.open(s.stageName)
	if err != nil {
		return err
	}
	// Everything staged would inherit the target's default ACL from here.
	_ = unix.Fremovexattr(dir, acl.Default) // usually there is none
	if err := makeDirAt(dir, "new"); err != nil {
		return err
	}
	st, err := node{dir, "new"}.stat()
	if err != nil {
		return err
	}
	tree, err := openDirAt(dir, "new")
	if err != nil {
		return err
	}
	xattrFile, err := openAt(dir, "xattrs", unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, 0o600)
	if err != nil {
		closeFD(tree)
		return err
	}
	s.stage = &stage{
		tree: cursor{root: tree, create: true}, links: cursor{root: tree},
		dirs: map[pathKey]dirAttributes{}, xattrFile: os.NewFile(uintptr(xattrFile), "xattrs"),
		isRoot: os.Geteuid() == 0, uid: st.Uid, gid: st.Gid, changed: changed,
	}
	return unix.Unlinkat(dir, "xattrs", 0)
}

// clearLeftovers removes the private directories that killed hydrates left behind, and reports
// whether the target contains anything else. It keeps one into which old files were moved, because
// that is their only copy. Only a successful replace removes it.
func (s *swap) clearLeftovers() (occupied bool, err error) {
	names, err := s.list(&s.target, ".")
	for _, name := range names {
		_, midway := slices.BinarySearch(names, name+swapSuffix)
		switch {
		case name == s.stageName:
		case stagePattern.MatchString(name) && !midway && s.hasNoOldFiles(name):
			_ = removeTree(s.target.root, name, s.buf) // if this fails, archives still leave it out
		case isSwapMarker(name) && s.merge:
			s.stage.changed.add(name, 0, "an earlier hydrate was killed halfway, and moved old files into "+
				strings.TrimSuffix(name, swapSuffix)+"; remove both once the tree is as you want it")
		default:
			occupied = true
		}
	}
	return occupied, err
}

func (s *swap) hasNoOldFiles(stage string) bool {
	c := cursor{root: s.target.root}
	defer c.close()
	names, err := s.list(&c, stage+"/old")
	return err == nil && len(names) == 0
}

func (s *swap) close() {
	s.source.close()
	s.target.close()
	if s.stage != nil {
		s.stage.tree.close()
		s.stage.links.close()
		closeFD(s.stage.tree.root)
		_ = s.stage.xattrFile.Close() // its content is no longer needed
	}
}

func (s *swap) list(c *cursor, path string) ([]string, error) {
	if s.ctx.Err() != nil {
		return nil, context.Cause(s.ctx)
	}
	fd, err := c.open(path)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", quote(path), err)
	}
	return listDir(fd, s.buf)
}

func statAt(c *cursor, path string) (unix.Stat_t, error) {
	n, err := c.node(path)
	if err != nil {
		return unix.Stat_t{}, err
	}
	return n.stat()
}

// plan lists the renames for a directory that both trees have.
func (s *swap) plan(dir string) error {
	if !s.merge {
		if err := s.planClearing(); err != nil {
			return err
		}
	}
	names, err := s.list(&s.stage.tree, dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := s.planEntry(joinPath(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

func (s *swap) planClearing() error {
	names, err := s.list(&s.target, ".")
	if err != nil {
		return err
	}
	for _, name := range names {
		if name == s.stageName {
			continue
		}
		// Moving a directory rewrites its "..", which needs write permission.
		st, err := statAt(&s.target, name)
		if err == nil && isDir(st) {
			err = s.makeWritable(name, false)
		}
		if err != nil {
			return fmt.Errorf("replace %s: %w", quote(name), err)
		}
		s.displace(name)
	}
	return nil
}

func (s *swap) displace(path string) {
	s.displaces = true
	s.renames = append(s.renames, rename{path, s.stageName + "/old/" + strconv.Itoa(len(s.renames)), path})
}

func (s *swap) planEntry(path string) error {
	staged, err := statAt(&s.stage.tree, path)
	if err != nil {
		return fmt.Errorf("extract %s: %w", quote(path), err)
	}
	if s.merge {
		switch old, err := statAt(&s.target, path); {
		case errors.Is(err, unix.ENOENT):
		case err != nil:
			return fmt.Errorf("merge %s: %w", quote(path), err)
		case isDir(old) != isDir(staged):
			there, _ := entryOf(path, &old)
			ours, _ := entryOf(path, &staged)
			return refuse(path, "a %s cannot be merged over the existing %s; remove that first, or do not use --merge", ours.Type, there.Type)
		case isDir(old):
			if err := s.makeWritable(path, true); err != nil {
				return fmt.Errorf("merge %s: %w", quote(path), err)
			}
			return s.plan(path)
		default:
			s.displace(path)
		}
	}
	s.renames = append(s.renames, rename{s.newPath(path), path, path})
	if !isDir(staged) {
		return nil
	}
	s.moved = append(s.moved, path)
	return s.finishBeneath(path)
}

// finishBeneath sets the attributes of all staged directories beneath dir,
// children first.
func (s *swap) finishBeneath(dir string) error {
	names, err := s.list(&s.stage.tree, dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		path := joinPath(dir, name)
		if s.types[keyOf(path)] != Dir {
			continue
		}
		if err := s.finishBeneath(path); err != nil {
			return err
		}
		fd, err := s.stage.tree.open(path)
		if err == nil {
			err = s.stage.applyDir(fd, path, true)
		}
		if err != nil {
			return fmt.Errorf("extract %s: %w", quote(path), err)
		}
	}
	return nil
}

func (s *swap) rename(from, to string) error {
	a, err := s.source.node(from)
	if err != nil {
		return err
	}
	b, err := s.target.node(to)
	if err != nil {
		return err
	}
	return retry(func() error { return unix.Renameat(a.fd, a.name, b.fd, b.name) })
}

// mark creates the marker file. If this process is killed, the marker tells persist that the tree
// is partly old and partly new.
func (s *swap) mark() error {
	fd, err := openAt(s.target.root, s.stageName+swapSuffix, unix.O_RDONLY|unix.O_CREAT|unix.O_EXCL, 0o644)
	if err != nil {
		return fmt.Errorf("create %s: %w", s.stageName+swapSuffix, err)
	}
	closeFD(fd)
	s.marked = true
	return nil
}

func (s *swap) unmark() error {
	if !s.marked {
		return nil
	}
	return retry(func() error { return unix.Unlinkat(s.target.root, s.stageName+swapSuffix, 0) })
}

func (s *swap) move() error {
	if err := s.mark(); err != nil {
		return err
	}
	for _, r := range s.renames {
		if s.ctx.Err() != nil {
			return context.Cause(s.ctx)
		}
		if err := s.rename(r.from, r.to); errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EBUSY) {
			return fmt.Errorf("replace %s: %w; it is a mount point, lies in another mount, or cannot be renamed on this filesystem", quote(r.path), err)
		} else if err != nil {
			return fmt.Errorf("replace %s: %w", quote(r.path), err)
		}
		s.done++
	}
	return nil
}

// rollBack puts everything back as it was found, and returns cause.
func (s *swap) rollBack(cause error) error {
	for _, r := range slices.Backward(s.renames[:s.done]) {
		if err := s.rename(r.to, r.from); err != nil {
			return alsoFailed(cause, fmt.Sprintf("put back %s (the old files are in %s/old)", quote(r.path), s.stageName), err)
		}
	}
	cause = alsoFailed(cause, "remove "+s.stageName+swapSuffix, s.unmark())
	if _, err := statAt(&s.target, s.stageName); err == nil {
		cause = alsoFailed(cause, "remove "+s.stageName, removeTree(s.target.root, s.stageName, s.buf))
	}
	for _, d := range slices.Backward(s.visited) {
		n, err := s.target.node(d.path)
		if err == nil {
			_ = n.setModTime(d.modTime) // only the owner may set it, and nothing depends on it
			if d.madeWritable {
				err = n.chmod(d.mode)
			}
		}
		cause = alsoFailed(cause, "restore the mode of "+quote(d.path), err)
	}
	return cause
}

// commit sets the remaining attributes and removes the old files. The new tree is already in place,
// so a failure here is reported in the summary and is not an error.
func (s *swap) commit() {
	note := func(path, what string, err error) {
		if err != nil {
			s.stage.changed.add(path, 0, what+": "+err.Error())
		}
	}
	for _, path := range s.moved {
		fd, err := s.target.open(path)
		if err == nil {
			err = s.stage.applyDir(fd, path, true)
		}
		note(path, "its attributes were not set", err)
	}
	root := s.visited[0] // it must stay writable for the removals
	for _, d := range slices.Backward(s.visited[1:]) {
		if d.stays {
			note(d.path, "its attributes were not set", s.finishExisting(d))
		}
	}
	note(s.stageName+swapSuffix, "it could not be removed", s.unmark())
	note(s.stageName, "it holds replaced files that could not be removed", removeTree(s.target.root, s.stageName, s.buf))
	note(root.path, "its attributes were not set", s.finishExisting(root))
	s.stage.reportOwners()
}

func (s *swap) finishExisting(d savedDir) error {
	fd, err := s.target.open(d.path)
	if err != nil {
		return err
	}
	if _, named := s.stage.dirs[keyOf(d.path)]; !named {
		if d.madeWritable {
			return node{fd: fd}.chmod(d.mode)
		}
		return nil
	}
	if !s.merge {
		err = s.clearXattrs(fd)
	}
	return cmp.Or(s.stage.applyDir(fd, d.path, false), err)
}

// clearXattrs removes a directory's old extended attributes. It keeps security labels and ACLs,
// which belong to the destination rather than to the tree. UpdateDir removes ACLs too, since it
// visits every directory.
func (s *swap) clearXattrs(fd int) error {
	xattrs, err := node{fd: fd}.xattrs(s.buf)
	for name := range xattrs {
		if strings.HasPrefix(name, "user.") || s.stage.update != nil && !strings.HasPrefix(name, "security.") {
			err = cmp.Or(err, unix.Fremovexattr(fd, name))
		}
	}
	return err
}
