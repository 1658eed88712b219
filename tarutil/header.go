package tarutil

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// headerEncoder encodes the headers of members. It adds a PAX header only for values that do not
// fit in a ustar header. The zero value is ready to use.
type headerEncoder struct {
	records []byte // of the last member
	out     []byte
	binary  bool // a name in records is not UTF-8
}

var typeflags = [...]byte{File: '0', Dir: '5', Symlink: '2', HardLink: '1', FIFO: '6', Whiteout: '3'}

// encode returns the header blocks for e, which are valid until the next call. stored is the number
// of bytes that follow them. If sparse is set, those start with a PAX sparse 1.0 map.
func (h *headerEncoder) encode(e *Entry, stored int64, sparse bool) []byte {
	h.records, h.out, h.binary = h.records[:0], h.out[:0], false
	var b block
	b[typeflagAt] = typeflags[e.Type]
	b.setNumber(fieldMode, int64(e.Mode&0o7777))
	h.setNames(&b, e, sparse)
	h.setNumber(&b, fieldUID, "uid", int64(e.UID))
	h.setNumber(&b, fieldGID, "gid", int64(e.GID))
	if sparse {
		// Python's tarfile loses its place after a sparse member with a size record.
		b.setNumber(fieldSize, stored)
	} else {
		h.setNumber(&b, fieldSize, "size", stored)
	}
	sec := e.ModTime.Unix()
	if !fieldModTime.fits(sec) || e.ModTime.Nanosecond() != 0 {
		h.add("mtime", formatPAXTime(e.ModTime))
	}
	if !fieldModTime.fits(sec) {
		sec = 0
	}
	b.setNumber(fieldModTime, sec)
	if _, name := splitPath(e.Path); e.Type == File && strings.HasPrefix(name, appleDoublePrefix) {
		h.add("comment", ownFileComment)
	}
	if e.Type == Whiteout {
		b.setNumber(fieldMajor, 0)
		b.setNumber(fieldMinor, 0)
	}
	if len(e.Xattrs) > 0 {
		h.addACLTexts(e)
		for _, name := range slices.Sorted(maps.Keys(e.Xattrs)) {
			h.add(paxXattr+escapeXattr.Replace(name), e.Xattrs[name])
		}
	}
	if h.binary {
		h.records = append(appendPAX(nil, "hdrcharset", "BINARY"), h.records...)
	}
	if size := int64(len(h.records)); size > 0 {
		x := paxHeader
		x.setNumber(fieldSize, size)
		x.seal()
		h.out = append(append(append(h.out, x[:]...), h.records...), zeros[:padding(size)]...)
	}
	b.seal()
	h.out = append(h.out, b[:]...)
	return h.out
}

// paxHeader is the same for every member, which makes it compress to nearly nothing.
var paxHeader = func() (b block) {
	copy(b.at(fieldName), "./PaxHeaders/member")
	b[typeflagAt] = 'x'
	b.setNumber(fieldMode, 0o644)
	for _, f := range []field{fieldUID, fieldGID, fieldModTime} {
		b.setNumber(f, 0)
	}
	return b
}()

func (h *headerEncoder) add(key, value string) { h.records = appendPAX(h.records, key, value) }

func (h *headerEncoder) addName(key, name string) {
	h.binary = h.binary || !utf8.ValidString(name)
	h.add(key, name)
}

func (h *headerEncoder) setNumber(b *block, f field, key string, n int64) {
	if !f.fits(n) {
		h.add(key, strconv.FormatInt(n, 10))
		n = 0
	}
	b.setNumber(f, n)
}

func (h *headerEncoder) setNames(b *block, e *Entry, sparse bool) {
	name := "./" + e.Path
	if e.Path == "." {
		name = "./"
	} else if e.Type == Dir {
		name += "/"
	}
	if sparse {
		h.add(paxSparse+"major", "1")
		h.add(paxSparse+"minor", "0")
		h.addName(paxSparse+"name", name)
		h.add(paxSparse+"realsize", strconv.FormatInt(e.Size, 10))
		// Use another name, so that a program without sparse support does not extract the map as
		// the file.
		_, base := splitPath(e.Path)
		copy(b.at(fieldName), "./GNUSparseFile.0/"+base)
	} else if !b.setName(name) {
		h.addName("path", name)
		// A truncated name that ends in a slash would mark a directory.
		copy(b.at(fieldName), strings.TrimRight(name[:fieldName.size], "/"))
	}
	link := e.Link
	if e.Type == HardLink {
		link = "./" + link
	}
	if copy(b.at(fieldLink), link) < len(link) {
		h.addName("linkpath", link)
	}
}

// setName stores name in the name and prefix fields, if it can be split to fit.
func (b *block) setName(name string) bool {
	if len(name) > fieldName.size {
		cut := strings.LastIndexByte(name[:min(len(name)-1, fieldPrefix.size+1)], '/')
		if cut <= 0 || len(name)-cut-1 > fieldName.size {
			return false
		}
		copy(b.at(fieldPrefix), name[:cut])
		name = name[cut+1:]
	}
	copy(b.at(fieldName), name)
	return true
}
