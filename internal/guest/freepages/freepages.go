// Package freepages finds the free pages in the memory of a stopped x86-64 Linux guest. It starts
// from the note in which the kernel describes itself for crash dumps (VMCOREINFO), and reads the
// record that the kernel keeps of each page (struct page).
//
// The guest is untrusted. Whatever its memory holds, the work and the result are bounded by the
// size of that memory.
package freepages

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

const (
	pageSize = 4096

	// The kernel keeps its records by sections of 128 MiB.
	sectionBits  = 27
	sectionPages = 1 << sectionBits / pageSize

	// The low bits of a section's pointer to its records are flags.
	sectionFlags   = pageSize - 1
	sectionPresent = 0b11 // it has memory, and it has records

	// notMapped is the map count of a page that has no type and is in no process.
	notMapped = ^uint32(0)
)

var le = binary.LittleEndian

// Run is a run of pages, numbered by their place in the memory file.
type Run struct{ First, Count int64 }

// Find returns the pages that the kernel's page allocator holds free, in order and merged. It
// leaves out the few that wait on the lists of single CPUs. ram holds the size bytes of a stopped
// guest's memory, and layout is the physical address of the note.
//
// Anything unexpected is an error, after which no page may be taken for free.
func Find(ram io.ReaderAt, size int64, layout uint64) ([]Run, error) {
	if size <= 0 || size%pageSize != 0 {
		return nil, fmt.Errorf("a memory of %d bytes is not a whole number of pages", size)
	}
	memory := physical{ram, uint64(size)}
	k, err := readNote(memory, layout)
	if err != nil {
		return nil, fmt.Errorf("read the kernel's description of its memory: %w", err)
	}
	f := finder{kernel: k, virtual: virtual{physical: memory, top: k.topTable, levels: k.levels}}
	f.buf = make([]byte, sectionPages*k.recordSize)
	for section := uint64(0); section<<sectionBits < memory.end(); section++ {
		if err := f.searchSection(section); err != nil {
			return nil, fmt.Errorf("find the free pages from %d MiB on: %w", section<<sectionBits>>20, err)
		}
	}
	return f.free, nil
}

type finder struct {
	kernel
	virtual virtual

	records uint64 // the address of the array of all records; zero until a section has given it
	buf     []byte // for the records of one section
	free    []Run
}

func (f *finder) searchSection(section uint64) error {
	pointer, err := f.sectionPointer(section)
	if err != nil {
		return err
	}
	memory, start := f.virtual.physical, section<<sectionBits
	offset, isMemory := memory.offset(start, pageSize)
	switch present := pointer&sectionPresent == sectionPresent; {
	case !present:
		return nil
	case !isMemory:
		return errors.New("the kernel has memory where the monitor should have devices")
	case f.records == 0:
		f.records = pointer &^ sectionFlags
	case f.records != pointer&^sectionFlags:
		return errors.New("the kernel's records of pages are not one array")
	}
	records := f.buf[:min(sectionPages, (memory.end()-start)/pageSize)*f.recordSize]
	if err := f.virtual.read(records, f.records+section*sectionPages*f.recordSize); err != nil {
		return err
	}
	return f.addBlocks(records, int64(offset/pageSize))
}

// sectionPointer returns a section's pointer to its records, or zero. The kernel has a list of
// pages, each of which is filled with sections.
func (f *finder) sectionPointer(section uint64) (uint64, error) {
	perPage := pageSize / f.sectionSize
	if section/perPage >= f.sectionListLength {
		return 0, errors.New("the kernel's list of sections is too short")
	}
	page, err := f.virtual.word(f.sectionList + section/perPage*8)
	if err != nil || page == 0 {
		return 0, err
	}
	return f.virtual.word(page + section%perPage*f.sectionSize + f.pointerField)
}

// addBlocks adds the free blocks among a section's records. A free block has 2^order pages. The
// record of its first page has a marker in place of a map count, and has the order.
//
// A CPU may have stopped inside the allocator. The marker is set after the last use of a block
// and cleared before the next, so it holds even then. But marker and order are two writes, which
// the compiler may swap. So the order counts only if no page of the block shows any use.
func (f *finder) addBlocks(records []byte, firstPage int64) error {
	pages := uint64(len(records)) / f.recordSize
	for page := uint64(0); page < pages; {
		head := records[page*f.recordSize:]
		if le.Uint32(head[f.mapCountField:]) != f.freeMarker {
			page++
			continue
		}
		order := le.Uint64(head[f.orderField:])
		count := uint64(1) << order
		if order >= f.orders || page%count != 0 || page+count > pages {
			return fmt.Errorf("page %d cannot begin a free block of order %d", page, order)
		}
		for i := range count {
			record := head[i*f.recordSize:]
			if le.Uint32(record[f.refCountField:]) != 0 || i > 0 && le.Uint32(record[f.mapCountField:]) != notMapped {
				return fmt.Errorf("page %d is in use, and in a free block", page+i)
			}
		}
		f.add(Run{firstPage + int64(page), int64(count)})
		page += count
	}
	return nil
}

func (f *finder) add(run Run) {
	if last := len(f.free) - 1; last >= 0 && f.free[last].First+f.free[last].Count == run.First {
		f.free[last].Count += run.Count
		return
	}
	f.free = append(f.free, run)
}
