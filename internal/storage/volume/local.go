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

// removeEmptyDir removes a workspace's directory if nothing is in it. So a host keeps nothing of a
// workspace that it has closed, wherever that is removed later. If another process has the
// directory's lock, that one does it.
func (s *Store) removeEmptyDir(name string) {
	if lock, _ := lockDir(s.localDir(name)); lock != nil {
		unlockJournalList(lock)
	}
}

func unlockJournalList(lock *os.File) {
	_ = unix.Rmdir(lock.Name()) // fails unless it is empty
	(&localJournal{lock: lock}).unlock()
}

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
	// The last holder of the lock may have removed the directory.
	locked, _ := f.Stat()
	if there, _ := os.Stat(dir); !os.SameFile(locked, there) {
		return nil, f.Close()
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

// moveJournal gives a journal to another workspace.
func (s *Store) moveJournal(ctx context.Context, j *localJournal, name string) error {
	done, err := s.lockJournalList(ctx, name)
	if err != nil {
		return err
	}
	defer done()
	return os.Rename(j.dir, s.journalDir(name, j.id))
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
// time. Each would take the journals that the other has locked for live ones. It also keeps
// the workspace's directory from being removed. Correctness does not depend on this lock: after
// ten seconds the caller goes ahead, and the lease decides.
func (s *Store) lockJournalList(ctx context.Context, name string) (done func(), err error) {
	for start := time.Now(); time.Since(start) < 10*time.Second; {
		// MkdirAll reports ErrExist if another process makes and removes the directory meanwhile.
		if err := os.MkdirAll(s.localDir(name), 0o700); err != nil && !errors.Is(err, os.ErrExist) {
			return nil, fmt.Errorf("make the journal's directory: %w", err)
		}
		lock, err := lockDir(s.localDir(name))
		if err != nil {
			return nil, err
		}
		if lock != nil {
			return func() { unlockJournalList(lock) }, nil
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
