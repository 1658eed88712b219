package volume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"wsfs/internal/storage/journal"
)

// Replay stores what dead local writers of a workspace left in their journals. If there
// is no such journal, it costs no request. It skips a journal whose lease is still
// running under another name for this host.
func (s *Store) Replay(ctx context.Context, name string) error {
	if checkStoredName("workspace", name) != nil || !s.HasDeadJournal(ctx, name) {
		return nil
	}
	h, err := s.ReadHead(ctx, name)
	if err != nil {
		return err
	}
	// A writer on another host whose lease has run out may only be late. Journals that it has
	// replaced go to recovery workspaces, which is no reason to replace it in turn.
	if _, err := os.Stat(s.journalDir(name, h.Journal)); h.Lease != nil && errors.Is(err, os.ErrNotExist) {
		_, err := s.recoverOthers(ctx, name, Options{})
		return err
	}
	w, err := s.Open(ctx, name, Options{Purpose: "journal replay", KeepsTree: true})
	var busy *BusyError
	if errors.As(err, &busy) || errors.Is(err, ErrNotFound) {
		_, err := s.recoverOthers(ctx, name, Options{})
		return err
	} else if err != nil {
		return err
	}
	return w.Close(ctx)
}

// ReplayAll is Replay for every workspace of the namespace.
func (s *Store) ReplayAll(ctx context.Context) (err error) {
	for _, name := range s.LocalNames() {
		err = errors.Join(err, s.Replay(ctx, name))
	}
	return err
}

