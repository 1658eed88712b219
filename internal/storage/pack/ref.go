// Package pack stores blobs in the object store and reads them back.
//
// A blob is a chunk of a file or a node of a tree, named by the hash of its plain bytes.
// A pack is one object that holds many blobs and their index. A Ref says which pack holds
// a blob. An epoch is the time for which one writer holds one workspace. Its random ID is
// part of the name of each pack written in it.
package pack

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"

	"github.com/zeebo/blake3"

	"wsfs/internal/storage/wire"
)

// HashName is how the stored format names the function behind Sum.
const HashName = "blake3-256"

// MaxBlob bounds the plain size of a blob, and so what a damaged Ref can make
// a reader allocate.
const MaxBlob = 1 << 20

// Hash names a blob.
type Hash [32]byte

// Sum returns the name of the blob with these plain bytes.
func Sum(plain []byte) Hash { return blake3.Sum256(plain) }

// ID names a pack. No ID is ever used twice.
type ID struct {
	Epoch uint64
	Seq   uint32
}

// A gathered pack has the live blobs of several others, and no Ref names it: see Forwarding. Its Seq
// has gatheredBit. Programs of format 1 take its name for no pack's, so their collector leaves it alone.
const (
	gatheredBit    = 1 << 31
	gatheredSuffix = ".gathered"
)

// Gathered reports whether the collector has made the pack.
func (id ID) Gathered() bool { return id.Seq&gatheredBit != 0 }

// Compare orders IDs by epoch, and within that as they were written.
func (id ID) Compare(other ID) int {
	return cmp.Or(cmp.Compare(id.Epoch, other.Epoch), cmp.Compare(id.Seq, other.Seq))
}

func (id ID) String() string {
	name := fmt.Sprintf("%016x-%08x", id.Epoch, id.Seq)
	if id.Gathered() {
		name += gatheredSuffix
	}
	return name
}

// ParseID is the inverse of ID.String.
func ParseID(s string) (ID, bool) {
	epoch, seq, _ := strings.Cut(strings.TrimSuffix(s, gatheredSuffix), "-")
	e, _ := strconv.ParseUint(epoch, 16, 64)
	n, _ := strconv.ParseUint(seq, 16, 32)
	id := ID{e, uint32(n)}
	return id, id.String() == s
}

// Codec says how a blob's stored bytes follow from its plain ones.
type Codec uint8

// The codecs of this format version.
const (
	Plain Codec = 0
	Zstd  Codec = 1 // one standard frame
)

// Ref finds a blob. The zero Ref is no blob.
type Ref struct {
	Pack ID
	// Offset is where the blob was when the pack was written. It spares readers
	// the pack's index until the pack is compacted.
	Offset uint32
	Stored uint32 // bytes in the pack
	Size   uint32 // plain bytes
	Codec  Codec
	Hash   Hash
}

const (
	entrySize = 4 + 4 + 4 + 1 + len(Hash{})
	// RefSize is the length of an encoded Ref that is not zero.
	RefSize = 8 + 4 + entrySize
)

// IsZero reports whether r is no blob.
func (r Ref) IsZero() bool { return r.Size == 0 }

// Footprint returns the bytes that the blob takes of its pack, index included.
func (r Ref) Footprint() int64 { return int64(r.Stored) + int64(entrySize) }

// Encode returns r as a tree stores it. The zero Ref is the empty string.
func (r Ref) Encode() string {
	if r.IsZero() {
		return ""
	}
	b := binary.BigEndian.AppendUint64(make([]byte, 0, RefSize), r.Pack.Epoch)
	return string(r.appendEntry(binary.BigEndian.AppendUint32(b, r.Pack.Seq)))
}

// appendEntry appends all but the pack's ID, which is an entry of its index.
func (r Ref) appendEntry(b []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, r.Offset)
	b = binary.BigEndian.AppendUint32(b, r.Stored)
	b = binary.BigEndian.AppendUint32(b, r.Size)
	return append(append(b, byte(r.Codec)), r.Hash[:]...)
}

// DecodeRef is the inverse of Ref.Encode.
func DecodeRef(s string) (Ref, error) {
	if s == "" {
		return Ref{}, nil
	}
	if len(s) != RefSize {
		return Ref{}, fmt.Errorf("blob reference: %w", wire.ErrMalformed)
	}
	in := wire.NewReader(s)
	return readEntry(&in, ID{in.Fixed(8), uint32(in.Fixed(4))})
}

func readEntry[T string | []byte](in *wire.Reader[T], id ID) (Ref, error) {
	r := Ref{Pack: id, Offset: uint32(in.Fixed(4)), Stored: uint32(in.Fixed(4)), Size: uint32(in.Fixed(4)), Codec: Codec(in.Fixed(1))}
	copy(r.Hash[:], in.Take(uint64(len(r.Hash))))
	if in.Err() != nil || r.Size == 0 || r.Size > MaxBlob || r.Stored == 0 || r.Stored > MaxBlob {
		return Ref{}, fmt.Errorf("blob reference: %w", wire.ErrMalformed)
	}
	return r, nil
}

// MarshalText lets a Ref stand in JSON.
func (r Ref) MarshalText() ([]byte, error) {
	return base64.StdEncoding.AppendEncode(nil, []byte(r.Encode())), nil
}

// UnmarshalText is the inverse of MarshalText.
func (r *Ref) UnmarshalText(text []byte) error {
	b, err := base64.StdEncoding.AppendDecode(nil, text)
	if err != nil {
		return fmt.Errorf("blob reference: %w", err)
	}
	*r, err = DecodeRef(string(b))
	return err
}
