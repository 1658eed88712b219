package freepages

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// The layout of the model, whose offsets are those of Linux 6.1 and 6.12.
const (
	directMap, recordArray = 0xffff888000000000, 0xffffea0000000000

	noteAt, topAt, listAt, sectionsAt, tablesAt, recordsAt = 0x1000, 0x3000, 0x4000, 0x5000, 0x10000, 0x200000

	recordBytes, orderAt, mapCountAt, refCountAt = 64, 40, 48, 52

	oldMarker, newMarker = -129, -0x10000000
)

// model is a sparse memory with just enough of a kernel in it. All its pages begin in use.
type model struct {
	size    int64
	pages   map[uint64]*[pageSize]byte
	levels  int
	marker  int32
	tables  uint64 // the next unused page for a table
	scatter bool   // the records are mapped in small pages, which are not in order

	reads, bytesRead int64
}

func newModel(size int64, levels int, marker int32, scatter bool) *model {
	m := &model{size: size, pages: map[uint64]*[pageSize]byte{}, levels: levels, marker: marker, tables: tablesAt, scatter: scatter}
	m.setNote(m.note())
	m.mapPage(directMap, 0, 2)
	m.put(listAt, 8, directMap+sectionsAt)
	for section := uint64(0); section<<sectionBits < (physical{size: uint64(size)}).end(); section++ {
		if start := section << sectionBits; start >= gapStart && start < gapEnd {
			continue
		}
		m.put(sectionsAt+section*16, 8, recordArray|0xf)
		for at, end := section*2<<20, (section+1)*2<<20; at < end; at += pageSize {
			if !scatter {
				m.mapPage(recordArray+at, recordsAt+at, 1)
				break
			}
			m.mapPage(recordArray+at, m.record(at/recordBytes), 0)
		}
	}
	return m
}

func (m *model) note() string {
	return fmt.Sprintf(`OSRELEASE=model
PAGESIZE=4096
SYMBOL(mem_section)=%x
LENGTH(mem_section)=2048
SIZE(mem_section)=16
OFFSET(mem_section.section_mem_map)=0
NUMBER(SECTION_SIZE_BITS)=27
SIZE(page)=64
OFFSET(page._refcount)=52
OFFSET(page._mapcount)=48
OFFSET(page.private)=40
LENGTH(zone.free_area)=11
NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)=%d
NUMBER(phys_base)=-16777216
SYMBOL(init_top_pgt)=ffffffff81003000
NUMBER(pgtable_l5_enabled)=%d
NUMBER(sme_mask)=0
`, uint64(directMap+listAt), m.marker, m.levels-4)
}

func (m *model) setNote(text string) {
	m.put(noteAt, 4, uint64(len(noteName)))
	m.put(noteAt+4, 4, uint64(len(text)))
	for i, b := range []byte(noteName + "\x00" + text) {
		m.put(noteAt+12+uint64(i), 1, uint64(b))
	}
}

// at returns the rest of the page at an address.
func (m *model) at(address uint64) []byte {
	if m.pages[address/pageSize] == nil {
		m.pages[address/pageSize] = new([pageSize]byte)
	}
	return m.pages[address/pageSize][address%pageSize:]
}

func (m *model) put(address uint64, size int, value uint64) {
	copy(m.at(address), le.AppendUint64(nil, value)[:size])
}

func (m *model) mapPage(from, to uint64, level int) {
	slot := func(table uint64, level int) uint64 { return table + from>>(12+9*level)%512*8 }
	table := uint64(topAt)
	for l := m.levels - 1; l > level; l-- {
		if le.Uint64(m.at(slot(table, l))) == 0 {
			m.put(slot(table, l), 8, m.tables|0x63)
			m.tables += pageSize
		}
		table = le.Uint64(m.at(slot(table, l))) &^ 0xfff
	}
	m.put(slot(table, level), 8, 1<<63|to|0x1e3) // in a small page, the bit for large ones means something else
}

// record returns the physical address of a page's record.
func (m *model) record(page uint64) uint64 {
	if m.scatter {
		return recordsAt + page*recordBytes ^ 2*pageSize
	}
	return recordsAt + page*recordBytes
}

func (m *model) free(page, order uint64) {
	for i := range uint64(1) << order {
		m.put(m.record(page+i)+mapCountAt, 4, uint64(notMapped))
	}
	m.put(m.record(page)+mapCountAt, 4, uint64(m.marker))
	m.put(m.record(page)+orderAt, 8, order)
}

func (m *model) ReadAt(dst []byte, offset int64) (int, error) {
	if offset < 0 || offset+int64(len(dst)) > m.size {
		panic("a read beyond the memory")
	}
	m.reads++
	m.bytesRead += int64(len(dst))
	clear(dst)
	for done := int64(0); done < int64(len(dst)); done += pageSize - (offset+done)%pageSize {
		if page := m.pages[uint64(offset+done)/pageSize]; page != nil {
			copy(dst[done:], page[(offset+done)%pageSize:])
		}
	}
	return len(dst), nil
}

