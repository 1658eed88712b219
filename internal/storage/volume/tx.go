package volume

import (
	"encoding/binary"

	ordered "github.com/tidwall/btree"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/wire"
)

// Tx is one attempt at a transaction. It does not see its own writes.
//
// Its reads return no error. After one has failed, they all find nothing, and
// that failure replaces whatever the transaction's function returns.
type Tx struct {
	// Usage is the volume's total. An Update adjusts it.
	Usage Usage
	// Announce, if an Update sets it, is called with the record's number just before the
	// record is journaled. It is called again with 0 if that fails. No other record comes
	// between.
	Announce func(record uint64)

	o      *overlay
	nodes  retainedNodes
	err    error
	missed struct {
		root     pack.Ref
		from, to string
	}

	ops, data []byte
	header    []byte // the record without its data, once the function has returned
}

// Fail makes the transaction fail with err, unless it has failed already.
func (tx *Tx) Fail(err error) {
	if tx.err == nil {
		tx.err = err
	}
}

func (tx *Tx) failRead(err error, from, to string) {
	tx.missed.root, tx.missed.from, tx.missed.to = tx.o.base.Ref, from, to
	tx.Fail(err)
}

func (tx *Tx) layers() [2]*layer { return [2]*layer{tx.o.active, tx.o.frozen} }

// Get returns the value of key. For a chunk, use Chunk.
func (tx *Tx) Get(key string) (value string, ok bool) {
	if tx.err != nil {
		return "", false
	}
	for _, l := range tx.layers() {
		if l == nil {
			continue
		}
		if c, ok := l.cells.Get(key); ok {
			return c.value, c.kind != cellDeleted
		}
	}
	return tx.stored(key)
}

func (tx *Tx) stored(key string) (value string, ok bool) {
	if tx.err != nil {
		return "", false
	}
	value, ok, err := btree.Get(pack.NoWait, &tx.nodes, tx.o.base.Ref, key)
	if err != nil {
		tx.failRead(err, key, key)
	}
	return value, ok
}

// Scan calls fn for the keys in [from, to), in order, while it returns true.
func (tx *Tx) Scan(from, to string, fn func(key, value string) bool) {
	if tx.err != nil {
		return
	}
	var upper [2]struct {
		ordered.MapIter[string, *cell]
		valid bool
	}
	for i, l := range tx.layers() {
		if l != nil {
			upper[i].MapIter = l.cells.Iter()
			upper[i].valid = upper[i].Seek(from)
		}
	}
	stored := btree.Seek(pack.NoWait, &tx.nodes, tx.o.base.Ref, from, to)
	for stored.Err() == nil && tx.err == nil {
		key, value, present := to, "", false
		if stored.Valid() {
			key, value, present = stored.Key(), stored.Value(), true
		}
		// From the bottom up, so that on equal keys the newest layer wins.
		for i := len(upper) - 1; i >= 0; i-- {
			if u := &upper[i]; u.valid && u.Key() <= key {
				key, value, present = u.Key(), u.Value().value, u.Value().kind != cellDeleted
			}
		}
		if key >= to || present && !fn(key, value) {
			return
		}
		from = key + "\x00"
		if stored.Valid() && stored.Key() == key {
			stored.Next()
		}
		for i := range upper {
			if u := &upper[i]; u.valid && u.Key() == key {
				u.valid = u.Next()
			}
		}
	}
	if tx.err == nil {
		tx.failRead(stored.Err(), from, to)
	}
}

// NewIno returns an inode number that the workspace has never used.
func (tx *Tx) NewIno() uint64 { return tx.o.nextIno.Add(1) - 1 }

// Put sets the value of key. For a chunk, use PutChunk.
func (tx *Tx) Put(key, value string) { tx.put(opPut, key, value) }

// PutChunk sets the chunk at key.
func (tx *Tx) PutChunk(key string, v Stored) {
	op := byte(opPut)
	if v.Paged() {
		op = opPutPaged
	}
	tx.put(op, key, v.encode())
}

func (tx *Tx) put(op byte, key, value string) {
	tx.ops = wire.AppendBytes(wire.AppendBytes(append(tx.ops, op), key), value)
}

// Delete removes key.
func (tx *Tx) Delete(key string) {
	tx.ops = wire.AppendBytes(append(tx.ops, opDelete), key)
}

// Attach gives the bytes that the transaction's patches write, all of them and
// in order. They are not copied, and must stay as they are until Update returns.
func (tx *Tx) Attach(data []byte) { tx.data = data }

// Patch writes the next length attached bytes into the chunk at key, which it
// creates if need be. The value of such a key is a Stored.
func (tx *Tx) Patch(key string, offset, length int) { tx.patch(opPatch, key, offset, length) }

// Zero is Patch with zeros.
func (tx *Tx) Zero(key string, offset, length int) { tx.patch(opZero, key, offset, length) }

func (tx *Tx) patch(op byte, key string, offset, length int) {
	tx.ops = wire.AppendBytes(append(tx.ops, op), key)
	tx.ops = binary.AppendUvarint(binary.AppendUvarint(tx.ops, uint64(offset)), uint64(length))
}
