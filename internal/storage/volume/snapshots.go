package volume

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
)

// Kind says who made a snapshot, and why.
type Kind string

// The kinds of snapshot.
const (
	KindUser      Kind = "user"
	KindScheduled Kind = "scheduled"
	KindReplaced  Kind = "replaced" // what a restore, hydrate or merge replaced
	KindTakeover  Kind = "takeover" // where a replaced writer's journal starts
	KindPause     Kind = "pause"    // what a paused sandbox last saw
	KindJob       Kind = "job"      // the start or the end of a sandbox's job; listings leave it out
	KindCreated   Kind = "created"  // what a sandbox began with
)

// EmptySnapshot names the tree without files in every workspace. No table has it, and no user can form it.
const EmptySnapshot = internalPrefix + "empty"

const (
	maxLabels     = 64
	maxLabelBytes = 1024
)

// Snapshot is an entry of a workspace's snapshot table.
type Snapshot struct {
	Format   int               `json:"format"`
	Name     string            `json:"-"`
	Kind     Kind              `json:"kind"`
	Created  time.Time         `json:"created"`
	Labels   map[string]string `json:"labels,omitempty"`
	Root     Root              `json:"root"`
	Takeover *Takeover         `json:"takeover,omitempty"`
	// Seq and Ancestors are those of the head when the snapshot was taken.
	Seq       uint64     `json:"seq,omitempty"`
	Ancestors []Ancestor `json:"ancestors,omitempty"`
}

// GeneratedName returns a snapshot name that starts with prefix, sorts by time
// and is not in use.
func GeneratedName(prefix string) string {
	return prefix + "-" + time.Now().UTC().Format("20060102-150405") + "-" + NewToken().String()[:6]
}

func (s Snapshot) check() error {
	if len(s.Labels) > maxLabels {
		return fmt.Errorf("%w: a snapshot takes at most %d labels", ErrInvalid, maxLabels)
	}
	for key, value := range s.Labels {
		if key == "" || len(key)+len(value) > maxLabelBytes || !utf8.ValidString(key) || !utf8.ValidString(value) {
			return fmt.Errorf("%w: label %.60q: a label is UTF-8, has a key, and has at most %d bytes", ErrInvalid, key, maxLabelBytes)
		}
	}
	return checkStoredName("snapshot", s.Name)
}

// DecodeSnapshot reads an entry of a snapshot table.
func DecodeSnapshot(name, value string) (Snapshot, error) {
	s := Snapshot{Name: name}
	if err := DecodeVersioned([]byte(value), &s); err != nil {
		return s, fmt.Errorf("snapshot %s: %w", name, err)
	}
	return s, nil
}

// Snapshots returns the entries of a snapshot table, the oldest first.
func (s *Store) Snapshots(ctx context.Context, table pack.Ref) ([]Snapshot, error) {
	var all []Snapshot
	c := btree.Seek(ctx, s.nodes, table, "", btree.End)
	for ; c.Valid(); c.Next() {
		snapshot, err := DecodeSnapshot(c.Key(), c.Value())
		if err != nil {
			return nil, err
		}
		all = append(all, snapshot)
	}
	slices.SortStableFunc(all, func(a, b Snapshot) int { return a.Created.Compare(b.Created) })
	return all, c.Err()
}

func (s *Store) findSnapshot(ctx context.Context, table pack.Ref, spec Spec) (Snapshot, error) {
	if spec.Snapshot == EmptySnapshot {
		return Snapshot{Name: EmptySnapshot, Kind: KindCreated}, nil
	}
	value, ok, err := btree.Get(ctx, s.nodes, table, spec.Snapshot)
	if err != nil {
		return Snapshot{}, err
	}
	if !ok {
		return Snapshot{}, fmt.Errorf("snapshot %s: %w: `wsfs log %s` shows those that exist", spec, ErrNotFound, spec.Workspace)
	}
	return DecodeSnapshot(spec.Snapshot, value)
}

func (w *Writer) table() pack.Ref {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.head.Snapshots
}

// Snapshots returns the workspace's snapshots, the oldest first.
func (w *Writer) Snapshots(ctx context.Context) ([]Snapshot, error) {
	return w.store.Snapshots(ctx, w.table())
}

// FindSnapshot returns the snapshot of that name, or ErrNotFound.
func (w *Writer) FindSnapshot(ctx context.Context, name string) (Snapshot, error) {
	return w.store.findSnapshot(ctx, w.table(), Spec{w.name, name})
}

// Snapshot commits, and keeps the result under the name, kind and labels of s,
// with one PUT of the head. It returns the entry once the store has it. The
// first snapshot of a user or a pause that lacks a write comes with ErrWriteLost.
func (w *Writer) Snapshot(ctx context.Context, s Snapshot) (Snapshot, error) {
	if err := s.check(); err != nil {
		return s, err
	}
	err := w.editHead(ctx, func(out *pack.Writer, root *Root, table *pack.Ref) error {
		return w.addSnapshots(ctx, out, table, *root, &s)
	})
	if err == nil {
		err = w.reportLossInSnapshot(s)
	}
	return s, err
}

