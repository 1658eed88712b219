package volume

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"wsfs/internal/storage/pack"
)

// A merge needs a tree that both of its sides come from. So a head lists the trees that its own was
// forked from or has merged, and each snapshot has a copy of that list. A source never learns that it
// was forked or merged. It need not: it has all the earlier states of its own.

// MaxAncestors bounds the ancestors of a head or a snapshot. Half of them are reserved for forks.
const MaxAncestors = 16

// Moment is a place in the life of a workspace.
type Moment struct {
	Workspace Token `json:"workspace"`
	// Order grows with time. It is negative for a snapshot of the last release.
	Order int64 `json:"order"`
}

// Ancestor is a state of another workspace whose changes a tree has.
type Ancestor struct {
	Moment
	Root Root `json:"root"`
	// Height is more than that of any ancestor that the state had itself, and After is the last of those.
	Height uint64 `json:"height"`
	After  Moment `json:"after,omitzero"`
	// Forked is set if the tree, or one that it was forked from, began as this one.
	Forked bool `json:"forked,omitempty"`
	// Partial is set if Root has only some of the changes up to Moment.
	Partial bool `json:"partial,omitempty"`
	// InLog is set in a fork that no writer has opened yet, if the state is Root and the head's log.
	InLog bool `json:"in_log,omitempty"`
}

// TreesOf returns the trees that ancestors keep from the collector.
func TreesOf(ancestors []Ancestor) []pack.Ref {
	trees := make([]pack.Ref, len(ancestors))
	for i, a := range ancestors {
		trees[i] = a.Root.Ref
	}
	return trees
}

// order places a head among the workspace's snapshots.
func (h *Head) order() int64 { return 2 * int64(h.Seq) }

// order places a snapshot after the last head before it.
func (s Snapshot) order() int64 {
	if s.Seq == 0 {
		return math.MinInt64 + max(0, s.Created.UnixNano())
	}
	return 2*int64(s.Seq) + 1
}

func (p Point) asAncestor() Ancestor {
	a := Ancestor{Moment: Moment{p.Workspace, p.Order}, Root: p.Root, InLog: len(p.Log) > 0}
	for _, earlier := range p.Ancestors {
		a.Height, a.After = max(a.Height, earlier.Height+1), earlier.Moment
	}
	return a
}

// has reports whether p comes after a.
func (p Point) has(a Ancestor) bool {
	return p.Workspace == a.Workspace && p.Order >= a.Order || slices.ContainsFunc(p.Ancestors, func(own Ancestor) bool {
		return own.Workspace == a.Workspace && own.Order >= a.Order && (!own.Partial || own.Root == a.Root)
	})
}

// hasUndone reports whether a restore has taken from p the last merge before a. A full list may
// only have dropped it.
func (p Point) hasUndone(a Ancestor) bool {
	return a.After != Moment{} && a.After.Workspace != p.Workspace && len(p.Ancestors) < MaxAncestors &&
		!slices.ContainsFunc(p.Ancestors, func(own Ancestor) bool { return own.Workspace == a.After.Workspace && own.Order >= a.After.Order })
}

// CommonAncestors returns the latest state that two trees are known to come from, if there is one,
// and then those that it is known to lack. into is a workspace as it is now. Each is an ancestor of
// one of the two, or from itself.
func CommonAncestors(from, into Point) []Ancestor {
	into.Order = math.MaxInt64
	common := slices.Concat(from.Ancestors, into.Ancestors)
	if from.Order > 0 {
		common = append(common, from.asAncestor())
	}
	common = slices.DeleteFunc(common, func(a Ancestor) bool { return !from.has(a) || !into.has(a) })
	dropFor := func(replaces func(a, other Ancestor) bool) {
		all := slices.Clone(common)
		common = slices.DeleteFunc(common, func(a Ancestor) bool {
			return slices.ContainsFunc(all, func(other Ancestor) bool { return replaces(a, other) })
		})
	}
	undone := func(a Ancestor) bool { return from.hasUndone(a) || into.hasUndone(a) }
	dropFor(func(a, other Ancestor) bool {
		return undone(a) && !undone(other) && (other.Workspace == a.Workspace || other.Workspace == a.After.Workspace)
	})
	dropFor(func(a, other Ancestor) bool { return other.Workspace == a.Workspace && other.isLaterThan(a) })
	slices.SortStableFunc(common, func(a, b Ancestor) int { return cmp.Compare(b.Height, a.Height) })
	var latest []Ancestor
	for _, a := range common {
		isKnown := func(other Ancestor) bool {
			return other.Workspace == a.Workspace || other.Root == a.Root && other.InLog == a.InLog
		}
		if len(latest) == 0 || latest[0].lacks(a) && !slices.ContainsFunc(latest, isKnown) {
			latest = append(latest, a)
		}
	}
	return latest
}

// lacks reports whether b, a state of another workspace, is sure not to be an ancestor of a.
func (a Ancestor) lacks(b Ancestor) bool {
	return b.Height >= a.Height || a.After.Workspace == b.Workspace && a.After.Order < b.Order
}

