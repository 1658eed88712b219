package record

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"wsfs/internal/storage/objstore"
)

// A listing tells a tombstone by its size, because ETags mean nothing on some stores. Apart from
// its name, a tombstone with no notices has at least minTombstone bytes and less than minLive.
// No release has written another record below minLive. Anything shorter than a tombstone is
// damaged or newer, and is read, as is a tombstone that notices have made long.
const minTombstone, minLive = 100, 220

// isShortTombstone judges a record by the size that a listing gives. slot is the last part of its key.
func isShortTombstone(slot string, size int64) bool {
	size -= int64(len(slot))
	return minTombstone <= size && size < minLive
}

// encode returns the stored form of a record, which only for a tombstone can pass for one.
func (r *Record) encode() ([]byte, error) {
	data, err := json.Marshal(r)
	if short := minLive + len(r.Name) - len(data); r.State != Removed && short > 0 {
		data = append(data, bytes.Repeat([]byte{' '}, short)...)
	}
	return data, err
}

// Bury turns a record into its tombstone, which keeps the notices that no result has carried yet.
// reason says why a daemon has removed it by itself, and is otherwise empty.
func (r *Record) Bury(reason string) {
	all := r.Notices
	*r = Record{Name: r.Name}
	r.Enter(Removed)
	r.Reason = reason
	for _, n := range all {
		if !n.Reported {
			r.Notices = append(r.Notices, n)
		}
	}
}

// DropNotices takes the notices out of a tombstone, so that listings need not read it. It does
// nothing if the record has changed since it was read.
//
// It needs no claim. The tombstone keeps its writer, by which a claim that has read the longer one
// knows that the name is still free.
func (s *Store) DropNotices(ctx context.Context, r Record) error {
	if r.State != Removed || len(r.Notices) == 0 {
		return nil
	}
	r.Notices, r.Seq = nil, r.Seq+1
	data, err := r.encode()
	if err == nil {
		_, err = s.store.Objects().Put(ctx, s.key(s.slotOf(r.Name)), data, objstore.Condition{ETag: r.etag})
	}
	if err != nil && !errors.Is(err, objstore.ErrConflict) {
		return fmt.Errorf("shorten the record of the removed %s %s: %w", s.noun, r.Name, err)
	}
	return nil
}

// isSameTombstone reports whether two versions of a record differ at most by DropNotices.
func (r *Record) isSameTombstone(other Record) bool {
	return r.State == Removed && other.State == Removed && r.Writer == other.Writer
}
