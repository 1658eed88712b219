// Package archives makes archives for tests: by hand, with other programs, and
// hostile ones. It shares no code with tarutil, so that it can judge it.
package archives

import (
	"fmt"
	"strconv"
	"strings"
)

// Member is one header and its data, written with no check at all.
type Member struct {
	// Type is the type flag; 0 stands for a regular file.
	Type             byte
	Name, Link, Data string
	// Size, if not zero, is what the header claims in place of len(Data).
	Size int64
	// Mode defaults to 0644, or 0755 for a directory.
	Mode int64
	// Raw overwrites the header at these offsets, before its checksum is taken.
	Raw map[int]string
}

// File returns a regular file.
func File(name, data string) Member { return Member{Name: name, Data: data} }

// Dir returns a directory.
func Dir(name string) Member { return Member{Type: '5', Name: name} }

// Symlink returns a symlink.
func Symlink(name, target string) Member { return Member{Type: '2', Name: name, Link: target} }

// HardLink returns a hard link.
func HardLink(name, target string) Member { return Member{Type: '1', Name: name, Link: target} }

// PAX returns an extended header for the next member, from keys and values in turn.
func PAX(pairs ...string) Member {
	var data strings.Builder
	for ; len(pairs) > 0; pairs = pairs[2:] {
		record := " " + pairs[0] + "=" + pairs[1] + "\n"
		n := len(record)
		for n != len(record)+len(strconv.Itoa(n)) {
			n++
		}
		data.WriteString(strconv.Itoa(n) + record)
	}
	return Member{Type: 'x', Name: "pax", Data: data.String()}
}

// Append adds the blocks of m to an archive. A long name or link goes in a GNU header.
func (m Member) Append(archive []byte) []byte {
	if len(m.Name) > 100 {
		archive = Member{Type: 'L', Name: "long", Data: m.Name}.Append(archive)
	}
	if len(m.Link) > 100 {
		archive = Member{Type: 'K', Name: "long", Data: m.Link}.Append(archive)
	}
	if m.Size == 0 {
		m.Size = int64(len(m.Data))
	}
	if m.Mode == 0 {
		if m.Mode = 0o644; m.Type == '5' {
			m.Mode = 0o755
		}
	}
	var h [512]byte
	copy(h[:100], m.Name)
	copy(h[100:], fmt.Sprintf("%07o\x000000000\x000000000\x00%011o\x00%011o\x00        ", m.Mode, m.Size&(1<<33-1), 1_700_000_000))
	if m.Size>>33 != 0 {
		for i := range 12 {
			h[135-i] = byte(m.Size >> (8 * i))
		}
		h[124] |= 0x80
	}
	h[156] = max(m.Type, '0')
	copy(h[157:257], m.Link)
	copy(h[257:], "ustar\x0000")
	for offset, text := range m.Raw {
		copy(h[offset:], text)
	}
	sum := 0
	for _, c := range h {
		sum += int(c)
	}
	copy(h[148:], fmt.Sprintf("%06o\x00", sum))
	archive = append(append(archive, h[:]...), m.Data...)
	return append(archive, make([]byte, -len(m.Data)&511)...)
}

// Tar returns an archive of members, with its end marker.
func Tar(members ...Member) (archive []byte) {
	for _, m := range members {
		archive = m.Append(archive)
	}
	return append(archive, make([]byte, 1024)...)
}

// Cuts returns the lengths at which to cut a plain or zstd archive: every tar
// block, or every zstd frame and block, and one byte to either side of each.
func Cuts(archive []byte) (cuts []int) {
	add := func(at int) {
		for n := max(at-1, 0); n <= at+1 && n < len(archive); n++ {
			cuts = append(cuts, n)
		}
	}
	if !strings.HasPrefix(string(archive), "\x28\xb5\x2f\xfd") {
		for at := 0; at <= len(archive); at += 512 {
			add(at)
		}
		return cuts
	}
	for at := 0; at < len(archive); {
		add(at)
		flags := archive[at+4]
		sizeBytes, window := []int{0, 2, 4, 8}[flags>>6], 1
		if flags&0x20 != 0 {
			sizeBytes, window = max(sizeBytes, 1), 0
		}
		at += 5 + window + []int{0, 1, 2, 4}[flags&3] + sizeBytes
		for last := false; !last; {
			add(at)
			h := int(archive[at]) | int(archive[at+1])<<8 | int(archive[at+2])<<16
			size := h >> 3
			if last = h&1 != 0; h&6 == 2 {
				size = 1
			}
			at += 3 + size
		}
		if flags&4 != 0 {
			add(at)
			at += 4
		}
	}
	add(len(archive))
	return cuts
}
