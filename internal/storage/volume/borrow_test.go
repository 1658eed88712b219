package volume

import (
	"errors"
	"slices"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func openNamed(t *testing.T, s *Store, name string, opts Options) *Writer {
	opts.Create, opts.CommitInterval = true, time.Hour
	w, err := s.Open(t.Context(), name, opts)
	check(t, err)
	t.Cleanup(w.Abandon)
	return w
}

// put sets a key to a value that counts as its length in bytes.
func put(t *testing.T, vol Volume, key, value string) {
	check(t, vol.Update(t.Context(), func(tx *Tx) error {
		old, _ := tx.Get(key)
		tx.Usage.Bytes += int64(len(value) - len(old))
		tx.NewIno()
		tx.Put(key, value)
		return nil
	}))
}

func contents(t *testing.T, vol Volume) (text string) {
	check(t, vol.View(t.Context(), func(tx *Tx) error {
		text = ""
		tx.Scan("", "z", func(key, value string) bool { text += key + "=" + value + " "; return true })
		return nil
	}))
	return text
}

func expectStored(t *testing.T, s *Store, spec Spec, want string) {
	t.Helper()
	r, err := s.Read(t.Context(), spec)
	check(t, err)
	defer r.Close()
	if got := contents(t, r); got != want {
		t.Errorf("%s has %q, want %q", spec, got, want)
	}
}

func TestBorrowedTreeIsHeldAndCanBeKept(t *testing.T) {
	ctx, s := t.Context(), newHost(t, testenv.NewMemory())
	source, w := openNamed(t, s, "source", Options{}), open(t, s, Options{})
	put(t, source, "a", "1")
	put(t, source, "b", "2")
	check(t, source.Sync(ctx))
	if _, _, err := w.Borrow(ctx, Spec{Workspace: "source"}); !errors.Is(err, ErrInUse) {
		t.Fatalf("a source with a log: %v", err)
	}
	check(t, source.Close(ctx))
	root, release, err := w.Borrow(ctx, Spec{Workspace: "source"})
	check(t, err)
	h, err := s.ReadHead(ctx, "w")
	if check(t, err); h.Format != NewestHead || !slices.Contains(h.Lease.Pinned, root.Ref) || h.NextIno < source.nextIno.Load() {
		t.Errorf("the borrower's head: %+v", h)
	}

	put(t, w, "own", "3")
	_, err = w.Snapshot(ctx, Snapshot{Name: "kept"})
	check(t, errors.Join(err, w.KeepTree(ctx, Snapshot{Name: "kept", Root: root})))
	check(t, w.Replace(ctx, &Snapshot{Name: "given", Root: root}, func(old Root) (Root, error) { return old, nil }))
	check(t, w.Replace(ctx, &Snapshot{Name: "replaced"}, func(Root) (Root, error) { return root, nil }))
	release()
	check(t, w.Sync(ctx))
	for name, want := range map[string]string{"": "a=1 b=2 ", "kept": "a=1 b=2 ", "given": "a=1 b=2 ", "replaced": "own=3 "} {
		expectStored(t, s, Spec{"w", name}, want)
	}
}

func TestRepeatKeepsOtherChangesAndRefusesAConflict(t *testing.T) {
	ctx, w := t.Context(), open(t, newHost(t, testenv.NewMemory()), Options{})
	edit := func(from Root, change func(*Draft) error) (Root, error) {
		d := w.NewDraft(ctx, from)
		defer d.Close()
		if err := change(d); err != nil {
			return from, err
		}
		return d.Root()
	}
	with := func(from Root, key, value string) Root {
		root, err := edit(from, func(d *Draft) error { put(t, d, key, value); return nil })
		check(t, err)
		return root
	}
	base := with(with(Root{}, "a", "1"), "gone", "")
	edited, err := edit(with(base, "a", "11"), func(d *Draft) error {
		return d.Update(ctx, func(tx *Tx) error { tx.Delete("gone"); return nil })
	})
	check(t, err)
	repeat := func(d *Draft) error { return d.Repeat(base, edited) }
	merged, err := edit(with(base, "b", "222"), repeat)
	check(t, err)
	if got := contents(t, w.store.AtRoot(merged)); got != "a=11 b=222 " || merged.Bytes != 5 {
		t.Errorf("%q, %+v", got, merged.Usage)
	}
	if _, err := edit(with(base, "a", "other"), repeat); !errors.Is(err, ErrInUse) {
		t.Errorf("a key that both have changed: %v", err)
	}
}

func TestRankDecidesWhoReplacesWhom(t *testing.T) {
	for name, c := range map[string]struct {
		rank              uint64
		expired, sameHost bool
		replaces          bool
	}{
		"higher":                     {rank: 6, replaces: true},
		"equal":                      {rank: 5, replaces: true},
		"lower":                      {rank: 4},
		"none":                       {},
		"lower, after the lease":     {rank: 4, expired: true},
		"none, after the lease":      {expired: true, replaces: true},
		"higher, beside a local one": {rank: 6, sameHost: true},
	} {
		objects := testenv.NewMemory()
		s := newHost(t, objects)
		w := open(t, s, Options{Rank: 5, Lease: time.Hour})
		if c.expired {
			w.Abandon()
			h, err := s.ReadHead(t.Context(), "w")
			check(t, err)
			h.Lease.Expires = time.Now().Add(-time.Second)
			_, err = s.putHead(t.Context(), h)
			check(t, err)
		}
		if !c.sameHost {
			s = newHost(t, objects)
		}
		next, err := s.Open(t.Context(), "w", Options{Rank: c.rank})
		if _, busy := errors.AsType[*BusyError](err); busy == c.replaces || !busy && err != nil {
			t.Errorf("%s: %v", name, err)
		}
		if err == nil {
			next.Abandon()
		}
	}
}

// replacedWriter leaves a journal with a change that the store lacks. It returns its host, and the
// writer that has taken over.
func replacedWriter(t *testing.T, objects objstore.Store, name string) (*Store, *Writer) {
	s := newHost(t, objects)
	w := openNamed(t, s, name, Options{})
	put(t, w, "late", "1")
	w.Abandon()
	return s, openNamed(t, newHost(t, objects), name, Options{TakeOver: true})
}

func TestRecoveryOfAnInternalWorkspaceStaysInternalUnlessItHasUsersFiles(t *testing.T) {
	for name, internal := range map[string]bool{InternalName("vm", "x"): true, InternalName(PrivatePurpose, "x"): false} {
		s, _ := replacedWriter(t, testenv.NewMemory(), name)
		made, err := s.recoverOthers(t.Context(), name, Options{})
		if check(t, err); len(made) != 1 || IsInternal(made[0]) != internal {
			t.Fatalf("%s was recovered as %q", name, made)
		}
		expectStored(t, s, Spec{Workspace: made[0]}, "late=1 ")
		if listed, err := s.RecoveryNames(t.Context(), name); internal && !slices.Equal(listed, made) {
			t.Errorf("%s has the recoveries %q, %v", name, listed, err)
		}
	}
}

func TestJournalWithoutItsWorkspaceIsKeptOnlyIfItHasUsersFiles(t *testing.T) {
	for name, kept := range map[string]int{InternalName("vm", "x"): 0, InternalName(PrivatePurpose, "x"): 1, "w": 1} {
		s, successor := replacedWriter(t, testenv.NewMemory(), name)
		check(t, errors.Join(successor.Delete(t.Context()), s.Replay(t.Context(), name)))
		if stranded := s.Stranded(); len(stranded) != kept || s.HasDeadJournal(t.Context(), name) {
			t.Errorf("%s has left %q", name, stranded)
		}
	}
}
