package vfs

import (
	"errors"
	"path"
	"slices"
	"strings"
	"syscall"
)

// Rules restrict what an untrusted user of the tree, such as a guest, may change.
type Rules struct {
	// ReadOnly lists clean relative paths, with "." for the whole tree. Nothing at or
	// beneath one can be changed or created, even through a hard link elsewhere. The
	// names that lead there cannot change either. Symbolic links on the way are followed.
	ReadOnly []string
	// MountPath is where that user has the tree mounted. It is needed to follow symbolic
	// links that leave the tree and come back.
	MountPath string
	// Refused is called for each call that ReadOnly or the quota has refused, before it
	// returns. It must not wait.
	Refused func(Refusal)
}

// Refusal is a change that the Rules did not allow.
type Refusal struct {
	Path string // from the root; empty for a file that has no name
	Rule string // the member of Rules.ReadOnly; empty if it was the quota
}

// WithRules returns the same tree, on which a change that the rules forbid fails with
// EROFS. It is only for calls on single files, and must not be closed.
func (f *FS) WithRules(rules Rules) *FS {
	restricted := f.Unwatched()
	if f.writer != nil {
		restricted.rules = &ruleChecker{Rules: rules}
	}
	return restricted
}

const (
	// maxWritable bounds ruleChecker.writable.
	maxWritable = 32 << 10
	// maxHops is how many symbolic links Linux follows in one path.
	maxHops = 40
)

// ruleChecker enforces Rules. It is used only within updates, so the volume's lock guards
// it.
//
// No change that it allows moves an inode into or out of the protected part. So what it
// has found out stays true until the tree is replaced.
type ruleChecker struct {
	Rules
	replaced   uint64          // FS.replaced when the rest was found
	protection *protection     // nil if it has to be found anew
	writable   map[uint64]bool // some of the inodes that are not protected
}

// protection is Rules.ReadOnly resolved in one tree. Each of its strings is the path in
// ReadOnly that gives the protection.
type protection struct {
	tops  map[uint64]string // the inodes that the paths lead to
	names map[Link]fixedName
}

// fixedName is a name on the way to a protected inode, or to where it would be.
type fixedName struct {
	rule   string
	mayDir bool // it is missing, and may become an empty directory
}

// renamed is an entry that a transaction has added or dropped.
type renamed struct {
	Link
	ino uint64
}

func (t *txn) noteEntry(dir *Inode, e Entry) {
	if t.restricted {
		t.renamed = append(t.renamed, renamed{Link{dir.Ino, e.Name}, e.Ino})
	}
}

// check looks at every inode and name that a transaction would change, so that no call
// needs a check of its own.
func (c *ruleChecker) check(t *txn, replaced uint64) (*Refusal, error) {
	if len(c.ReadOnly) == 0 {
		return nil, nil
	}
	if c.protection == nil || c.replaced != replaced {
		found := &protection{map[uint64]string{}, map[Link]fixedName{}}
		for _, rule := range c.ReadOnly {
			if err := found.trace(t, rule, c.MountPath); err != nil {
				return nil, err
			}
		}
		if !t.readsWorked() {
			return nil, nil // the transaction fails, or runs again
		}
		c.protection, c.replaced, c.writable = found, replaced, map[uint64]bool{}
	}
	extended := false
	for _, r := range t.renamed {
		fixed, isFixed := c.protection.names[r.Link]
		if isFixed && (!fixed.mayDir || !t.madeDir(r.ino)) {
			return &Refusal{t.pathOf(r.Link), fixed.rule}, nil
		}
		if rule, _ := c.covering(t, r.Dir); rule != "" {
			return &Refusal{t.pathOf(r.Link), rule}, nil
		}
		extended = extended || isFixed
	}
	for _, l := range t.inodes {
		if l.before.Mode == 0 {
			continue
		}
		if rule, via := c.covering(t, l.before.Ino); rule != "" {
			return &Refusal{t.pathOf(via), rule}, nil
		}
	}
	if extended {
		c.protection = nil
	}
	return nil, nil
}

