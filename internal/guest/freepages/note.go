package freepages

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
)

const (
	// The note is an ELF note: the sizes of its name and its text, a type, the name, the text.
	noteName   = "VMCOREINFO\x00"
	noteHeader = 24
	maxNote    = 16 << 10

	// kernelImage is the address from which the kernel's own code and data are mapped.
	kernelImage = 0xffffffff80000000

	minRecord, maxRecord = 32, 128
)

// kernel is what the note tells. Fields are offsets in bytes.
type kernel struct {
	topTable uint64 // the physical address of the first page table
	levels   int    // of page tables

	sectionList, sectionListLength uint64
	sectionSize, pointerField      uint64

	recordSize                               uint64
	mapCountField, refCountField, orderField uint64
	freeMarker                               uint32
	orders                                   uint64 // every order is below this
}

func readNote(memory physical, address uint64) (kernel, error) {
	var header [noteHeader]byte
	if err := memory.read(header[:], address); err != nil {
		return kernel{}, err
	}
	size := le.Uint32(header[4:])
	if le.Uint32(header[:]) != uint32(len(noteName)) || !strings.HasPrefix(string(header[12:]), noteName) || size > maxNote {
		return kernel{}, fmt.Errorf("there is none at %#x", address)
	}
	text := make([]byte, size)
	if err := memory.read(text, address+noteHeader); err != nil {
		return kernel{}, err
	}
	return parseNote(string(text))
}

func parseNote(text string) (kernel, error) {
	n := note{values: map[string]string{}}
	for line := range strings.Lines(text) {
		// A line without its end was cut short, perhaps within a number.
		if line, whole := strings.CutSuffix(line, "\n"); whole {
			key, value, _ := strings.Cut(line, "=")
			n.values[key] = value
		}
	}
	n.within("PAGESIZE", pageSize, pageSize)
	n.within("NUMBER(sme_mask)", 0, 0) // memory is not encrypted
	n.within("NUMBER(SECTION_SIZE_BITS)", sectionBits, sectionBits)
	k := kernel{
		topTable:          n.address("SYMBOL(init_top_pgt)") - kernelImage + uint64(n.number("NUMBER(phys_base)")),
		levels:            4 + int(n.within("NUMBER(pgtable_l5_enabled)", 0, 1)),
		sectionList:       n.address("SYMBOL(mem_section)"),
		sectionListLength: n.within("LENGTH(mem_section)", 1, 1<<32),
		sectionSize:       n.within("SIZE(mem_section)", 8, pageSize),
		recordSize:        n.within("SIZE(page)", minRecord, maxRecord),
		freeMarker:        uint32(n.number("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)")),
		orders:            n.within("LENGTH(zone.free_area)", 1, 16),
	}
	k.pointerField = n.within("OFFSET(mem_section.section_mem_map)", 0, k.sectionSize-8)
	k.mapCountField = n.within("OFFSET(page._mapcount)", 0, k.recordSize-4)
	k.refCountField = n.within("OFFSET(page._refcount)", 0, k.recordSize-4)
	k.orderField = n.within("OFFSET(page.private)", 0, k.recordSize-8)
	if n.err == nil && int32(k.freeMarker) >= -1 {
		return k, errors.New("its marker for free pages is a count that a page in use can have")
	}
	return k, n.err
}

// note reads the values of the note, and keeps the first error.
type note struct {
	values map[string]string
	err    error
}

func (n *note) expect(ok bool, key string) {
	if !ok {
		n.err = cmp.Or(n.err, fmt.Errorf("%s is missing or has an unexpected value: %.32q", key, n.values[key]))
	}
}

func (n *note) number(key string) int64 {
	value, err := strconv.ParseInt(n.values[key], 10, 64)
	n.expect(err == nil, key)
	return value
}

func (n *note) within(key string, least, most uint64) uint64 {
	value := uint64(n.number(key))
	n.expect(least <= value && value <= most, key)
	return value
}

func (n *note) address(key string) uint64 {
	value, err := strconv.ParseUint(n.values[key], 16, 64)
	n.expect(err == nil && int64(value) < 0, key) // the kernel has the upper half
	return value
}
