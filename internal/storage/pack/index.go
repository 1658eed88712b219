package pack

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/wire"
)

// A pack is its blobs, an index entry for each, and a footer: the number of
// entries, their checksum, the format version and this magic.
const (
	magic      = "wsfspak"
	version    = 1
	footerSize = 4 + 4 + 1 + len(magic)
)

// FooterSize is what a pack takes beside the footprints of its blobs.
const FooterSize = int64(footerSize)

// Index lists the blobs in one version of a pack.
type Index struct {
	ETag  string
	Size  int64
	Blobs map[Hash]Ref
}

func appendIndex(pack []byte, refs []Ref) []byte {
	start := len(pack)
	for _, r := range refs {
		pack = r.appendEntry(pack)
	}
	sum := wire.Checksum(0, pack[start:])
	pack = binary.BigEndian.AppendUint32(pack, uint32(len(refs)))
	pack = binary.BigEndian.AppendUint32(pack, sum)
	return append(append(pack, version), magic...)
}

var errNeedMore = errors.New("the index starts before the bytes read")

// parseIndex reads the index from the last bytes of a pack.
func parseIndex(id ID, tail []byte, info objstore.Info) (*Index, error) {
	damaged := fmt.Errorf("the index of pack %s: %w", id, ErrDamaged)
	if len(tail) < footerSize {
		return nil, damaged
	}
	body := tail[:len(tail)-footerSize]
	footer := wire.NewReader(tail[len(body):])
	count, sum, v := int64(footer.Fixed(4)), uint32(footer.Fixed(4)), footer.Fixed(1)
	length := count * int64(entrySize)
	blobBytes := info.Size - int64(footerSize) - length
	switch {
	case string(footer.Rest()) != magic:
		return nil, damaged
	case v > version:
		return nil, fmt.Errorf("pack %s has format version %d: %w: upgrade this one", id, v, wire.ErrVersion)
	case blobBytes < 0:
		return nil, damaged
	case length > int64(len(body)):
		return nil, errNeedMore
	}
	entries := body[int64(len(body))-length:]
	if wire.Checksum(0, entries) != sum {
		return nil, damaged
	}
	index := &Index{ETag: info.ETag, Size: info.Size, Blobs: make(map[Hash]Ref, count)}
	for in := wire.NewReader(entries); in.Len() > 0; {
		ref, err := readEntry(&in, id)
		if err != nil || int64(ref.Offset)+int64(ref.Stored) > blobBytes {
			return nil, damaged
		}
		index.Blobs[ref.Hash] = ref
	}
	return index, nil
}

// Index reads the current index of a pack from the store.
func (p *Packs) Index(ctx context.Context, id ID) (*Index, error) {
	const usualIndex = 256 << 10
	index, _, err := p.readTail(ctx, id, objstore.Range{Offset: -usualIndex})
	if errors.Is(err, errNeedMore) {
		index, _, err = p.readTail(ctx, id, objstore.Range{})
	}
	return index, err
}

func (p *Packs) readTail(ctx context.Context, id ID, r objstore.Range) (*Index, []byte, error) {
	data, info, err := p.get(ctx, id, r)
	if err != nil {
		return nil, nil, err
	}
	index, err := parseIndex(id, data, info)
	return index, data, err
}
