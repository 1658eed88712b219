package vfs

import (
	"encoding/binary"
	"fmt"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/storage/wire"
)

// A key is an inode number, a kind, and a suffix that depends on the kind. So
// all of an inode lies together, and inodes made together are neighbours.
type kind byte

const (
	kindInode    kind = iota // no suffix; the value is the inode
	kindName                 // name in this directory → inode, cookie, type
	kindCookie               // cookie in this directory → inode, type, name
	kindParent               // directory and name that lead to this inode
	kindChunk                // chunk number → its volume.Stored; empty for zeros
	kindXattr                // attribute name → value
	kindUnlinked             // under inode 0: number of an inode with no name
)

const prefixSize = 8 + 1

func keyOf(ino uint64, k kind, suffix string) string {
	var b [prefixSize]byte
	binary.BigEndian.PutUint64(b[:], ino)
	b[8] = byte(k)
	return string(b[:]) + suffix
}

func numberKey(ino uint64, k kind, n uint64) string {
	var b [prefixSize + 8]byte
	binary.BigEndian.PutUint64(b[:], ino)
	b[8] = byte(k)
	binary.BigEndian.PutUint64(b[prefixSize:], n)
	return string(b[:])
}

func inodeKey(ino uint64) string        { return keyOf(ino, kindInode, "") }
func chunkKey(ino, index uint64) string { return numberKey(ino, kindChunk, index) }
func unlinkedKey(ino uint64) string     { return numberKey(0, kindUnlinked, ino) }

func parentKey(ino, dir uint64, name string) string { return numberKey(ino, kindParent, dir) + name }

// endOf is the first key after all those of one kind.
func endOf(ino uint64, k kind) string { return keyOf(ino, k+1, "") }

func splitKey(key string) (ino uint64, k kind, suffix string) {
	in := wire.NewReader(key)
	return in.Fixed(8), kind(in.Fixed(1)), in.Rest()
}

// splitNumber reads a key whose suffix starts with a number.
func splitNumber(key string) (n uint64, rest string) {
	in := wire.NewReader(key)
	in.Take(prefixSize)
	return in.Fixed(8), in.Rest()
}

// Entry is a name in a directory.
type Entry struct {
	Name string
	Ino  uint64
	Type uint32 // the S_IFMT bits
	// Cookie orders a listing. It comes from the counter of inode numbers, so no
	// other entry ever has it, not even after a restore.
	Cookie uint64
}

const typeShift = 12

func (e Entry) byName() string {
	b := binary.AppendUvarint(append(make([]byte, 0, 24), byte(e.Type>>typeShift)), e.Ino)
	return string(binary.AppendUvarint(b, e.Cookie))
}

func (e Entry) byCookie() string {
	return string(binary.AppendUvarint(append(make([]byte, 0, 24), byte(e.Type>>typeShift)), e.Ino)) + e.Name
}

// decodeEntry reads a key of kindName or kindCookie.
func decodeEntry(key, value string) (Entry, error) {
	in := wire.NewReader(value)
	e := Entry{Type: uint32(in.Fixed(1)) << typeShift, Ino: in.Uint()}
	if _, k, suffix := splitKey(key); k == kindName {
		e.Name, e.Cookie = suffix, in.Uint()
	} else {
		e.Cookie, _ = splitNumber(key)
		e.Name = in.Rest()
	}
	if in.Err() != nil {
		return e, fmt.Errorf("malformed directory entry: %w", pack.ErrDamaged)
	}
	return e, nil
}

// ChunkOf returns the inode and the chunk that a key and value of a workspace's
// tree refer to. The chunk is zero if they refer to none.
func ChunkOf(key, value string) (ino uint64, chunk volume.Stored, err error) {
	ino, k, _ := splitKey(key)
	if k == kindChunk {
		chunk, err = volume.DecodeStored(value)
	}
	return ino, chunk, err
}