func TestItFindsExactlyTheFreeBlocks(t *testing.T) {
	for seed := range uint64(16) {
		random := rand.New(rand.NewPCG(seed, 0))
		size := []int64{200 << 20, 3300 << 20}[seed&1]
		m := newModel(size, 4+int(seed>>1&1), []int32{oldMarker, newMarker}[seed>>2&1], seed>>3 == 1)
		var want []Run
		for page := int64(0); page < size/pageSize; {
			order := random.Uint64N(11)
			for page%(1<<order) != 0 {
				order--
			}
			// Most free pages are near the two ends, where the mistakes would be, and the gap.
			if fromGap := page - gapStart/pageSize; random.IntN(2) == 0 && (page < 1<<12 || size/pageSize-page < 1<<13 || -4096 < fromGap && fromGap < 4096) {
				frame := uint64(page)
				if fromGap >= 0 {
					frame += (gapEnd - gapStart) / pageSize
				}
				m.free(frame, order)
				if last := len(want) - 1; last < 0 || want[last].First+want[last].Count != page {
					want = append(want, Run{First: page})
				}
				want[len(want)-1].Count += 1 << order
			}
			page += 1 << order
		}
		got, err := Find(m, size, noteAt)
		if err != nil || !slices.Equal(got, want) {
			t.Fatalf("seed %d: got %v and %v, want %v", seed, got, err, want)
		}
		if limit := 16 + 4*size>>sectionBits; !m.scatter && m.reads > limit {
			t.Errorf("seed %d: %d reads, and %d should do", seed, m.reads, limit)
		}
	}
}

func TestAnythingUnexpectedIsAnError(t *testing.T) {
	note := func(from, to string) func(*model) {
		return func(m *model) { m.setNote(strings.Replace(m.note(), from, to, 1)) }
	}
	const size, lastPage = 200<<20 + pageSize, 200 << 20 / pageSize
	for want, damage := range map[string]func(*model){
		"none at 0x1000":           func(m *model) { m.put(noteAt+12, 1, 'X') },
		"there is none":            func(m *model) { m.put(noteAt+4, 4, 1<<31) },
		"page.private":             note("OFFSET(page.private)=40\n", ""),
		"page._mapcount":           note("_mapcount)=48", "_mapcount)=61"),
		"SIZE(page)":               note("SIZE(page)=64", "SIZE(page)=1000000"),
		"sme_mask":                 note("sme_mask)=0\n", "sme_mask)=0"),
		"PAGESIZE":                 note("=4096", "=65536"),
		"a count that a page":      note("=-129", "=-1"),
		"no memory at":             note("=-16777216", "=1099511627776"),
		"a page table cannot":      note("=-16777216", "=-16777215"),
		"not an address":           func(m *model) { m.put(listAt, 8, 0x1000) },
		"no page at":               note("l5_enabled)=0", "l5_enabled)=1"),
		"not one array":            func(m *model) { m.put(sectionsAt+16, 8, recordArray+1<<30|0xf) },
		"page 1024 cannot":         func(m *model) { m.put(m.record(1024)+orderAt, 8, 1<<40) },
		"of order 11":              func(m *model) { m.free(2048, 11) },
		"page 3 cannot":            func(m *model) { m.free(3, 1) },
		"page 18432 cannot":        func(m *model) { m.free(lastPage, 1) },
		"page 1024 is in use":      func(m *model) { m.put(m.record(1024)+refCountAt, 4, 1) },
		"page 1027 is in use":      func(m *model) { m.put(m.record(1027)+refCountAt, 4, 1) },
		"page 1028 is in use, and": func(m *model) { m.put(m.record(1024)+orderAt, 8, 3) }, // an order that is not yet written
	} {
		m := newModel(size, 4, oldMarker, false)
		m.free(1024, 2)
		damage(m)
		if free, err := Find(m, size, noteAt); free != nil || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v and %v, want an error with %q", free, err, want)
		}
	}
}

func TestAMonitorWithAnotherGapIsRefused(t *testing.T) {
	m := newModel(4<<30, 4, oldMarker, false)
	m.put(sectionsAt+gapStart>>sectionBits*16, 8, recordArray|0xf)
	if _, err := Find(m, m.size, noteAt); !strings.Contains(fmt.Sprint(err), "should have devices") {
		t.Fatal(err)
	}
}

type unreadable struct{ err error }

func (u unreadable) ReadAt([]byte, int64) (int, error) { return 0, u.err }

func TestAFailedReadIsReported(t *testing.T) {
	gone := errors.New("the monitor has ended")
	if _, err := Find(unreadable{gone}, 1<<20, noteAt); !errors.Is(err, gone) {
		t.Fatal(err)
	}
}

// FuzzFind changes the note, and any words of the pages that the model has filled.
func FuzzFind(f *testing.F) {
	const size = 8 << 20
	f.Add(newModel(size, 4, oldMarker, false).note(), uint64(noteAt), []byte{})
	f.Add(newModel(size, 5, newMarker, false).note(), uint64(noteAt), []byte("\x02\x00\x00\x63\x30\x00\x00\x00\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, note string, layout uint64, edits []byte) {
		m := newModel(size, 4, oldMarker, false)
		m.free(64, 3)
		m.setNote(note[:min(len(note), pageSize)])
		pages := []uint64{noteAt, topAt, listAt, sectionsAt, m.record(64)}
		for page := uint64(tablesAt); page < m.tables; page += pageSize {
			pages = append(pages, page)
		}
		for ; len(edits) >= 11; edits = edits[11:] {
			m.put(pages[int(edits[0])%len(pages)]+uint64(le.Uint16(edits[1:]))%512*8, 8, le.Uint64(edits[3:]))
		}
		free, err := Find(m, size, layout)
		if err != nil && free != nil || m.bytesRead > size/4 {
			t.Fatalf("got %v and %v, after reading %d bytes", free, err, m.bytesRead)
		}
		end := int64(-1)
		for _, run := range free {
			if run.First <= end || run.Count <= 0 || run.First+run.Count > size/pageSize {
				t.Fatalf("%v is not in order, merged and within the memory", free)
			}
			end = run.First + run.Count
		}
	})
}
