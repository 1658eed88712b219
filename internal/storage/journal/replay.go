package journal

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"wsfs/internal/storage/wire"
)

// StrandedPrefix starts the name of what was set aside because it cannot be replayed.
const StrandedPrefix = "stranded-"

// Segments returns the files in a journal's directory that may hold records. The
// journal may be in use.
func Segments(dir string) (paths []string, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	for _, e := range entries {
		info, err := e.Info()
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
		if err == nil && strings.HasSuffix(e.Name(), segmentSuffix) && info.Size() > int64(segmentHeader) {
			paths = append(paths, filepath.Join(dir, e.Name()))
		}
	}
	return paths, nil
}

// Open calls apply for each record after number after, in order, and returns
// the journal ready for more. The payload is valid only during the call.
//
// The records end at the first that is torn or missing. Segments that lie
// beyond such a gap cannot be applied; they are moved beside the journal's
// directory and returned as stranded.
func Open(dir string, id, after uint64, apply func(payload []byte, at Position) error) (j *Journal, stranded []string, err error) {
	j = New(dir, id, after)
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, nil, err
	}
	for _, e := range entries {
		if !strings.HasSuffix(e.Name(), segmentSuffix) {
			continue
		}
		name := filepath.Join(dir, e.Name())
		gap, err := j.replay(name, apply)
		if gap && err == nil {
			aside := filepath.Join(filepath.Dir(dir), StrandedPrefix+filepath.Base(dir)+"-"+e.Name())
			stranded, err = append(stranded, aside), os.Rename(name, aside)
		}
		if err != nil {
			return nil, nil, errors.Join(fmt.Errorf("replay %s: %w", name, err), j.Close())
		}
	}
	return j, stranded, nil
}

// replay applies one segment. It keeps the segment if that had new records, and
// removes it if it has only old ones or none.
func (j *Journal) replay(name string, apply func([]byte, Position) error) (gap bool, err error) {
	f, err := os.Open(name)
	if err != nil {
		return false, err
	}
	info, err := f.Stat()
	if err != nil {
		return false, errors.Join(err, f.Close())
	}
	before := j.last
	err = scan(bufio.NewReader(f), info.Size(), j.seed, func(number uint64, payload []byte, offset int64) error {
		gap = gap || number > j.last+1
		if gap || number <= j.last {
			return nil
		}
		j.last = number
		return apply(payload, Position{f, offset})
	})
	switch {
	case err == nil && j.last > before:
		if s := j.addSegment(f, info.Size(), before); info.Mode() == failedMode {
			s.disk.failure = errors.New("the disk failed to write it for an earlier process")
		}
		return false, nil
	case err == nil && !gap:
		err = os.Remove(name)
	}
	return gap, errors.Join(err, f.Close())
}

// scan calls fn for each whole record at the start of a segment of size bytes.
func scan(r io.Reader, size int64, seed uint32, fn func(number uint64, payload []byte, offset int64) error) error {
	if size < int64(segmentHeader) {
		return nil
	}
	var header [recordHeader]byte
	if _, err := io.ReadFull(r, header[:segmentHeader]); err != nil {
		return err
	}
	if v := header[len(magic)]; string(header[:len(magic)]) == magic && v > version {
		return fmt.Errorf("the journal has format version %d: %w: upgrade this one", v, wire.ErrVersion)
	}
	var payload []byte
	for offset := int64(segmentHeader) + recordHeader; offset <= size; offset += int64(len(payload)) + recordHeader {
		if _, err := io.ReadFull(r, header[:]); err != nil {
			return err
		}
		length := int64(binary.BigEndian.Uint32(header[4:]))
		if length > size-offset {
			return nil
		}
		payload = append(payload[:0], make([]byte, length)...)
		if _, err := io.ReadFull(r, payload); err != nil {
			return err
		}
		if wire.Checksum(wire.Checksum(seed, header[4:]), payload) != binary.BigEndian.Uint32(header[:]) {
			return nil
		}
		if err := fn(binary.BigEndian.Uint64(header[8:]), payload, offset); err != nil {
			return err
		}
	}
	return nil
}
