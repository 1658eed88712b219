package journal

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/errcode"
)

// When Linux fails to write a page, it tells only one caller, and treats the page as written. The
// page reads right until it is evicted, and then has whatever the disk has. So a segment that has
// failed once never counts as synced again, and what was read from it must be verified.

// failedMode marks the file of such a segment, for the process that replays it.
const failedMode os.FileMode = 0o400

// ErrDropped reports records that can no longer be read as they were written.
var ErrDropped = errcode.New(errcode.Damaged, "the disk of the state directory has lost a part of the journal")

// diskState is what is known of a segment on the disk.
type diskState struct {
	mu      sync.Mutex // held through each call that may be told of a failure; guards the fields below
	synced  uint64     // number of the last record that is there
	named   bool       // its directory entry is there
	failure error
}

// Syncer returns a function that syncs every record so far to the disk, and may run at the same
// time as other calls. Once one has failed, all do until Trim has dropped the segment at fault.
func (j *Journal) Syncer() func() error {
	j.syncsOften, j.unsynced = j.unsynced <= smallSync, 0
	segments, through := slices.Clone(j.segments), j.last
	return func() error {
		for _, s := range segments {
			if err := s.sync(through); err != nil {
				return err
			}
		}
		return nil
	}
}

// sync does nothing if the sync that it had to wait for has covered record number through.
func (s *segment) sync(through uint64) error {
	s.disk.mu.Lock()
	defer s.disk.mu.Unlock()
	last := s.last.Load()
	if s.disk.failure != nil || s.disk.synced >= min(through, last) {
		return s.disk.failure
	}
	err := s.call("fdatasync", unix.Fdatasync)
	if dir := filepath.Dir(s.file.Name()); err == nil && !s.disk.named {
		workspace := filepath.Dir(dir) // which is as new as its first journal
		err = errors.Join(syncDir(dir), syncDir(workspace), syncDir(filepath.Dir(workspace)))
	}
	if err != nil {
		s.fail(err)
		return err
	}
	s.disk.synced, s.disk.named = last, true
	return nil
}

// fail notes a failure. The caller holds s.disk.mu.
func (s *segment) fail(err error) {
	s.disk.failure = err
	_ = os.Chmod(s.file.Name(), failedMode) // a disk that refuses this takes no later record either
}

// call makes a system call on the segment, unless that has been closed. One that was trimmed is in
// the store.
func (s *segment) call(name string, call func(fd int) error) error {
	raw, err := s.file.SyscallConn()
	if err != nil {
		return err
	}
	_ = raw.Control(func(fd uintptr) { // fails only if the file is closed
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			err = call(int(fd))
		}
	})
	return os.NewSyscallError(name, err)
}

func syncDir(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// Verifier returns a function that fails with ErrDropped if earlier reads of the records in
// (after, through] may have given wrong bytes. Those records must be sealed, and not yet trimmed.
// The function may run at the same time as other calls. It reads only the segments that have failed.
func (j *Journal) Verifier(after, through uint64) func() error {
	segments := slices.DeleteFunc(slices.Clone(j.segments), func(s *segment) bool {
		return s.last.Load() <= after || s.last.Load() > through || s.end == int64(segmentHeader)
	})
	return func() error {
		for _, s := range segments {
			if err := s.verify(j.seed); err != nil {
				return err
			}
		}
		return nil
	}
}

func (s *segment) verify(seed uint32) error {
	failure := s.failure()
	if failure == nil {
		return nil
	}
	var whole uint64
	err := scan(bufio.NewReader(io.NewSectionReader(s.file, 0, s.end)), s.end, seed, func(number uint64, _ []byte, _ int64) error {
		whole = number
		return nil
	})
	if err == nil && whole < s.last.Load() {
		err = fmt.Errorf("%w (%s: %w)", ErrDropped, s.file.Name(), failure)
	}
	return err
}

// failure returns the segment's failure, even if only the kernel's own writing has met it.
func (s *segment) failure() error {
	s.disk.mu.Lock()
	defer s.disk.mu.Unlock()
	// For a range that has no pages, this call only collects the error.
	const pastTheEnd = 1 << 40
	err := s.call("sync_file_range", func(fd int) error {
		return unix.SyncFileRange(fd, pastTheEnd, 1, unix.SYNC_FILE_RANGE_WAIT_BEFORE)
	})
	if forbidden := errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EPERM); err != nil && !forbidden {
		s.fail(err)
	}
	return s.disk.failure
}
