package objstore

import (
	"errors"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// The limits of MinIO, which are the tightest among the implementations.
const (
	maxKeyLen     = 1024
	maxSegmentLen = 255
)

// CheckKey returns ErrInvalidKey unless every implementation can store key.
func CheckKey(key string) error {
	if len(key) > maxKeyLen || !utf8.ValidString(key) || strings.ContainsFunc(key, unicode.IsControl) {
		return fmt.Errorf("%w: it must be at most %d bytes of UTF-8 without control characters", ErrInvalidKey, maxKeyLen)
	}
	for segment := range strings.SplitSeq(key, "/") {
		bare := strings.TrimSpace(segment)
		if bare == "" || bare == "." || bare == ".." || len(segment) > maxSegmentLen {
			return fmt.Errorf(`%w: each part between slashes must have 1 to %d bytes and not be "." or ".."`, ErrInvalidKey, maxSegmentLen)
		}
		if strings.HasPrefix(segment, tempPrefix) {
			return fmt.Errorf("%w: names that start with %q are reserved", ErrInvalidKey, tempPrefix)
		}
	}
	return nil
}

// checkPrefix accepts a listing prefix whose complete segments form a key.
func checkPrefix(prefix string) error {
	if i := strings.LastIndexByte(prefix, '/'); i >= 0 {
		return CheckKey(prefix[:i])
	}
	return nil
}

func checkGet(key string, r Range) error {
	if r.Length < 0 {
		return errors.New("negative length in range")
	}
	return CheckKey(key)
}

func checkPut(key string, c Condition) error {
	if c.Absent && c.ETag != "" {
		return errors.New("a condition cannot ask for both absence and an ETag")
	}
	return CheckKey(key)
}

// Bounds returns the half-open interval that r selects in size bytes.
func (r Range) Bounds(size int64) (start, end int64) {
	start = min(r.Offset, size)
	if r.Offset < 0 {
		start = max(size+r.Offset, 0)
	}
	if r.Length > 0 && r.Length < size-start {
		return start, start + r.Length
	}
	return start, size
}

// Holds reports whether c is met by the object with the given ETag. An empty
// ETag stands for no object.
func (c Condition) Holds(etag string) bool {
	if c.Absent && etag != "" {
		return false
	}
	return c.ETag == "" || c.ETag == etag
}
