package merge

import (
	"bytes"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/binary"
)

// maxGitIndex bounds the index files that are read. A larger one that differs counts as changed.
const maxGitIndex = 32 << 20

// sameGitIndex reports whether two index files of git stage the same things. They may differ in what
// they remember of the working files, which every `git status` brings up to date.
func sameGitIndex(a, b []byte) bool {
	for _, hashSize := range [...]int{sha1.Size, sha256.Size} {
		if x := stagedIn(a, hashSize); x != nil {
			return bytes.Equal(x, stagedIn(b, hashSize))
		}
	}
	return false
}

// stagedIn returns an index without its times, inodes, sizes and caches, or nil if it is not one of
// versions 2 to 4 with hashes of that size.
func stagedIn(index []byte, hashSize int) (staged []byte) {
	const (
		header, stat, modeAt = 12, 40, 24
		extendedFlag         = 0x40
	)
	if len(index) < header+hashSize || string(index[:4]) != "DIRC" {
		return nil
	}
	version, count := binary.BigEndian.Uint32(index[4:]), binary.BigEndian.Uint32(index[8:])
	if version < 2 || version > 4 {
		return nil
	}
	staged, rest := bytes.Clone(index[4:header]), index[header:len(index)-hashSize]
	for range count {
		nameAt := stat + hashSize + 2
		if len(rest) >= nameAt && rest[nameAt-2]&extendedFlag != 0 {
			nameAt += 2
		}
		if version == 4 { // the name starts with a number, which says how much of the last one it drops
			for nameAt < len(rest) && rest[nameAt] >= 0x80 {
				nameAt++
			}
			nameAt++
		}
		length := bytes.IndexByte(rest[min(nameAt, len(rest)):], 0)
		end := nameAt + length + 1
		if version < 4 {
			end = (end + 7) &^ 7
		}
		if length < 0 || end > len(rest) {
			return nil
		}
		staged, rest = append(append(staged, rest[modeAt:modeAt+4]...), rest[stat:end]...), rest[end:]
	}
	for len(rest) > 0 {
		if len(rest) < 8 || uint64(binary.BigEndian.Uint32(rest[4:])) > uint64(len(rest)-8) {
			return nil
		}
		end := 8 + int(binary.BigEndian.Uint32(rest[4:]))
		if isCache := rest[0] >= 'A' && rest[0] <= 'Z'; !isCache {
			staged = append(staged, rest[:end]...)
		}
		rest = rest[end:]
	}
	return staged
}
