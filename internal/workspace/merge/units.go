package merge

import (
	"bytes"
	"path"
	"slices"
	"strings"
)

// A unit is files that make sense only together: a git repository, a database's directory, or a
// database file with its companions. It is taken whole from one side.

const gitDir = ".git"

// databaseMarkers has the names by which a database's directory is known.
var databaseMarkers = [][]string{
	{"PG_VERSION"},      // PostgreSQL
	{"ibdata1"},         // MySQL and MariaDB
	{"WiredTiger"},      // MongoDB
	{"CURRENT", "LOCK"}, // LevelDB and RocksDB
}

// bareRepository has those of a git repository that is not called .git.
var bareRepository = []string{"HEAD", "objects", "refs"}

// sharedMemory ends the name of the file that SQLite rebuilds, and that even its readers write to.
const sharedMemory = "-shm"

// companionSuffixes end the names of the files that SQLite and DuckDB keep beside a database.
var companionSuffixes = []string{"-wal", "-journal", sharedMemory, ".wal"}

// databaseOf returns the place of the database that has a companion at a place.
func (p *Plan) databaseOf(at place) (database place, ok bool) {
	for _, suffix := range companionSuffixes {
		if stem, found := strings.CutSuffix(at.name, suffix); found && strings.Trim(stem, ".") != "" {
			database = place{at.dir, stem}
			return database, p.isDatabase(database)
		}
	}
	return place{}, false
}

// isDatabase reports whether a place has, in any tree, a file that does not start as a text.
func (p *Plan) isDatabase(at place) bool {
	const header = 100
	for side := Base; side <= Into && !p.databases[at]; side++ {
		if f := p.lookup(side, at); f != nil && f.IsRegular() && (f.Size == 0 || bytes.IndexByte(p.read(f, header), 0) >= 0) {
			p.databases[at] = true
		}
	}
	return p.databases[at]
}

func (n *node) isGitDir() bool {
	return n.isDir && slices.ContainsFunc(n.in[:], func(v version) bool { return v.name == gitDir })
}

func (p *Plan) hasAll(side Side, dir *node, names []string) bool {
	return !slices.ContainsFunc(names, func(name string) bool { return p.lookup(side, place{dir, name}) == nil })
}

func (p *Plan) isDatabaseDir(side Side, dir *node) bool {
	return slices.ContainsFunc(databaseMarkers, func(names []string) bool { return p.hasAll(side, dir, names) })
}

// isUnit reports whether a directory is one. It looks for markers only where both sides have changed something.
func (p *Plan) isUnit(dir *node) bool {
	marked := func(side Side) bool { return p.isDatabaseDir(side, dir) || p.hasAll(side, dir, bareRepository) }
	return dir.isGitDir() || dir.scanned[From] && dir.scanned[Into] && (marked(From) || marked(Into))
}

// unit is the nodes of one unit.
type unit struct {
	top     *node // its directory, or nil for a database file
	file    place // that file
	members []*node
}

func (p *Plan) findUnits() (units []*unit) {
	tops := map[*node]bool{}
	for _, n := range p.nodes {
		if n.isDir && p.isUnit(n) {
			tops[n] = true
		} else if !n.isDir {
			p.databaseOf(n.in[n.shownSide()].place) // so that p.databases is complete below
		}
	}
	byKey := map[place]*unit{}
	for _, n := range p.nodes {
		var found unit
		for side := Base; side <= Into && len(tops) > 0 && found.top == nil; side++ {
			for above := n; above != nil && above.in[side].file != nil; above = above.in[side].dir {
				if tops[above] {
					found.top = above
				}
			}
		}
		for side := Base; side <= Into && !n.isDir && found.top == nil && found.file.dir == nil; side++ {
			if database, ok := p.databaseOf(n.in[side].place); ok {
				found.file = database
			} else if p.databases[n.in[side].place] {
				found.file = n.in[side].place
			}
		}
		key := found.file
		if found.top != nil {
			key = place{dir: found.top}
		} else if key.dir == nil {
			continue
		}
		if byKey[key] == nil {
			byKey[key], units = &found, append(units, &found)
		}
		n.unit = byKey[key]
		n.unit.members = append(n.unit.members, n)
	}
	return units
}

func (p *Plan) decideUnits() {
	if p.rules.Restore {
		return
	}
	for _, u := range p.findUnits() {
		switch {
		case !p.differs(u, Base, From):
			u.take(Into)
		case !p.differs(u, Base, Into):
			u.take(From)
		case !p.differs(u, From, Into):
			u.take(Into)
		default:
			p.unitConflict(u)
			u.settle(p.winner)
		}
	}
}

func (u *unit) take(side Side) {
	for _, n := range u.members {
		if !n.onTheWay {
			n.take(side)
		}
	}
}

// settle is take after a conflict, which stands for all the members.
func (u *unit) settle(winner Side) {
	u.take(winner)
	for _, n := range u.members {
		n.conflicted = true
	}
}

func (p *Plan) unitConflict(u *unit) {
	const database = "both sides changed this database, which cannot be merged file by file"
	switch {
	case u.top == nil:
		p.conflictAt(func() string { return path.Join(u.file.dir.path(u.file.dir.shownSide()), u.file.name) }, database)
	case u.top.isGitDir():
		p.conflict(u.top, u.top.shownSide(), "both sides changed this git repository; merge the working tree alone with --exclude .git")
	default:
		p.conflict(u.top, u.top.shownSide(), database)
	}
}

// differs reports whether two sides have different states of a unit.
func (p *Plan) differs(u *unit, a, b Side) bool {
	return slices.ContainsFunc(u.members, func(n *node) bool {
		return !p.sameVersion(n.in[a], n.in[b]) && !p.isTraceOfReading(u, n.in[a], n.in[b])
	})
}

// isTraceOfReading reports whether a `git status` or a query explains how two versions differ.
func (p *Plan) isTraceOfReading(u *unit, a, b version) bool {
	if u.top != nil {
		isIndex := func(v version) bool { return v.name == "index" && v.IsRegular() && v.Size <= maxGitIndex }
		return a.place == b.place && isIndex(a) && isIndex(b) && sameGitIndex(p.read(a.file, maxGitIndex), p.read(b.file, maxGitIndex))
	}
	holdsNothing := func(v version) bool {
		return v.file == nil || v.place != u.file && (v.Size == 0 || v.name == u.file.name+sharedMemory)
	}
	return holdsNothing(a) && holdsNothing(b)
}