// LocalNames returns the workspaces that may have a journal on this host.
func (s *Store) LocalNames() (names []string) {
	entries, _ := os.ReadDir(s.localDir(""))
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

// Stranded returns the journals, and parts of journals, that this host has set
// aside in the namespace because they cannot be replayed.
func (s *Store) Stranded() (paths []string) {
	workspaces, _ := os.ReadDir(s.localDir(""))
	for _, w := range workspaces {
		entries, _ := os.ReadDir(s.localDir(w.Name()))
		for _, e := range entries {
			if strings.HasPrefix(e.Name(), journal.StrandedPrefix) {
				paths = append(paths, filepath.Join(s.localDir(w.Name()), e.Name()))
			}
		}
	}
	return paths
}

// HasDeadJournal reports whether Replay has, or may have, something left to store.
func (s *Store) HasDeadJournal(ctx context.Context, name string) bool {
	if entries, err := os.ReadDir(s.localDir(name)); len(entries) == 0 {
		if err == nil {
			s.removeEmptyDir(name) // a crash or the last release has left it
		}
		return false
	}
	found, err := s.deadJournals(ctx, name)
	found.unlock()
	return err != nil || len(found.dead) > 0
}

func (s *Store) deadJournals(ctx context.Context, name string) (localJournals, error) {
	done, err := s.lockJournalList(ctx, name)
	if err != nil {
		return localJournals{}, err
	}
	defer done()
	return s.findJournals(name)
}

// recoverOthers recovers the dead writers' journals that the head no longer names, and
// returns the recovery workspaces that it has made.
func (s *Store) recoverOthers(ctx context.Context, name string, opts Options) (made []string, _ error) {
	found, err := s.deadJournals(ctx, name)
	if err != nil {
		return nil, err
	}
	defer s.removeEmptyDir(name)
	defer found.unlock()
	for _, j := range found.dead {
		target, err := s.recoverJournal(ctx, name, j, opts)
		if err != nil {
			return made, fmt.Errorf("recover the journal in %s: %w", j.dir, err)
		}
		if target != "" {
			made = append(made, target)
		}
	}
	return made, nil
}

// Recovered names the recovery workspaces that Open has made, of writes that an earlier writer
// on this host had not stored when another took over.
func (w *Writer) Recovered() []string { return w.recovered }

const recoveredInfix = "-recovered-"

// RecoveryName names the workspace that gets the changes in the journal of a replaced writer.
func RecoveryName(workspace string, journalID Token) string {
	suffix := recoveredInfix + journalID.String()[:8]
	if !HasUsersFiles(workspace) {
		return workspace + suffix
	}
	visible := strings.TrimPrefix(workspace, internalPrefix) // users must be able to reach it
	return visible[:min(len(visible), maxName-len(suffix))] + suffix
}

// RecoveryNames is HeadNames for the recovery workspaces of one that has no users' files.
func (s *Store) RecoveryNames(ctx context.Context, workspace string) ([]string, error) {
	return s.namesStarting(ctx, workspace+recoveredInfix)
}

// recoverJournal replays the journal of a replaced writer into a workspace of
// its own, and returns the name of that, if the journal had anything to add.
// It can be cut short at any point and run again.
func (s *Store) recoverJournal(ctx context.Context, name string, j *localJournal, opts Options) (string, error) {
	if files, err := os.ReadDir(j.dir); err != nil || len(files) == 0 {
		return "", os.RemoveAll(j.dir)
	}
	_, takeover, err := s.findTakeover(ctx, name, j.id)
	if errors.Is(err, errStillCurrent) {
		return "", nil
	}
	if errors.Is(err, ErrNotFound) && !HasUsersFiles(name) {
		return "", os.RemoveAll(j.dir) // its owner keeps the takeover snapshots that it wants
	} else if errors.Is(err, ErrNotFound) {
		aside := filepath.Join(filepath.Dir(j.dir), journal.StrandedPrefix+filepath.Base(j.dir))
		s.Log().Error("a journal cannot be replayed, since its workspace or takeover snapshot was removed", "workspace", name, "kept_in", aside)
		return "", os.Rename(j.dir, aside)
	} else if err != nil {
		return "", err
	}
	records, _, err := journal.Open(j.dir, uint64(j.id), takeover.Applied, func([]byte, journal.Position) error { return nil })
	if err != nil {
		return "", err
	}
	if err := records.Close(); err != nil || records.Last() == takeover.Applied {
		return "", errors.Join(err, os.RemoveAll(j.dir))
	}

	target := RecoveryName(name, j.id)
	source := func() (Point, error) {
		p, _, err := s.findTakeover(ctx, name, j.id)
		return p, err
	}
	err = s.fork(ctx, target, false, source, func(h *Head) {
		// The new workspace looks as if its writer had just died and left this journal.
		h.Origin, h.Recovered, h.Journal, h.Applied = name, true, j.id, takeover.Applied
		h.Lease = &Lease{Holder: thisProcess("recovery"), Expires: time.Now().Add(DefaultLease).UTC()}
	})
	if err != nil && !errors.Is(err, ErrExists) {
		return "", err
	}
	if err := s.moveJournal(ctx, j, target); err != nil {
		return "", err
	}
	j.unlock()
	w, err := s.Open(ctx, target, Options{Purpose: "recovery", KeepsTree: true, SyncTimeout: opts.SyncTimeout})
	if err == nil {
		err = w.Close(ctx)
	}
	if busy := new(BusyError); err != nil && !errors.As(err, &busy) {
		return "", fmt.Errorf("fill workspace %s: %w", target, err)
	}
	s.Log().Warn("changes of a replaced writer are in a recovery workspace", "workspace", name, "recovery", target)
	return target, nil
}

var errStillCurrent = errors.New("the journal is the workspace's current one")

// findTakeover returns the state at which the writer of a journal was replaced.
func (s *Store) findTakeover(ctx context.Context, name string, id Token) (p Point, t Takeover, err error) {
	err = untilHeadHolds(func() error {
		p, t, err = s.findTakeoverOnce(ctx, name, id)
		return err
	})
	return p, t, err
}

func (s *Store) findTakeoverOnce(ctx context.Context, name string, id Token) (Point, Takeover, error) {
	h, err := s.readStoredHead(ctx, name)
	if err != nil {
		return Point{}, Takeover{}, err
	}
	if h.State != Live {
		return Point{}, Takeover{}, notFound(name)
	}
	if h.Journal == id {
		return Point{}, Takeover{}, errStillCurrent
	}
	for _, t := range h.Takeovers {
		if t.Journal == id {
			p, err := s.pointOf(ctx, h)
			return p, t, err
		}
	}
	snapshot, err := s.findSnapshot(ctx, h.Snapshots, Spec{name, takeoverName(id)})
	if err != nil {
		return Point{}, Takeover{}, err
	}
	if snapshot.Takeover == nil {
		return Point{}, Takeover{}, ErrNotFound
	}
	return h.pointAt(snapshot), *snapshot.Takeover, nil
}

// HasJournal reports whether this host still has a journal of a workspace, in use or not.
func (s *Store) HasJournal(name string, id Token) bool {
	_, err := os.Stat(s.journalDir(name, id))
	return !errors.Is(err, os.ErrNotExist)
}
