package archives

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"slices"
	"strings"
	"testing"
)

// Bad is an archive that must be refused under the default limits.
type Bad struct {
	Name string
	Data []byte
	// Strict is set if only strict mode refuses it.
	Strict bool
	// Member is the member that the error names, and Reason is part of its reason.
	Member, Reason string
}

// Hostile returns the table of bad archives. Most start with a harmless file,
// "first", which must not be left behind. Those that try to escape aim at the
// absolute path outside: pass a directory of the test's own, and check that it
// stays as it is. It should hold a file named "victim".
func Hostile(t testing.TB, outside string) []Bad {
	t.Helper()
	tar := func(members ...Member) []byte {
		return Tar(append([]Member{File("first", "harmless")}, members...)...)
	}
	bad := func(name, member, reason string, members ...Member) Bad {
		return Bad{Name: name, Data: tar(members...), Member: member, Reason: reason}
	}
	strict := func(b Bad) Bad { b.Strict = true; return b }
	raw := func(name, reason string, data []byte) Bad { return Bad{Name: name, Data: data, Reason: reason} }
	sparse01 := func(size, extents string) Member { return PAX("GNU.sparse.size", size, "GNU.sparse.map", extents) }
	sparse10 := PAX("GNU.sparse.major", "1", "GNU.sparse.minor", "0", "GNU.sparse.realsize", "4096")
	block := func(s string) string { return s + strings.Repeat("\x00", 512-len(s)) }
	flip := func(p []byte, at int) []byte { p = slices.Clone(p); p[(at+len(p))%len(p)] ^= 1; return p }
	global := func(m Member) Member { m.Type = 'g'; return m }

	victim := outside + "/victim"
	climb := strings.Repeat("../", 20) + victim[1:]
	long, deep, wide := strings.Repeat("n", 256), strings.Repeat("d/", 1024)+"f", strings.Repeat(strings.Repeat("w", 200)+"/", 21)+"f"
	good := tar(File("second", "data"))
	gz, zst, xz, bz := Compress(t, "gzip", good), Compress(t, "zstd", good), Compress(t, "xz", good), Compress(t, "bzip2", good)

	return []Bad{
		bad("absolute name", victim, "absolute", File(victim, "x")),
		bad("parent name", climb, `".."`, File(climb, "x")),
		bad("parent inside", "a/../b", `".."`, File("a/../b", "x")),
		bad("parent in PAX path", climb, `".."`, PAX("path", climb), File("fine", "x")),
		bad("parent in sparse name", climb, `".."`, PAX("GNU.sparse.name", climb), File("fine", "x")),
		bad("NUL in name", "a\x00b", "NUL", PAX("path", "a\x00b"), File("fine", "x")),
		bad("empty name", "", "empty", File("", "x")),
		bad("escapes in name", "/\x1b[2J\n", "absolute", File("/\x1b[2J\n", "x")),
		bad("beneath symlink", "s/victim", "beneath the symlink", Symlink("s", outside), File("s/victim", "x")),
		bad("far beneath symlink", "./s//a/b", "beneath the symlink", Symlink("s", outside), Dir("./s//a/b")),
		bad("beneath file", "first/a", "beneath the file", File("first/a", "x")),
		bad("symlink over parent", "s", "same name", File("s/victim", "x"), Symlink("s", outside)),
		bad("directory over symlink", "s/", "same name", Symlink("s", outside), Dir("s/")),
		bad("directory over file", "first", "same name", Dir("first")),
		bad("file over directory", "d", "same name", Dir("d"), File("d", "x")),
		bad("root symlink", ".", "root must be a directory", Symlink(".", outside)),
		bad("root file", ".", "root must be a directory", File(".", "x")),
		bad("hard link absolute", "h", "absolute", HardLink("h", victim)),
		bad("hard link parent", "h", `".."`, HardLink("h", climb)),
		bad("hard link forward", "h", "not an earlier file", HardLink("h", "later"), File("later", "x")),
		bad("hard link to itself", "h", "not an earlier file", HardLink("h", "h")),
		bad("hard link to directory", "h", "is a directory", Dir("d"), HardLink("h", "d")),
		bad("beneath hard link to symlink", "h/victim", "beneath the symlink", Symlink("s", outside), HardLink("h", "s"), File("h/victim", "x")),
		bad("hard link through symlink", "h", "not an earlier file", Symlink("s", outside), HardLink("h", "s/victim")),
		bad("beneath hard link to replaced file", "h/victim", "beneath the symlink", Symlink("first", outside), HardLink("h", "first"), File("h/victim", "x")),
		bad("character device", "c", "devices", Member{Type: '3', Name: "c", Raw: map[int]string{329: "0000001", 337: "0000003"}}),
		bad("block device", "b", "devices", Member{Type: '4', Name: "b"}),
		bad("unknown type", "u", "not supported", Member{Type: 'Z', Name: "u"}),
		bad("volume continuation", "m", "multi-volume", Member{Type: 'M', Name: "m"}),
		bad("symlink with data", "", "damaged", Member{Type: '2', Name: "s", Link: "x", Data: "x"}),
		bad("empty symlink", "s", "empty", Symlink("s", "")),
		bad("long symlink", "s", "4095", Symlink("s", strings.Repeat("t", 4096))),
		bad("long component", long, "255", File(long, "x")),
		bad("deep name", deep, "--max-depth", File(deep, "x")),
		bad("long name", wide, "--max-name-length", File(wide, "x")),
		bad("huge size", "f", "--max-bytes", Member{Name: "f", Size: 1 << 50}),
		bad("negative size", "f", "invalid size", Member{Name: "f", Size: -1}),
		bad("overflowing size", "f", "invalid size", PAX("size", "9223372036854775807"), File("f", "")),
		bad("huge owner", "f", "invalid uid", PAX("uid", "4294967296"), File("f", "")),
		bad("bad time", "f", "invalid mtime", PAX("mtime", "noon"), File("f", "")),
		bad("short data", "f", "truncated", Member{Name: "f", Size: 1 << 20}),
		bad("huge PAX header", "", "larger than", Member{Type: 'x', Name: "pax", Size: 1 << 32}),
		bad("bad PAX length", "", "wrong length", Member{Type: 'x', Name: "pax", Data: "99 a=b\n"}, File("f", "")),
		bad("endless PAX headers", "", "extension headers", slices.Repeat([]Member{PAX("a", "b")}, 100)...),
		bad("PAX header alone", "", "no member", PAX("path", "f")),
		bad("global path", "", "global", global(PAX("path", "other")), File("f", "")),
		bad("sparse overlap", "f", "overlap", sparse01("10", "0,2,1,2"), File("f", "abcd")),
		bad("sparse past end", "f", "outside the file", sparse01("10", "9,4"), File("f", "abcd")),
		bad("sparse overflow", "f", "outside the file", sparse01("10", "9223372036854775807,4"), File("f", "abcd")),
		bad("sparse wrong total", "f", "add up", sparse01("10", "0,2"), File("f", "abcd")),
		bad("sparse odd map", "f", "sparse map", sparse01("10", "0,4,8"), File("f", "abcd")),
		bad("sparse huge count", "f", "extents", sparse10, File("f", block("99999999999\n"))),
		bad("sparse short map", "f", "sparse map", sparse10, File("f", block("2\n0\n1\n"))),
		strict(bad("absolute symlink", "s", "absolute", Symlink("s", outside))),
		strict(bad("climbing symlink", "d/s", "leaves the root", Symlink("d/s", "../../x"))),
		strict(bad("climb through symlink", "s", "could leave", Symlink("d/up", ".."), Symlink("s", "d/up/.."))),
		strict(bad("climb through later symlink", "d/up", "could leave", Symlink("s", "d/up/.."), Symlink("d/up", ".."))),
		strict(bad("symlink moved up by a hard link", "h", "hard link to a symlink", Symlink("d/s", "../x"), HardLink("h", "d/s"))),
		raw("damaged first header", "checksum", flip(good, 3)),
		raw("damaged header", "checksum", flip(good, 1024+3)),
		raw("no end marker", "--allow-unterminated", good[:len(good)-1024]),
		raw("half an end marker", "--allow-unterminated", good[:len(good)-512]),
		raw("joined archives", "follows the end marker", slices.Concat(good, good)),
		raw("joined to a compressed archive", "follows the end marker", slices.Concat(good, gz)),
		raw("last header wiped", "follows the end marker", slices.Concat(good[:1024], make([]byte, 1024), good[1536:])),
		raw("zeros, then data", "follows the end marker", append(make([]byte, 4096), "data"...)),
		raw("gzip checksum", "damaged", flip(gz, -6)),
		raw("zstd checksum", "damaged", flip(zst, -2)),
		raw("xz footer", "damaged", flip(xz, -12)),
		raw("bzip2 checksum", "damaged", flip(bz, -3)),
		raw("text after gzip", "damaged", append(slices.Clone(gz), "some more text"...)),
		raw("text after zstd", "damaged", append(slices.Clone(zst), "some more text"...)),
		raw("zstd window", "window", []byte("\x28\xb5\x2f\xfd\x00\xa8\x01\x00\x00")),
		raw("xz dictionary", "window", hugeDictionary(xz)),
		raw("compressed twice", "twice", Compress(t, "gzip", gz)),
		raw("empty", "empty", nil),
		raw("compressed nothing", "empty", Compress(t, "gzip", nil)),
		raw("zip", "zip file", zipFile(t)),
		raw("HTML", "HTML page", []byte("\ufeff\r\n<!DOCTYPE html><title>404</title>"+strings.Repeat("<p>gone</p>", 99))),
		raw("S3 error", "XML document", []byte(`<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>`)),
		raw("text", "not a tar archive", bytes.Repeat([]byte("hello\n"), 200)),
	}
}

