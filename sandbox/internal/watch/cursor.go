package watch

import (
	"encoding/base64"
	"encoding/binary"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/storage/wire"
	"wsfs/sandbox/model"
)

const cursorVersion = 1

// cursor is a tree that a caller knows, or a place among the changes from that tree to the next.
type cursor struct {
	scope uint32 // a checksum of the sandbox's ID and the watched path
	tree  volume.Root

	// These are zero between two comparisons.
	told uint64 // how many of the changes the caller has
	next volume.Root
}

func (c cursor) String() string {
	b := appendTree(binary.BigEndian.AppendUint32([]byte{cursorVersion}, c.scope), c.tree)
	if c.told > 0 {
		b = appendTree(binary.AppendUvarint(b, c.told), c.next)
	}
	return base64.RawURLEncoding.EncodeToString(binary.BigEndian.AppendUint32(b, wire.Checksum(0, b)))
}

// appendTree keeps only what a comparison needs.
func appendTree(b []byte, tree volume.Root) []byte {
	return binary.AppendUvarint(wire.AppendBytes(b, tree.Ref.Encode()), uint64(tree.Inodes))
}

func parseCursor(text string) (c cursor, _ error) {
	// Any fault shows in the comparison at the end, since a cursor has only one spelling.
	data, _ := base64.RawURLEncoding.DecodeString(text)
	in := wire.NewReader(string(data[:max(0, len(data)-4)]))
	readTree := func() (tree volume.Root) {
		tree.Ref, _ = pack.DecodeRef(in.Bytes())
		tree.Inodes = int64(in.Uint())
		return tree
	}
	in.Take(1)
	c.scope = uint32(in.Fixed(4))
	if c.tree = readTree(); in.Len() > 0 {
		c.told = in.Uint()
		c.next = readTree()
	}
	if c.String() != text {
		return cursor{}, errcode.Errorf(errcode.Invalid, "%.60q is not a cursor of a watch, or not all of one; give that of a change, or %q", text, model.CursorNow)
	}
	return c, nil
}