// KeepTree adds snapshots in one step, each of its own Root, which is pinned or borrowed. It replaces
// those of the same names.
func (w *Writer) KeepTree(ctx context.Context, snapshots ...Snapshot) error {
	if len(snapshots) == 0 {
		return nil
	}
	entries := make([]*Snapshot, len(snapshots))
	for i, s := range snapshots {
		if err := s.check(); err != nil {
			return err
		}
		entries[i] = &s
	}
	return w.editHead(ctx, func(out *pack.Writer, _ *Root, table *pack.Ref) error {
		return w.putSnapshots(ctx, out, table, entries...)
	})
}

// addSnapshots is putSnapshots for one tree, and names that must be new.
func (w *Writer) addSnapshots(ctx context.Context, out *pack.Writer, table *pack.Ref, root Root, entries ...*Snapshot) error {
	for _, s := range entries {
		if _, taken, err := btree.Get(ctx, w.store.nodes, *table, s.Name); err != nil {
			return err
		} else if taken {
			return fmt.Errorf("snapshot %s %w: choose another name, or remove it first", Spec{w.name, s.Name}, ErrExists)
		}
		s.Root = root
	}
	return w.putSnapshots(ctx, out, table, entries...)
}

// putSnapshots completes the entries and puts them in the table.
func (w *Writer) putSnapshots(ctx context.Context, out *pack.Writer, table *pack.Ref, entries ...*Snapshot) error {
	w.mu.Lock()
	w.head.admit(slices.ContainsFunc(entries, func(s *Snapshot) bool { return s.Root.Paged }))
	seq, ancestors := w.head.Seq, w.head.Ancestors
	w.mu.Unlock()
	for _, s := range entries {
		s.Seq, s.Ancestors = seq, ancestors
		s.Format, s.Kind, s.Created = FormatVersion, cmp.Or(s.Kind, KindUser), time.Now().UTC()
	}
	return w.storeSnapshots(ctx, out, table, entries)
}

// storeSnapshots puts entries in the table as they are.
func (w *Writer) storeSnapshots(ctx context.Context, out *pack.Writer, table *pack.Ref, entries []*Snapshot) (err error) {
	var changes []btree.Change
	for _, s := range entries {
		value, err := json.Marshal(s)
		if err != nil {
			return err
		}
		changes = append(changes, btree.Change{Key: s.Name, Value: string(value)})
	}
	*table, err = w.store.nodes.Apply(ctx, out, *table, sorted(changes))
	return err
}

func sorted(changes []btree.Change) []btree.Change {
	slices.SortFunc(changes, func(a, b btree.Change) int { return strings.Compare(a.Key, b.Key) })
	return slices.CompactFunc(changes, func(a, b btree.Change) bool { return a.Key == b.Key })
}

// RemoveSnapshots removes the snapshots that choose picks from all there are.
// No snapshot comes or goes between the choice and the removal.
func (w *Writer) RemoveSnapshots(ctx context.Context, choose func(all []Snapshot) (names []string, err error)) error {
	return w.editHead(ctx, func(out *pack.Writer, _ *Root, table *pack.Ref) error {
		all, err := w.store.Snapshots(ctx, *table)
		if err != nil {
			return err
		}
		names, err := choose(all)
		if err != nil {
			return err
		}
		changes := make([]btree.Change, len(names))
		for i, name := range names {
			changes[i] = btree.Change{Key: name, Delete: true}
		}
		*table, err = w.store.nodes.Apply(ctx, out, *table, sorted(changes))
		return err
	})
}

func takeoverName(journal Token) string { return "takeover-" + journal.String() }

// keepTakeovers turns the head's list of replaced writers into snapshots.
func (w *Writer) keepTakeovers(ctx context.Context) error {
	var entries []*Snapshot
	w.mu.RLock()
	for _, t := range w.head.Takeovers {
		entries = append(entries, &Snapshot{Name: takeoverName(t.Journal), Kind: KindTakeover, Takeover: &t})
	}
	w.mu.RUnlock()
	return w.editHead(ctx, func(out *pack.Writer, root *Root, table *pack.Ref) error {
		return w.addSnapshots(ctx, out, table, *root, entries...)
	})
}

// editHead commits with change, and waits for the store to have the result.
func (w *Writer) editHead(ctx context.Context, change headEdit) error {
	if err := w.withCommitSlot(ctx, func() error { return w.commit(ctx, change) }); err != nil {
		return err
	}
	return w.awaitHead(ctx)
}

// awaitHead waits until the head as it is now has been published.
func (w *Writer) awaitHead(ctx context.Context) error {
	w.mu.RLock()
	version := w.version
	w.mu.RUnlock()
	return w.awaitStore(ctx, func() bool { return w.published.version >= version })
}
