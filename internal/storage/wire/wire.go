// Package wire reads and writes the integers and strings that the binary
// formats are made of.
package wire

import (
	"encoding/binary"
	"errors"
	"hash/crc32"

	"wsfs/internal/base/errcode"
)

// ErrMalformed reports bytes that are not what the format says.
var ErrMalformed = errors.New("malformed data")

// ErrVersion reports a format that this program does not know yet.
var ErrVersion = errcode.New(errcode.NewerFormat, "written by a newer wsfs")

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Checksum continues the CRC-32C sum over data.
func Checksum(sum uint32, data []byte) uint32 {
	return crc32.Update(sum, castagnoli, data)
}

// AppendBytes appends s after its length.
func AppendBytes[T string | []byte](dst []byte, s T) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(s))), s...)
}

// Reader consumes fields from the front of its input without copying. Once a
// field is cut short, it and all later ones read as zero and Err reports it.
type Reader[T string | []byte] struct {
	rest   T
	failed bool
}

// NewReader returns a Reader of data.
func NewReader[T string | []byte](data T) Reader[T] { return Reader[T]{rest: data} }

// Len returns the number of unread bytes.
func (r *Reader[T]) Len() int { return len(r.rest) }

// Err returns ErrMalformed if any field could not be read.
func (r *Reader[T]) Err() error {
	if r.failed {
		return ErrMalformed
	}
	return nil
}

func (r *Reader[T]) fail() {
	r.failed, r.rest = true, r.rest[:0]
}

// Uint reads an unsigned varint.
func (r *Reader[T]) Uint() uint64 {
	var v uint64
	for i := 0; i < len(r.rest) && i < binary.MaxVarintLen64; i++ {
		b := r.rest[i]
		v |= uint64(b&0x7f) << (7 * i)
		if b < 0x80 {
			r.rest = r.rest[i+1:]
			return v
		}
	}
	r.fail()
	return 0
}

// Int reads a zig-zag varint.
func (r *Reader[T]) Int() int64 {
	u := r.Uint()
	return int64(u>>1) ^ -int64(u&1)
}

// Fixed reads a big-endian integer of size bytes.
func (r *Reader[T]) Fixed(size int) uint64 {
	var v uint64
	b := r.Take(uint64(size))
	for i := range len(b) {
		v = v<<8 | uint64(b[i])
	}
	return v
}

// Take reads n bytes.
func (r *Reader[T]) Take(n uint64) T {
	if n > uint64(len(r.rest)) {
		r.fail()
		return r.rest
	}
	b := r.rest[:n]
	r.rest = r.rest[n:]
	return b
}

// Bytes reads what AppendBytes wrote.
func (r *Reader[T]) Bytes() T { return r.Take(r.Uint()) }

// Rest reads all that is left.
func (r *Reader[T]) Rest() T { return r.Take(uint64(len(r.rest))) }
