package volume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/journal"
)

const journalPrefix = "journal-"

// localJournal is a journal's directory, locked by this process. A journal that
// nobody has locked belongs to a dead writer.
type localJournal struct {
	id   Token
	dir  string
	lock *os.File
}

func (s *Store) journalDir(name string, id Token) string {
	return filepath.Join(s.localDir(name), journalPrefix+id.String())
}

// removeLocalDir tidies up after a workspace that is deleted, unless it still has journals here.
func (s *Store) removeLocalDir(name string) { _ = os.Remove(s.localDir(name)) }

// lockDir returns nil and no error if the directory is locked or gone.
func lockDir(dir string) (*os.File, error) {
	f, err := os.Open(dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = nil
		}
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func (s *Store) newJournal(name string) (*localJournal, error) {
	j := &localJournal{id: NewToken()}
	j.dir = s.journalDir(name, j.id)
	err := os.MkdirAll(j.dir, 0o700)
	if err == nil {
		j.lock, err = lockDir(j.dir)
	}
	if err == nil && j.lock == nil {
		err = errors.New("another process took it")
	}
	if err != nil {
		return nil, fmt.Errorf("make the journal %s: %w", j.dir, err)
	}
	return j, nil
}

// unlock may be called again, though not at the same time.
func (j *localJournal) unlock() {
	// A child that is between fork and exec shares the lock, so closing the
	// descriptor is not enough.
	_ = unix.Flock(int(j.lock.Fd()), unix.LOCK_UN)
	_ = j.lock.Close()
}

// localJournals are the journals of one workspace on this host.
type localJournals struct {
	dead  map[Token]*localJournal // now locked by this process
	alive map[Token]bool
}

func (s *Store) findJournals(name string) (localJournals, error) {
	found := localJournals{map[Token]*localJournal{}, map[Token]bool{}}
	entries, err := os.ReadDir(s.localDir(name))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return found, err
	}
	for _, e := range entries {
		var id Token
		if text, ok := strings.CutPrefix(e.Name(), journalPrefix); !ok || id.UnmarshalText([]byte(text)) != nil {
			continue
		}
		dir := s.journalDir(name, id)
		switch lock, err := lockDir(dir); {
		case err != nil:
			found.unlock()
			return found, err
		case lock == nil:
			found.alive[id] = true
		default:
			found.dead[id] = &localJournal{id, dir, lock}
		}
	}
	return found, nil
}

func (l localJournals) unlock() {
	for _, j := range l.dead {
		j.unlock()
	}
}

// UnstoredFiles returns the files of the workspace's current journal, if that is on
// this host. Each is removed once the store has all of its changes. With no journal
// files here, it costs no request.
func (s *Store) UnstoredFiles(ctx context.Context, name string) ([]string, error) {
	if checkStoredName("workspace", name) != nil {
		return nil, nil
	}
	entries, err := os.ReadDir(s.localDir(name))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	files := map[string][]string{} // by journal
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), journalPrefix) {
			continue
		}
		dir := filepath.Join(s.localDir(name), e.Name())
		segments, err := journal.Segments(dir)
		if err != nil {
			return nil, err
		}
		if len(segments) > 0 {
			files[dir] = segments
		}
	}
	if len(files) == 0 {
		return nil, nil
	}
	h, err := s.readStoredHead(ctx, name)
	if err != nil {
		return nil, err
	}
	return files[s.journalDir(name, h.Journal)], nil
}

// lockJournalList keeps local processes from examining a workspace's journals at the same
// time. Each would take the journals that the other has locked for live ones. Correctness
// does not depend on this lock: after ten seconds the caller goes ahead, and the lease
// decides.
func (s *Store) lockJournalList(ctx context.Context, name string) (done func(), err error) {
	for start := time.Now(); time.Since(start) < 10*time.Second; {
		if err := os.MkdirAll(s.localDir(name), 0o700); err != nil {
			return nil, fmt.Errorf("make the journal's directory: %w", err)
		}
		lock, err := lockDir(s.localDir(name))
		if err != nil {
			return nil, err
		}
		if lock != nil {
			return (&localJournal{lock: lock}).unlock, nil
		}
		if err := sleep(ctx, 5*time.Millisecond); err != nil {
			return nil, err
		}
	}
	return func() {}, nil
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
