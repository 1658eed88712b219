// Package journal is the local log that makes a change survive the death of
// its process before the store has it.
//
// A journal is a directory of segments, each a run of checksummed records with
// consecutive numbers. It knows nothing of what a record says.
package journal

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/wire"
)

const (
	// A segment starts with magic and the version, and is named by the number of
	// its first record.
	magic         = "wsfsjnl"
	version       = 1
	segmentHeader = len(magic) + 1
	segmentSuffix = ".log"

	// A record starts with its checksum, its length and its number.
	recordHeader = 4 + 4 + 8

	// While syncs come within smallSync bytes of each other, up to maxPadding zeros are written
	// ahead of the records. Most syncs then change neither the file's size nor its blocks, which
	// spares the disk a second write.
	smallSync  = 64 << 10
	maxPadding = 512 << 10
)

// Position is where the payload of a record can be read until Trim removes it.
// After that, reads fail with os.ErrClosed.
type Position struct {
	File   *os.File
	Offset int64
}

type segment struct {
	file *os.File
	size int64         // of the file
	end  int64         // of its records
	last atomic.Uint64 // number of its last record
	disk diskState
}

// addSegment takes in a file of size bytes, which has the records after number after.
func (j *Journal) addSegment(f *os.File, size int64, after uint64) *segment {
	s := &segment{file: f, size: size, end: size, disk: diskState{synced: after}}
	s.last.Store(j.last)
	j.segments, j.size = append(j.segments, s), j.size+size
	return s
}

// Journal appends records. It is not safe for concurrent use, but reading from
// a Position is.
type Journal struct {
	dir      string
	seed     uint32
	segments []*segment
	sealed   bool // the next record starts a segment
	last     uint64
	size     int64
	buf      []byte

	unsynced   int64 // bytes appended since the last sync
	syncsOften bool  // that sync was a small one
}

// New returns an empty journal whose first record will be number after+1. Its
// directory appears with that record. Checksums depend on id, so that no bytes
// that users write can pass for a record.
func New(dir string, id uint64, after uint64) *Journal {
	return &Journal{dir: dir, seed: uint32(id ^ id>>32), sealed: true, last: after}
}

// Last returns the number of the newest record.
func (j *Journal) Last() uint64 { return j.last }

// Size returns the bytes that the journal takes on disk.
func (j *Journal) Size() int64 { return j.size }

// Append adds a record whose payload is head followed by tail. If it fails,
// the journal is as it was.
func (j *Journal) Append(head, tail []byte) (Position, error) {
	if j.sealed {
		if err := j.startSegment(); err != nil {
			return Position{}, writeError(err)
		}
	}
	s := j.segments[len(j.segments)-1]
	b := binary.BigEndian.AppendUint32(append(j.buf[:0], 0, 0, 0, 0), uint32(len(head)+len(tail)))
	b = append(binary.BigEndian.AppendUint64(b, j.last+1), head...)
	binary.BigEndian.PutUint32(b, wire.Checksum(wire.Checksum(j.seed, b[4:]), tail))
	const keptBuffer = 1 << 20
	if cap(b) <= keptBuffer {
		j.buf = b
	}
	if err := writeAt(s.file, b, tail, s.end); err != nil {
		// Replay also stops at a partial record, should this fail too.
		_ = s.file.Truncate(s.end)
		j.resize(s, s.end)
		return Position{}, writeError(err)
	}
	at := Position{s.file, s.end + recordHeader}
	n := int64(len(b) + len(tail))
	j.last++
	j.unsynced += n
	s.end += n
	s.last.Store(j.last)
	if s.end > s.size {
		j.resize(s, s.end)
		if j.syncsOften && j.unsynced <= smallSync {
			j.pad(s)
		}
	}
	return at, nil
}

func (j *Journal) resize(s *segment, size int64) {
	j.size += size - s.size
	s.size = size
}

var zeros [4 << 10]byte

// pad adds zeros to a segment, but no more than it has records. It writes them page by page, since
// the kernel would keep a larger write as one unit, and go through all of that at each sync.
func (j *Journal) pad(s *segment) {
	const page = int64(len(zeros))
	for goal := s.end + min(s.end, maxPadding); s.size < goal; {
		n, err := s.file.WriteAt(zeros[s.size%page:], s.size)
		j.resize(s, s.size+int64(n))
		if err != nil {
			return // the next record reports a full disk, if it does not fit
		}
	}
}

// ErrDiskFull reports that the journal's filesystem has no room for a record.
var ErrDiskFull = errcode.New(errcode.NoSpace, "the disk of the state directory is full")

func writeError(err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return fmt.Errorf("%w: %w", ErrDiskFull, err)
	}
	return fmt.Errorf("write to the journal: %w", err)
}

// writeAt writes head and tail, usually with one system call.
func writeAt(f *os.File, head, tail []byte, offset int64) error {
	n, err := unix.Pwritev(int(f.Fd()), [][]byte{head, tail}, offset)
	if err == nil && n == len(head)+len(tail) {
		return nil
	}
	_, err = f.WriteAt(slices.Concat(head, tail), offset)
	return err
}

func (j *Journal) startSegment() error {
	if err := os.MkdirAll(j.dir, 0o700); err != nil {
		return err
	}
	name := filepath.Join(j.dir, fmt.Sprintf("%016x%s", j.last+1, segmentSuffix))
	f, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if _, err := f.Write(append([]byte(magic), version)); err != nil {
		return errors.Join(err, f.Close(), os.Remove(name))
	}
	j.addSegment(f, int64(segmentHeader), j.last)
	j.sealed = false
	return nil
}

// Seal ends the current segment, so that Trim can later remove all records up
// to Last.
func (j *Journal) Seal() {
	// An empty segment stays current, since the next would have its name.
	if n := len(j.segments); n > 0 && j.segments[n-1].size > int64(segmentHeader) {
		j.sealed = true
	}
}

// Trim drops the sealed segments that hold no record after number through. It returns a
// function that removes their files, which can be slow, and may run at the same time as
// other calls.
func (j *Journal) Trim(through uint64) (remove func() error) {
	var dropped []*segment
	for len(j.segments) > 0 && j.segments[0].last.Load() <= through && (j.sealed || len(j.segments) > 1) {
		dropped = append(dropped, j.segments[0])
		j.size -= j.segments[0].size
		j.segments = j.segments[1:]
	}
	return func() (err error) {
		for _, s := range dropped {
			err = errors.Join(err, os.Remove(s.file.Name()), s.file.Close())
		}
		return err
	}
}

// Close closes the files and leaves them in place.
func (j *Journal) Close() (err error) {
	for _, s := range j.segments {
		err = errors.Join(err, s.file.Close())
	}
	j.segments, j.sealed = nil, true
	return err
}