// hugeDictionary makes the first block of an xz file ask for 3 GiB.
func hugeDictionary(xz []byte) []byte {
	xz = slices.Clone(xz)
	header := xz[12 : 12+4*int(xz[12])]
	header[bytes.LastIndex(header, []byte{0x21, 1})+2] = 39
	binary.LittleEndian.PutUint32(xz[12+len(header):], crc32.ChecksumIEEE(header))
	return xz
}

func zipFile(t testing.TB) []byte {
	var buf bytes.Buffer
	w := zip.NewWriter(&buf)
	_, err := w.Create("file")
	if err := errors.Join(err, w.Close()); err != nil {
		t.Fatal(err)
	}
	return buf.Bytes()
}

// Bomb returns a zstd archive of one file, "bomb", of size zeros. It takes 32 KiB
// for each GiB. size must be a multiple of 128 KiB.
func Bomb(size int64) []byte {
	return Inflate(Member{Name: "bomb", Size: size}.Append(nil), size+128<<10)
}

// Inflate returns a zstd stream of head, up to 128 KiB, and then that many
// zeros, a multiple of 128 KiB.
func Inflate(head []byte, zeros int64) []byte {
	n := len(head) << 3
	out := append([]byte{0x28, 0xb5, 0x2f, 0xfd, 0, 0x38, byte(n), byte(n >> 8), byte(n >> 16)}, head...)
	out = append(out, bytes.Repeat([]byte{0x02, 0, 0x10, 0}, int(zeros>>17))...)
	return append(out, 1, 0, 0)
}
