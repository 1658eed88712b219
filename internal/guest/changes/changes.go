// Package changes is the stream of records in which a guest and its host tell each other of a
// bridged workspace's tree.
//
// Records name files by number. The root is 0, and each Find or Make gives out the next number.
// Numbers hold for one stream only. A paused VM keeps its agent, so this is a stored format.
package changes

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/zeebo/blake3"
)

// Op says what a Record does, and which of its fields count.
type Op byte

// A guest's changes are the first six. A host's listing has Make, Link, Set and Sum. A list of
// paths has only Path.
const (
	Find   Op = iota + 1 // Dir, Name: gives a number to the file that has the name
	Make                 // Dir, Name, Attrs: makes a file, all holes
	Link                 // Dir, Name, File: adds a name; a directory must have none
	Unlink               // Dir, Name: the file lasts until the stream ends, and may get another name
	Set                  // File, Attrs: a file that shrinks loses all of the chunk in which it now ends
	Chunk                // File, Index, Data: the chunk's bytes, without trailing zeros
	Sum                  // File, Index, Data: the Hash of a chunk that is not all zeros
	Path                 // Data: a path from the root

	end
)

const (
	// Root is the number of the root directory.
	Root = 0

	// ChunkSize is the grain at which files are compared and sent. It is that of a workspace.
	ChunkSize = 128 << 10

	// Buffer is how much a Writer gathers for each write, and a Reader asks for.
	Buffer = 256 << 10

	maxName       = 255
	maxTarget     = 4095
	maxXattrValue = 64 << 10
	maxXattrBytes = 256 << 10 // of one file, names included
)

// ErrMalformed reports a stream that breaks the format.
var ErrMalformed = errors.New("the list of changes is malformed")

// Record is one step of a stream.
type Record struct {
	Op               Op
	File, Dir, Index uint64
	Name             string
	Data             []byte
	Attrs            Attrs
}

// Attrs is all that is mirrored of a file, apart from its names and its data.
type Attrs struct {
	Mode, UID, GID uint32 // Mode has the type too; the only character device is a whiteout
	Size           uint64 // zero unless it is a regular file
	Sec            int64  // with Nsec, the time of its last modification
	Nsec           uint32
	Target         string
	Xattrs         []Xattr // in the order of their names
}

// Xattr is an extended attribute.
type Xattr struct{ Name, Value string }

// Hash is the first half of the hash under which a workspace stores a chunk.
type Hash [16]byte

// HashOf returns the Hash of a chunk that has no trailing zeros.
func HashOf(chunk []byte) Hash {
	sum := blake3.Sum256(chunk)
	return Hash(sum[:])
}

// Writer writes a stream. After an error it stays failed.
type Writer struct {
	out  *bufio.Writer
	last uint64 // the number that was last given out
	head []byte
}

// NewWriter starts a stream. If dst is a bufio.Writer of at least Buffer bytes, it is used as it is.
func NewWriter(dst io.Writer) *Writer { return &Writer{out: bufio.NewWriterSize(dst, Buffer)} }

// Add writes a record, and returns the number that a Find or a Make gives out.
func (w *Writer) Add(r Record) uint64 {
	b := appendNumbers(append(w.head[:0], byte(r.Op)), r.File, r.Dir, r.Index)
	b = appendText(b, r.Name)
	if a := &r.Attrs; r.Op == Make || r.Op == Set {
		b = appendNumbers(b, uint64(a.Mode), uint64(a.UID), uint64(a.GID), a.Size, uint64(a.Sec), uint64(a.Nsec))
		b = appendNumbers(appendText(b, a.Target), uint64(len(a.Xattrs)))
		for _, x := range a.Xattrs {
			b = appendText(appendText(b, x.Name), x.Value)
		}
	}
	w.head = appendNumbers(b, uint64(len(r.Data)))
	_, _ = w.out.Write(w.head) // for errors, see Err
	_, _ = w.out.Write(r.Data)
	if r.Op == Find || r.Op == Make {
		w.last++
	}
	return w.last
}

// Err returns the error of a write that has failed.
func (w *Writer) Err() error {
	_, err := w.out.Write(nil)
	return err
}

// Close ends the stream. Without that, no Reader takes it for complete.
func (w *Writer) Close() error {
	_ = w.out.WriteByte(byte(end)) // Flush returns its error
	return w.out.Flush()
}

func appendNumbers(b []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		b = binary.AppendUvarint(b, n)
	}
	return b
}

func appendText(b []byte, text string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(text))), text...)
}

// Reader reads a stream from a source that it does not trust. It bounds each field, and leaves the
// meaning of records to its caller.
type Reader struct {
	in  *bufio.Reader
	buf []byte
	err error
}

// NewReader reads the stream at the start of src.
func NewReader(src io.Reader) *Reader { return &Reader{in: bufio.NewReaderSize(src, Buffer)} }

// Rest returns what follows the stream.
func (r *Reader) Rest() io.Reader { return r.in }

// Each calls fn for each record, whose Data is valid until fn returns. It returns nil only if the
// stream is complete.
func (r *Reader) Each(fn func(*Record) error) error {
	for record := new(Record); ; {
		*record = Record{Op: Op(r.number(uint64(end)))}
		if record.Op == end {
			return nil
		}
		record.File, record.Dir, record.Index = r.number(1<<62), r.number(1<<62), r.number(1<<40)
		record.Name = string(r.bytes(maxName))
		if record.Op == Make || record.Op == Set {
			record.Attrs = r.attrs()
		}
		record.Data = r.bytes(ChunkSize)
		if errors.Is(r.err, io.EOF) || errors.Is(r.err, io.ErrUnexpectedEOF) {
			return fmt.Errorf("%w: it is truncated", ErrMalformed)
		} else if r.err != nil {
			return r.err
		} else if err := fn(record); err != nil {
			return err
		}
	}
}

func (r *Reader) attrs() (a Attrs) {
	a.Mode, a.UID, a.GID = uint32(r.number(1<<16-1)), uint32(r.number(1<<32-1)), uint32(r.number(1<<32-1))
	a.Size, a.Sec, a.Nsec = r.number(1<<63-1), int64(r.number(1<<64-1)), uint32(r.number(1e9-1))
	a.Target = string(r.bytes(maxTarget))
	total := 0
	for count := r.number(maxXattrBytes); count > 0 && r.err == nil; count-- {
		x := Xattr{Name: string(r.bytes(maxName))}
		x.Value = string(r.bytes(maxXattrValue))
		total += len(x.Name) + len(x.Value)
		if r.err == nil && (total > maxXattrBytes || len(a.Xattrs) > 0 && a.Xattrs[len(a.Xattrs)-1].Name >= x.Name) {
			r.err = fmt.Errorf("%w: a file's extended attributes are too large, or out of order", ErrMalformed)
		}
		a.Xattrs = append(a.Xattrs, x)
	}
	return a
}

// number returns zero once the Reader has failed.
func (r *Reader) number(limit uint64) (n uint64) {
	if r.err == nil {
		n, r.err = binary.ReadUvarint(r.in)
	}
	if r.err == nil && n > limit {
		r.err = fmt.Errorf("%w: it has %d where the limit is %d", ErrMalformed, n, limit)
	}
	if r.err != nil {
		return 0
	}
	return n
}

// bytes returns a field that is valid until the next call.
func (r *Reader) bytes(limit uint64) []byte {
	n := int(r.number(limit))
	if n > len(r.buf) {
		r.buf = make([]byte, n)
	}
	if n > 0 {
		_, r.err = io.ReadFull(r.in, r.buf[:n])
	}
	return r.buf[:n]
}
