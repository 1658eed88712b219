// Package ledger is a table of numbers that outlives the death of its process.
//
// It lives in a shared mapping of a file, so a change costs no system call. Each change is
// one write of a word, so a crash cannot leave it half made. Nothing is synced, because a
// ledger is for state that a restart of the host ends anyway.
package ledger

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Space names one of the independent sets of keys in a Ledger. It is from 1 to 15.
type Space uint64

// The file is 64-bit words in the host's byte order: the magic number with the
// version, then rows. A row is its label, or zero if it is free, and the values
// of 16 neighbouring keys, so keys that count up take little more than a word each.
const (
	magic   = 0x67_646c_7366_7377 << 8 // "wsfsldg"
	version = 2                        // a server that knows only 1 would ignore the umask, which the kernel now leaves to it

	keyBits  = 4
	rowWords = 1 + 1<<keyBits

	minGrowth, maxGrowth = 16 << 10, 4 << 20
)

// ErrUnusable reports a file that Open cannot go on from.
var ErrUnusable = errors.New("the ledger cannot be used")

// Ledger maps keys to values. Zero is the value of every key that has none. It is
// safe for concurrent use.
//
// If its file cannot grow, it marks that as unusable and goes on in memory.
type Ledger struct {
	mu      sync.Mutex // guards all fields
	file    *os.File   // nil once it is only in memory
	mapping []byte
	words   []uint64
	rows    map[uint64]int // the index in words of the row with each label
	free    []int          // rows that can be used again
	end     int            // rows from here on have never been used
}

func inMemory() *Ledger { return &Ledger{rows: map[uint64]int{}, end: 1} }

// Create returns an empty Ledger that replaces the content of a file, which the
// caller closes after the Ledger. With nil it is only in memory.
func Create(file *os.File) *Ledger {
	l := inMemory()
	if file != nil && file.Truncate(0) == nil {
		l.file = file
	}
	l.grow()
	if l.file != nil {
		atomic.StoreUint64(&l.words[0], magic|version)
	}
	return l
}

// Open returns the Ledger that an earlier process left in a file.
func Open(file *os.File) (*Ledger, error) {
	l := inMemory()
	l.file = file
	info, err := file.Stat()
	if err == nil && info.Size() < minGrowth {
		return nil, fmt.Errorf("%w: it is cut short", ErrUnusable)
	}
	if err == nil {
		err = l.remap(int(info.Size()))
	}
	if err == nil {
		err = l.index()
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func (l *Ledger) index() error {
	if first := l.words[0]; first&^0xff != magic {
		return fmt.Errorf("%w: it is damaged, or was given up when its disk was full", ErrUnusable)
	} else if first&0xff > version {
		return fmt.Errorf("%w: its version %d is newer than this program", ErrUnusable, first&0xff)
	}
	for ; l.end+rowWords <= len(l.words); l.end += rowWords {
		if label := l.words[l.end]; label != 0 {
			l.rows[label] = l.end
		} else {
			l.free = append(l.free, l.end)
		}
	}
	return nil
}

func (l *Ledger) remap(size int) (err error) {
	var mapping []byte
	if l.mapping == nil {
		mapping, err = unix.Mmap(int(l.file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	} else {
		mapping, err = unix.Mremap(l.mapping, size, unix.MREMAP_MAYMOVE)
	}
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	l.mapping, l.words = mapping, unsafe.Slice((*uint64)(unsafe.Pointer(&mapping[0])), size/8)
	return nil
}

func (l *Ledger) grow() {
	size := 8 * len(l.words)
	size += min(max(size, minGrowth), maxGrowth)
	// Allocate the blocks first. Writing to a mapped page for which the disk has no room
	// would kill the process.
	if l.file != nil && unix.Fallocate(int(l.file.Fd()), 0, 0, int64(size)) == nil && l.remap(size) == nil {
		return
	}
	words := make([]uint64, size/8)
	if copy(words, l.words) > 0 {
		atomic.StoreUint64(&l.words[0], 0) // marks the file as unusable
	}
	l.unmap()
	l.words = words
}

func (l *Ledger) unmap() {
	if l.mapping != nil {
		_ = unix.Munmap(l.mapping) // fails only for what is not a mapping
	}
	l.file, l.mapping, l.words = nil, nil, nil
}

// Close leaves the file as it is. The Ledger is empty afterwards.
func (l *Ledger) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unmap()
	l.rows, l.free, l.end = map[uint64]int{}, nil, 1
}

// locate returns the label of the row that has a key, and the index of its value in that
// row.
func locate(s Space, key uint64) (label uint64, column int) {
	return uint64(s)<<(64-keyBits) | key>>keyBits, 1 + int(key%(1<<keyBits))
}

// Get returns the value of a key.
func (l *Ledger) Get(s Space, key uint64) uint64 {
	label, column := locate(s, key)
	l.mu.Lock()
	defer l.mu.Unlock()
	if row, ok := l.rows[label]; ok {
		return l.words[row+column]
	}
	return 0
}

// Set changes the value of a key.
func (l *Ledger) Set(s Space, key, value uint64) {
	label, column := locate(s, key)
	l.mu.Lock()
	defer l.mu.Unlock()
	row, ok := l.rows[label]
	if !ok && value == 0 {
		return
	}
	if !ok {
		row = l.addRow(label)
	}
	atomic.StoreUint64(&l.words[row+column], value)
	if value == 0 && [rowWords - 1]uint64(l.words[row+1:]) == [rowWords - 1]uint64{} {
		atomic.StoreUint64(&l.words[row], 0)
		delete(l.rows, label)
		l.free = append(l.free, row)
	}
}

func (l *Ledger) addRow(label uint64) (row int) {
	if last := len(l.free) - 1; last >= 0 {
		row, l.free = l.free[last], l.free[:last]
	} else {
		row = l.end
		l.end += rowWords
		if l.end > len(l.words) {
			l.grow()
		}
	}
	clear(l.words[row : row+rowWords])
	atomic.StoreUint64(&l.words[row], label)
	l.rows[label] = row
	return row
}

// Keys returns those of a Space that have a value, in no order.
func (l *Ledger) Keys(s Space) (keys []uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for label, row := range l.rows {
		if Space(label>>(64-keyBits)) != s {
			continue
		}
		for i, value := range l.words[row+1 : row+rowWords] {
			if value != 0 {
				keys = append(keys, label<<keyBits|uint64(i))
			}
		}
	}
	return keys
}

// maxBytes bounds what Bytes returns from a damaged file.
const maxBytes = 2 << 20

// SetBytes fills an empty Space with a string of up to 2 MiB, whole or not at all.
func (l *Ledger) SetBytes(s Space, b []byte) {
	for i := 0; i < len(b); i += 8 {
		var word [8]byte
		copy(word[:], b[i:])
		l.Set(s, uint64(1+i/8), binary.NativeEndian.Uint64(word[:]))
	}
	l.Set(s, 0, uint64(len(b)))
}

// Bytes returns what SetBytes stored.
func (l *Ledger) Bytes(s Space) (b []byte) {
	size := int(min(l.Get(s, 0), maxBytes))
	for key := uint64(1); len(b) < size; key++ {
		b = binary.NativeEndian.AppendUint64(b, l.Get(s, key))
	}
	return b[:size]
}
