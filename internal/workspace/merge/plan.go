// Package merge works out how to bring the changes from one tree to another into a third.
//
// The three trees are the base, FROM and INTO. A node is one file or directory through all of them,
// and only those that a side has changed get one. A Plan is made in these steps, each in its file:
//
//   - scan finds the nodes. A file is the same as in the base if it has the same name in the same
//     directory, whatever its inode, since editors replace files.
//   - renames pairs the files that a side has lost with those that it has gained.
//   - units decides for the files that make sense only together, such as a git repository.
//   - decide merges the place, content and attributes of each other node, with lines for a text.
//   - rivals finds what another common ancestor would decide differently.
//   - arrange makes a tree of the results.
//
// apply then carries the Plan out.
package merge

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/pathfilter"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// Side is one of the three trees.
type Side int

// The sides.
const (
	Base Side = iota
	From
	Into
)

var changingSides = [...]Side{From, Into}

func (s Side) other() Side { return From + Into - s }

func (s Side) String() string { return [...]string{"the base", "FROM", "INTO"}[s] }

// ParseSide reads the value of --prefer. The empty string is Base.
func ParseSide(text string) (Side, error) {
	if i := slices.Index([]string{"", "from", "into"}, text); i >= 0 {
		return Side(i), nil
	}
	return Base, errcode.Errorf(errcode.Invalid, `the side to prefer is "from" or "into", and not %.40q`, text)
}

// Rules says what is merged, and how.
type Rules struct {
	// Filter applies to all three trees, so a rename out of it looks like a removal.
	Filter pathfilter.Filter
	// Prefer is the side that wins a conflict. With Base, none does.
	Prefer Side
	// Restore is for an INTO that is the base. It gets every difference, even one that a merge would
	// find not worth bringing.
	Restore bool
}

// ErrConflict reports a merge that was not made. It comes with a Result that names the conflicts.
var ErrConflict = errcode.New(errcode.Conflict, "nothing was merged, because of conflicts")

// Result is what a merge does to INTO. Each Report counts all its paths, and lists some.
type Result struct {
	Added    tarutil.Report `json:"added"`
	Modified tarutil.Report `json:"modified"`
	Renamed  tarutil.Report `json:"renamed"`
	Removed  tarutil.Report `json:"removed"`
	// Conflicts has those that keep the merge from being made, and Settled those that a side has won.
	Conflicts tarutil.Report `json:"conflicts"`
	Settled   tarutil.Report `json:"settled"`

	DryRun bool `json:"dry_run"`
	// Kept names the snapshot that undoes the merge. It is empty if nothing was done.
	Kept string `json:"kept,omitempty"`
}

// Bounds on a Result's lists.
const (
	maxListedChanges   = 1000
	maxListedConflicts = 10_000
)

// Plan is a merge that has been worked out. The trees must stay open for as long as it is used.
type Plan struct {
	ctx    context.Context
	rules  Rules
	winner Side // of conflicts; without a preference, the plan goes on with Into to find them all
	trees  [3]*vfs.FS

	root  *node
	nodes []*node // with the root; a directory of the base comes before what it holds there
	byKey map[nodeKey]*node

	linked    [3]map[uint64]*file // those with several names, which are compared only once
	databases map[place]bool      // the results of isDatabase
	result    Result
	hasNews   bool
	// err is the first failure. After it, reads find nothing.
	err error
}

// NewPlan compares the trees, at a cost that follows their differences from the bases. The first of
// those is the base, and any others are its rivals.
func NewPlan(ctx context.Context, bases []*volume.Reader, from, into *volume.Reader, rules Rules) (*Plan, error) {
	var trees []*vfs.FS
	for _, r := range append([]*volume.Reader{from, into}, bases...) {
		trees = append(trees, vfs.New(r))
	}
	if err := rules.Filter.Check(ctx, trees...); err != nil {
		return nil, err
	}
	p := decide(ctx, bases[0], from, into, rules)
	for _, rival := range bases[1:] {
		p.run(func() { p.consultRival(rival, from, into) })
	}
	p.run(p.arrange, p.report)
	return p, p.err
}