// isLaterThan compares two states of one workspace.
func (a Ancestor) isLaterThan(b Ancestor) bool {
	return a.Order > b.Order || a.Order == b.Order && b.Partial && !a.Partial
}

// forkAncestors returns the ancestors of a fork of p.
func (p Point) forkAncestors() []Ancestor {
	a := p.asAncestor()
	a.Forked = true
	return withAncestor(p.Ancestors, a)
}

// AfterMerge returns the ancestors of p once it has all the changes of from, which has no log.
func (p Point) AfterMerge(from Point) []Ancestor {
	all := p.Ancestors
	for _, a := range append(slices.Clone(from.Ancestors), from.asAncestor()) {
		if a.Forked = false; a.Workspace != p.Workspace && !(Point{Ancestors: all}).has(a) {
			all = withAncestor(all, a)
		}
	}
	return all
}

// AfterPartialMerge is AfterMerge for some of the changes. taken is the common ancestor with those.
func (p Point) AfterPartialMerge(from Point, taken Root) []Ancestor {
	a := from.asAncestor()
	if a.Root, a.Partial = taken, true; p.hasUndone(a) {
		a.After = Moment{} // p does not get from's own ancestors, which must not pass for an undo
	}
	return withAncestor(p.Ancestors, a)
}

// withAncestor returns a new list that ends with a, and lacks what a makes needless.
func withAncestor(all []Ancestor, a Ancestor) []Ancestor {
	all = slices.DeleteFunc(slices.Clone(all), func(old Ancestor) bool {
		return old.Workspace == a.Workspace && !old.Forked && old.Order <= a.Order && (old.Partial || !a.Partial)
	})
	if len(all) >= MaxAncestors {
		forks := len(slices.DeleteFunc(slices.Clone(all), func(old Ancestor) bool { return !old.Forked }))
		oldest := slices.IndexFunc(all, func(old Ancestor) bool { return old.Forked == (forks > MaxAncestors/2) })
		all = slices.Delete(all, oldest, oldest+1)
	}
	return append(all, a)
}

func isInLog(a Ancestor) bool { return a.InLog }

// withLogIn returns the ancestors of a head whose tree and log have become root.
func withLogIn(ancestors []Ancestor, root Root) []Ancestor {
	if !slices.ContainsFunc(ancestors, isInLog) {
		return ancestors
	}
	ancestors = slices.Clone(ancestors)
	for i, a := range ancestors {
		if a.InLog {
			ancestors[i].Root, ancestors[i].InLog = root, false
		}
	}
	return ancestors
}

// commitAncestors gives a tree to the ancestors that have none yet. The store must have that before
// any update, or the replay after a crash would put the update into the ancestors too.
func (w *Writer) commitAncestors(ctx context.Context) error {
	if !slices.ContainsFunc(w.Lineage().Ancestors, isInLog) {
		return nil
	}
	return w.editHead(ctx, func(*pack.Writer, *Root, *pack.Ref) error { return nil })
}

// ForgetAncestors empties the lists of the head and of all snapshots, and returns once the store has that.
func (w *Writer) ForgetAncestors(ctx context.Context) error {
	forget := func(out *pack.Writer, _ *Root, table *pack.Ref) error {
		all, err := w.store.Snapshots(ctx, *table)
		if err != nil {
			return err
		}
		var changed []*Snapshot
		for _, s := range all {
			if len(s.Ancestors) > 0 {
				s.Ancestors, changed = nil, append(changed, &s)
			}
		}
		w.ReplaceAncestors(nil)
		return w.storeSnapshots(ctx, out, table, changed)
	}
	err := w.withCommitSlot(ctx, func() error {
		defer func() { w.nextAncestors = nil }()
		return w.commit(ctx, forget)
	})
	if err != nil {
		return err
	}
	return w.awaitHead(ctx)
}

// Lineage returns a Point with only the workspace's ID and its ancestors. Those stay as they are
// within Replace.
func (w *Writer) Lineage() Point {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return Point{Workspace: w.head.ID, Ancestors: w.head.Ancestors}
}

// ReplaceAncestors gives the new tree of a Replace other ancestors than the old one has. Only its
// build function may call it. What that tree may refer to holds for theirs too.
func (w *Writer) ReplaceAncestors(ancestors []Ancestor) {
	own := w.Lineage().Workspace
	w.nextAncestors = new(slices.DeleteFunc(slices.Clone(ancestors), func(a Ancestor) bool { return a.Workspace == own }))
}

// ReadAncestor is Read for an ancestor of what spec names.
func (s *Store) ReadAncestor(ctx context.Context, spec Spec, a Ancestor) (*Reader, error) {
	return s.read(ctx, func() (Point, error) {
		p, err := s.Resolve(ctx, spec)
		if err == nil && !slices.Contains(p.Ancestors, a) {
			err = fmt.Errorf("%s is %w, and has changed while it was read: try again", spec, ErrInUse)
		}
		if !a.InLog {
			p.Root, p.Log = a.Root, nil
		}
		return p, err
	})
}