// covering returns the rule that protects an inode, if any, and the hard link through
// which it applies.
func (c *ruleChecker) covering(t *txn, ino uint64) (rule string, via Link) {
	if c.writable[ino] {
		return "", via
	}
	if rule := c.protection.tops[ino]; rule != "" {
		return rule, t.firstLink(ino)
	}
	t.scanKind(ino, kindParent, "", func(key, _ string) bool {
		via.Dir, via.Name = splitNumber(key)
		// The bound keeps a damaged tree from leading round in a circle.
		for dir, left := via.Dir, t.Usage.Inodes; dir != 0 && !c.writable[dir] && left > 0; left-- {
			rule = c.protection.tops[dir]
			if rule != "" {
				break
			}
			dir = t.firstLink(dir).Dir
		}
		return rule == ""
	})
	if rule == "" && t.readsWorked() {
		if len(c.writable) >= maxWritable {
			clear(c.writable)
		}
		c.writable[ino], c.writable[via.Dir] = true, true
	}
	return rule, via
}

// trace follows a path as a kernel that has the tree at mountPath would, and
// fixes each name that it passes.
func (p *protection) trace(t *txn, rule, mountPath string) error {
	dirs, rest := []uint64{RootIno}, strings.Split(rule, "/")
	outside := "" // where the walk is while it has left the tree
	for hops := 0; len(rest) > 0; {
		name := rest[0]
		rest = rest[1:]
		switch {
		case name == "" || name == ".":
			continue
		case outside != "":
			outside = path.Join(outside, name)
			if outside == mountPath {
				outside = ""
			}
			continue
		case name == ".." && len(dirs) == 1:
			outside = path.Dir(mountPath)
			continue
		case name == "..":
			dirs = dirs[:len(dirs)-1]
			continue
		case len(name) > MaxName:
			return nil
		}
		link := Link{dirs[len(dirs)-1], name}
		e, err := t.entry(link.Dir, name)
		if errors.Is(err, syscall.ENOENT) {
			// If it were created, a later ".." would lead to files that have been
			// writable.
			mayDir := !isEnd(rest) && !slices.Contains(rest, "..")
			if earlier, ok := p.names[link]; !ok || earlier.mayDir {
				p.names[link] = fixedName{rule, mayDir}
			}
			return nil
		} else if err != nil {
			return err
		}
		p.names[link] = fixedName{rule: rule}
		switch e.Type {
		case syscall.S_IFDIR:
			dirs = append(dirs, e.Ino)
		case syscall.S_IFLNK:
			n, err := t.peek(e.Ino)
			p.tops[e.Ino] = rule
			hops++
			if err != nil || hops > maxHops {
				return err
			}
			if path.IsAbs(n.Target) {
				dirs, outside = dirs[:1], "/"
			}
			rest = append(strings.Split(n.Target, "/"), rest...)
		default:
			if isEnd(rest) {
				p.tops[e.Ino] = rule
			}
			return nil
		}
	}
	if outside == "" {
		p.tops[dirs[len(dirs)-1]] = rule
	} else if strings.HasPrefix(mountPath, strings.TrimSuffix(outside, "/")+"/") {
		p.tops[RootIno] = rule // the whole tree lies beneath where it leads
	}
	return nil
}

// isEnd reports whether the rest of a path leads no further.
func isEnd(rest []string) bool {
	return !slices.ContainsFunc(rest, func(name string) bool { return name != "" && name != "." })
}

// readsWorked reports whether all reads so far have worked. After one has not, no
// other finds anything.
func (t *txn) readsWorked() bool {
	_, ok := t.Get(inodeKey(RootIno))
	return ok
}

func (t *txn) madeDir(ino uint64) bool {
	return slices.ContainsFunc(t.inodes, func(l *loaded) bool { return l.before.Mode == 0 && l.now.Ino == ino && l.now.IsDir() })
}

// subject returns the path of what a transaction changes.
func (t *txn) subject() string {
	if len(t.renamed) > 0 {
		return t.pathOf(t.renamed[0].Link)
	}
	ino := t.inodes[len(t.inodes)-1].before.Ino
	if link := t.firstLink(ino); link.Dir != 0 || ino == RootIno {
		return t.pathOf(link)
	}
	return ""
}

// pathOf is for people, and leaves out the start of a path that is very deep.
func (t *txn) pathOf(link Link) string {
	const maxDepth = 64
	var names []string
	for ; link.Dir != 0; link = t.firstLink(link.Dir) {
		if len(names) == maxDepth {
			names = append(names, "...")
			break
		}
		names = append(names, link.Name)
	}
	slices.Reverse(names)
	return path.Clean(strings.Join(names, "/"))
}
