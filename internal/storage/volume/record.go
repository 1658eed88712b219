package volume

import (
	"encoding/binary"
	"fmt"
	"io"

	"wsfs/internal/storage/wire"
)

// A record is one transaction, as the journal and the head's log hold it: the
// next inode number and the usage after it, its operations, then the bytes that
// its patches write. Applying one reads nothing, so a replay cannot come out
// differently from the first run.
const (
	opPut      = 1 // key, value
	opDelete   = 2 // key
	opPatch    = 3 // key, offset, length: takes the next length bytes of the data
	opZero     = 4 // key, offset, length
	opPutPaged = 5 // opPut of a paged chunk, which a program of format 1 must not replay
)

func appendRecordHeader(b []byte, nextIno uint64, usage Usage, ops []byte) []byte {
	b = binary.AppendUvarint(b, nextIno)
	for _, n := range [...]int64{usage.Bytes, usage.Inodes, usage.Unlinked} {
		b = binary.AppendVarint(b, n)
	}
	return wire.AppendBytes(b, ops)
}

// applyRecord adds a record to l and returns its next inode number. The record
// has size bytes, which can be read from src at pos; only its data may be
// missing from payload.
func (l *layer) applyRecord(payload []byte, size int, src io.ReaderAt, pos int64) (nextIno uint64, err error) {
	header := wire.NewReader(payload)
	nextIno, l.usage = header.Uint(), Usage{header.Int(), header.Int(), header.Int()}
	ops := wire.NewReader(string(header.Bytes()))
	data, end := pos+int64(len(payload)-header.Len()), pos+int64(size)
	l.weight += int64(ops.Len())
	l.bytes += int64(size)
	for ops.Len() > 0 {
		switch op, key := ops.Fixed(1), ops.Bytes(); op {
		case opPut, opPutPaged:
			l.paged = l.paged || op == opPutPaged
			l.set(key, cell{kind: cellValue, value: ops.Bytes()})
		case opDelete:
			l.set(key, cell{kind: cellDeleted})
		case opPatch, opZero:
			offset, length := ops.Uint(), ops.Uint()
			if offset > ChunkSize || length == 0 || length > ChunkSize-offset {
				return 0, fmt.Errorf("journal record: %w", wire.ErrMalformed)
			}
			p := patch{start: int32(offset), end: int32(offset + length)}
			if op == opPatch {
				p.src, p.pos = src, data
				data += int64(length)
			}
			l.patch(key, p)
		default:
			return 0, fmt.Errorf("journal operation %d: %w: upgrade this one", op, ErrVersion)
		}
	}
	if header.Err() != nil || ops.Err() != nil || data != end {
		return 0, fmt.Errorf("journal record: %w", wire.ErrMalformed)
	}
	return nextIno, nil
}
