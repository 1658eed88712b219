// Package objstore is the object store beneath everything durable: one small
// interface, implemented on an S3 bucket and on a local directory.
//
// Keys are slash-separated, relative to the store's prefix, and never built
// from users' file names.
package objstore

import (
	"context"
	"errors"
	"time"

	"wsfs/internal/base/errcode"
)

var (
	// ErrNotFound reports that a key names no object.
	ErrNotFound = errors.New("no such object")

	// ErrConflict reports that the condition of a Put did not hold. A Put whose
	// reply was lost conflicts with itself when it is retried, so a caller must
	// read the object before concluding that somebody else wrote it.
	ErrConflict = errcode.New(errcode.Conflict, "the object was changed by someone else")
)

// Info describes one version of an object.
type Info struct {
	Key      string
	Size     int64 // of the whole object, also after a ranged read
	ETag     string
	Modified time.Time
}

// Range selects part of an object. The zero Range is the whole object.
type Range struct {
	Offset int64 // a negative value selects the last -Offset bytes
	Length int64 // zero reads to the end
	// Into lets Get return its bytes there, if they fit. A store may return others all the same, and
	// does not touch Into after the call.
	Into []byte
}

// Condition makes a Put conditional. The zero Condition always holds.
type Condition struct {
	Absent bool   // the key must name no object
	ETag   string // the object must have this ETag
}

// Store holds objects. Its methods are safe for concurrent use.
type Store interface {
	// Get returns the bytes of r that the object has, and its Info from the same
	// reply. A range that reaches past the end is cut, possibly to nothing. A
	// reply that was cut short in transit is an error.
	Get(ctx context.Context, key string, r Range) ([]byte, Info, error)

	// Put stores data atomically and durably, and returns the new ETag. It keeps
	// no reference to data. After an error other than ErrConflict the Put may or
	// may not have been applied.
	Put(ctx context.Context, key string, data []byte, c Condition) (etag string, err error)

	// List returns every object whose key starts with prefix, at any depth and
	// in key order, or an error: never a partial listing.
	List(ctx context.Context, prefix string) ([]Info, error)

	// Delete removes an object. A missing object is no error.
	Delete(ctx context.Context, key string) error
}

// buffer returns the memory for a Get's bytes.
func (r Range) buffer(length int64) []byte {
	if r.Into != nil && length <= int64(len(r.Into)) {
		return r.Into[:length]
	}
	return make([]byte, length)
}
