package tarutil

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
)

var (
	errSparseMap   = errors.New("the sparse map is invalid")
	errManyExtents = fmt.Errorf("%w: it has more than %d extents", errSparseMap, maxExtents)
)

// readExtents sets the size and the extents of a file, which may be in any of GNU's four sparse
// formats, or not sparse.
func (s *scanner) readExtents(m *member, ext *extensions) (err error) {
	record := func(key string) string { return ext.records[paxSparse+key] }
	size := cmp.Or(record("realsize"), record("size")) // GNU tar takes either in any version
	var numbers []int64
	ok := false
	switch major := record("major"); {
	case s.block[typeflagAt] == 'S':
		m.Size, ok = parseNumber(s.block.at(fieldRealSize))
		numbers, err = s.readOldMap(m)
	case major == "1" && record("minor") == "0":
		m.Size, ok = parseDecimal(size)
		numbers, err = s.readDataMap(m)
	case major != "" && major != "0":
		return fmt.Errorf("%w: its version is not supported", errSparseMap)
	case record("map") != "":
		m.Size, ok = parseDecimal(size)
		numbers, err = parseCommaMap(record("map"))
	case record("size") != "" || record("numblocks") != "" || ext.sparse != nil:
		m.Size, ok = parseDecimal(size)
		numbers = ext.sparse
	case record("realsize") != "":
		return errSparseMap
	default:
		m.Size = m.stored
		if m.Size > 0 {
			m.extents = []Extent{{0, m.Size}}
		}
		return nil
	}
	if err != nil {
		return err
	}
	if !ok || m.Size < 0 || len(numbers)%2 != 0 {
		return errSparseMap
	}
	m.extents = make([]Extent, len(numbers)/2)
	for i := range m.extents {
		m.extents[i] = Extent{numbers[2*i], numbers[2*i+1]}
	}
	if !validExtents(m.extents, m.Size) {
		return fmt.Errorf("%w: its extents overlap or lie outside the file", errSparseMap)
	}
	if dataSize(m.extents) != m.stored {
		return fmt.Errorf("%w: it does not add up to the stored data", errSparseMap)
	}
	return nil
}

// readOldMap reads the old GNU format: four slots in the header, then blocks of
// 21, each followed by a byte that says whether another block comes.
func (s *scanner) readOldMap(m *member) (numbers []int64, err error) {
	const width = 12
	var more block
	for slots := s.block[386:483]; ; slots = more[:21*2*width+1] {
		for p := slots; len(p) > 2*width && p[width] != 0; p = p[2*width:] {
			offset, offsetOK := parseNumber(p[:width])
			length, lengthOK := parseNumber(p[width : 2*width])
			if !offsetOK || !lengthOK {
				return nil, errSparseMap
			}
			numbers = append(numbers, offset, length)
		}
		if len(numbers) > 2*maxExtents || m.headerBytes > maxExtents*32 {
			return nil, errManyExtents
		}
		if slots[len(slots)-1] == 0 {
			return numbers, nil
		}
		if _, err := s.in.readFull(more[:]); err != nil {
			return nil, err
		}
		m.headerBytes += blockSize
	}
}

// parseCommaMap reads PAX sparse 0.1.
func parseCommaMap(text string) (numbers []int64, err error) {
	for part := range strings.SplitSeq(text, ",") {
		n, ok := parseDecimal(part)
		if !ok {
			return nil, errSparseMap
		}
		numbers = append(numbers, n)
		if len(numbers) > 2*maxExtents {
			return nil, errManyExtents
		}
	}
	return numbers, nil
}

// readDataMap reads PAX sparse 1.0: whole blocks before the data, with a count and then offsets and
// lengths, one per line.
func (s *scanner) readDataMap(m *member) ([]int64, error) {
	const maxDigits = 20
	var (
		b       block
		rest    []byte
		digits  []byte
		numbers []int64
	)
	for len(numbers) == 0 || int64(len(numbers)) <= 2*numbers[0] {
		if len(rest) == 0 {
			if m.stored < blockSize {
				return nil, errSparseMap
			}
			if _, err := s.in.readFull(b[:]); err != nil {
				return nil, err
			}
			rest, m.stored, m.headerBytes = b[:], m.stored-blockSize, m.headerBytes+blockSize
		}
		c := rest[0]
		rest = rest[1:]
		if c != '\n' && len(digits) < maxDigits {
			digits = append(digits, c)
			continue
		}
		n, ok := parseDecimal(string(digits))
		if !ok || c != '\n' {
			return nil, errSparseMap
		}
		numbers, digits = append(numbers, n), digits[:0]
		if numbers[0] > maxExtents {
			return nil, errManyExtents
		}
	}
	return numbers[1:], nil
}

// storedExtents widens valid extents to whole blocks, because GNU tar starts each one on a block
// boundary. If there are more than a Reader accepts, it widens them further until enough have
// merged.
func storedExtents(extents []Extent, size int64) []Extent {
	for unit := int64(blockSize); ; unit *= 2 {
		var wide []Extent
		for _, e := range extents {
			if e.Length == 0 {
				continue
			}
			start, end := e.Offset&-unit, e.end()+min(-e.end()&(unit-1), size-e.end())
			if last := len(wide) - 1; last >= 0 && start <= wide[last].end() {
				wide[last].Length = end - wide[last].Offset
			} else {
				wide = append(wide, Extent{start, end - start})
			}
		}
		if len(wide) < maxExtents {
			return wide
		}
	}
}

// formatDataMap returns a PAX sparse 1.0 map. Its last, empty extent is what
// makes GNU tar extend a file that ends in a hole.
func formatDataMap(extents []Extent, size int64) (p []byte) {
	line := func(n int64) { p = append(strconv.AppendInt(p, n, 10), '\n') }
	line(int64(len(extents)) + 1)
	for _, e := range extents {
		line(e.Offset)
		line(e.Length)
	}
	line(size)
	line(0)
	return append(p, zeros[:padding(int64(len(p)))]...)
}
