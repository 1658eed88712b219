package freepages

import (
	"fmt"
	"io"
)

// Devices have the physical addresses from 3 to 4 GiB. Memory that does not fit below them goes on
// above, and the memory file has no gap.
const gapStart, gapEnd = 3 << 30, 4 << 30

// physical reads a guest's memory by physical addresses.
type physical struct {
	file io.ReaderAt
	size uint64
}

// end returns the address after the last byte of memory.
func (p physical) end() uint64 {
	if p.size > gapStart {
		return p.size + gapEnd - gapStart
	}
	return p.size
}

// offset returns the place of a range in the file, and whether all of it is memory.
func (p physical) offset(address, length uint64) (uint64, bool) {
	switch {
	case address > p.end() || length > p.end()-address:
		return 0, false
	case address >= gapEnd:
		return address - (gapEnd - gapStart), true
	default:
		return address, address+length <= gapStart
	}
}

func (p physical) read(dst []byte, address uint64) error {
	offset, ok := p.offset(address, uint64(len(dst)))
	if !ok {
		return fmt.Errorf("the guest has no memory at %#x", address)
	}
	if n, err := p.file.ReadAt(dst, int64(offset)); n < len(dst) {
		return fmt.Errorf("read the guest's memory at %#x: %w", address, err)
	}
	return nil
}

// The parts of an entry of a page table.
const (
	entryPresent = 1 << 0
	entryLarge   = 1 << 7 // it maps 2 MiB or 1 GiB, in place of a lower table
	entryAddress = 1<<52 - pageSize

	maxLevels, levelBits = 5, 9
)

// virtual reads a guest's memory by its kernel's addresses.
type virtual struct {
	physical physical
	top      uint64
	levels   int

	// tables has the last tables read at each level. Lookups alternate between two parts of the
	// kernel's memory, the sections and the records, so there are two, the latest first.
	tables [maxLevels][2]*table
}

type table struct {
	address uint64
	entries [pageSize]byte
}

func (v *virtual) word(address uint64) (uint64, error) {
	var word [8]byte
	err := v.read(word[:], address)
	return le.Uint64(word[:]), err
}

// read makes one read of the file for each part of dst that is in one piece there.
func (v *virtual) read(dst []byte, address uint64) error {
	for len(dst) > 0 {
		start, length, err := v.translate(address)
		if err != nil {
			return err
		}
		for length < uint64(len(dst)) {
			next, more, err := v.translate(address + length)
			if err != nil || next != start+length {
				break
			}
			length += more
		}
		length = min(length, uint64(len(dst)))
		if err := v.physical.read(dst[:length], start); err != nil {
			return err
		}
		dst, address = dst[length:], address+length
	}
	return nil
}

// translate returns the physical address for a virtual one, and how many bytes its page has left.
func (v *virtual) translate(address uint64) (start, length uint64, _ error) {
	if int64(address)>>(12+levelBits*v.levels-1) != -1 {
		return 0, 0, fmt.Errorf("%#x is not an address of the kernel", address)
	}
	next := v.top
	for level := v.levels - 1; ; level-- {
		t, err := v.table(level, next)
		if err != nil {
			return 0, 0, err
		}
		span := uint64(pageSize) << (levelBits * level)
		entry := le.Uint64(t.entries[address/span%(1<<levelBits)*8:])
		next = entry & entryAddress
		switch large := entry&entryLarge != 0; {
		case entry&entryPresent == 0 || large && level > 2:
			return 0, 0, fmt.Errorf("the kernel has no page at %#x", address)
		case large || level == 0:
			return next&^(span-1) + address%span, span - address%span, nil
		}
	}
}

func (v *virtual) table(level int, address uint64) (*table, error) {
	kept := &v.tables[level]
	if kept[0] != nil && kept[0].address == address {
		return kept[0], nil
	}
	t := kept[1]
	if t == nil || t.address != address {
		if address%pageSize != 0 {
			return nil, fmt.Errorf("a page table cannot be at %#x", address)
		}
		t = &table{address: address}
		if err := v.physical.read(t.entries[:], address); err != nil {
			return nil, err
		}
	}
	kept[0], kept[1] = t, kept[0]
	return t, nil
}