// decide returns a Plan in which each node has been decided on its own.
func decide(ctx context.Context, base, from, into *volume.Reader, rules Rules) *Plan {
	p := &Plan{
		ctx: ctx, rules: rules, winner: cmp.Or(rules.Prefer, Into), trees: [3]*vfs.FS{vfs.New(base), vfs.New(from), vfs.New(into)},
		root: &node{isDir: true, onTheWay: !rules.Filter.Takes(".", true)}, byKey: map[nodeKey]*node{},
		linked: [3]map[uint64]*file{{}, {}, {}}, databases: map[place]bool{},
	}
	p.nodes = append(p.nodes, p.root)
	for side, tree := range p.trees {
		n, err := tree.Stat(ctx, vfs.RootIno)
		p.ok(err)
		p.root.in[side].file = p.load(Side(side), n)
	}
	p.run(func() { p.scan(From, base, from) }, func() { p.scan(Into, base, into) }, p.fillIn, p.findRenames, p.decideUnits, p.decideRest)
	return p
}

// run takes steps until one fails.
func (p *Plan) run(steps ...func()) {
	for i := 0; i < len(steps) && p.ok(nil); i++ {
		steps[i]()
	}
}

// ok notes an error, and reports whether all has gone well so far.
func (p *Plan) ok(err error) bool {
	p.err = cmp.Or(p.err, err, p.ctx.Err())
	return p.err == nil
}

// Result says what Apply does.
func (p *Plan) Result() Result { return p.result }

// Changes reports whether the merge is to be made: it has no conflicts, and FROM has changed
// something, even if INTO has made the same changes.
func (p *Plan) Changes() bool { return p.hasNews && p.result.Conflicts.Count == 0 }

// conflict notes a conflict at the path that a node has on a side, unless it has one already.
func (p *Plan) conflict(n *node, side Side, reason string) {
	if !n.conflicted {
		n.conflicted = true
		p.conflictAt(func() string { return n.path(side) }, reason)
	}
}

func (p *Plan) conflictAt(path func() string, reason string) {
	report := &p.result.Conflicts
	if p.rules.Prefer != Base {
		report = &p.result.Settled
	}
	if report.Count++; len(report.First) < maxListedConflicts {
		report.First = append(report.First, tarutil.Note{Path: path(), Reason: reason})
	}
}

// report lists what becomes of INTO.
func (p *Plan) report() {
	r := &p.result
	for _, n := range p.nodes {
		mustStay := n.isDir && n.in[From].file == nil && n.out.file != nil
		p.hasNews = p.hasNews || !n.onTheWay && !mustStay && !p.sameVersion(n.in[Base], n.in[From])
		note := func(report *tarutil.Report, describe func() (path, reason string)) {
			if report.Count++; len(report.First) < maxListedChanges {
				path, reason := describe()
				report.First = append(report.First, tarutil.Note{Path: path, Reason: reason})
			}
		}
		switch old := n.in[Into]; {
		case old.file == nil && n.out.file == nil:
		case old.file == nil:
			note(&r.Added, func() (string, string) { return n.outPath(), "" })
		case n.out.file == nil:
			note(&r.Removed, func() (string, string) { return n.path(Into), "" })
		default:
			if old.place != n.out.place {
				note(&r.Renamed, func() (string, string) { return n.outPath(), fmt.Sprintf("was %q", n.path(Into)) })
			}
			if n.joined {
				note(&r.Modified, func() (string, string) { return n.outPath(), "has lines of both sides" })
			} else if !p.sameFile(old.file, n.out.file) {
				note(&r.Modified, func() (string, string) { return n.outPath(), "" })
			}
		}
	}
	p.hasNews = p.hasNews || r.Added.Count+r.Removed.Count+r.Settled.Count > 0
	for _, report := range []*tarutil.Report{&r.Added, &r.Modified, &r.Renamed, &r.Removed, &r.Conflicts, &r.Settled} {
		slices.SortStableFunc(report.First, func(a, b tarutil.Note) int { return strings.Compare(a.Path, b.Path) })
	}
}
