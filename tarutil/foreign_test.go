package tarutil

import (
	"archive/tar"
	"bytes"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	ar "wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/trees"
)

func TestOddArchivesExtractAsWithGNUTar(t *testing.T) {
	t.Parallel()
	file, last := ar.File("f", "data"), ar.File("last", "more")
	owner := func(field string) ar.Member {
		return ar.Member{Name: "f", Raw: map[int]string{fieldUID.start: field, fieldGID.start: field}}
	}
	records := func(text string) ar.Member { return ar.Member{Type: 'x', Name: "pax", Data: text} }
	dataMap := string(formatDataMap([]Extent{{0, 4}}, 4096))
	for name, members := range map[string][]ar.Member{
		"no owner":                     {owner("\x80\x00\x00\x00\xff\xff\xff\xff")},
		"no owner in PAX":              {ar.PAX("uid", "4294967295", "gid", "4294967295"), file},
		"white space around a number":  {owner("\t0\njunk")},
		"text after a PAX time":        {ar.PAX("mtime", "12.5 UTC"), file},
		"blanks in a PAX header":       {records(" 12 \tpath=a\n  "), file},
		"leftovers in a PAX header":    {records("10 path=a\n\x00junk"), file},
		"size of a symlink":            {{Type: '2', Name: "s", Link: "last", Size: 4}},
		"size of a FIFO":               {{Type: '6', Name: "p", Size: 4}},
		"size of an old directory":     {{Name: "d/", Size: 4096, Mode: 0o755}},
		"hard link to a symlink":       {ar.Symlink("s", "last"), ar.HardLink("h", "s")},
		"hard link to a FIFO":          {{Type: '6', Name: "p"}, ar.HardLink("h", "p")},
		"symlink named twice":          {ar.Symlink("s", "last"), ar.HardLink("s", "s")},
		"root named /":                 {ar.Dir("/")},
		"root without a name":          {ar.Dir("")},
		"sparse 0.1 with realsize":     {ar.PAX("GNU.sparse.realsize", "4", "GNU.sparse.numblocks", "1", "GNU.sparse.map", "0,4"), file},
		"sparse 1.0 with the old size": {ar.PAX("GNU.sparse.major", "1", "GNU.sparse.minor", "0", "GNU.sparse.size", "4096"), ar.File("f", dataMap+"data")},
	} {
		t.Run(name, func(t *testing.T) {
			archive := ar.Tar(append(members, last)...)
			dir, _ := hydrate(t, archive, ReadOptions{})
			trees.Equal(t, ar.ExtractGNU(t, archive), dir, trees.Root)
		})
	}
}

func TestGoArchivesExtractAsWithGNUTar(t *testing.T) {
	t.Parallel()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	src := tree(t, "mkdir d; echo x > d/é"+strings.Repeat("n", 200))
	must(t, errors.Join(w.AddFS(os.DirFS(src)), w.Close()))
	dir, _ := hydrate(t, archive.Bytes(), ReadOptions{})
	trees.Equal(t, ar.ExtractGNU(t, archive.Bytes()), dir, trees.Root)
}

func TestNoOwnerLendsNoRights(t *testing.T) {
	dir, _ := hydrate(t, ar.Tar(ar.PAX("uid", "4294967295", "gid", "4294967295"), ar.Member{Name: "f", Mode: 0o6755}), ReadOptions{})
	wantEqual(t, "mode", sh(t, dir, "stat -c %a f"), "755\n")
}

func TestPAXTimesOfOtherLanguages(t *testing.T) {
	for text, millis := range map[string]int64{"1,5": 1500, "1.5e9": 1.5e12, "1.25E+2": 125000, "1e-05": 0, "-2.5e0": -2500} {
		got, ok := parsePAXTime(text)
		wantEqual(t, text+" is a time", ok, true)
		wantEqual(t, text, got.UnixMilli(), millis)
	}
	_, ok := parsePAXTime("1e99")
	wantEqual(t, "1e99 is a time", ok, false)
}

func TestXattrsThatLinuxCannotHoldAreReported(t *testing.T) {
	dir, s := hydrate(t, ar.Tar(ar.PAX("SCHILY.xattr.com.apple.ResourceFork", strings.Repeat("v", maxXattrValue+1),
		"SCHILY.xattr.user."+strings.Repeat("n", 255), "v", "SCHILY.xattr.user.kept", "v"), ar.File("f", "")), ReadOptions{})
	wantEqual(t, "attributes", sh(t, dir, "getfattr f"), "# file: f\nuser.kept\n\n")
	wantEqual(t, "changed", strings.TrimSuffix(paths(s.Changed), " ."), "f f")
}

func TestLeftoversAfterTheEndMarker(t *testing.T) {
	whole := ar.Tar(ar.File("f", "1"))
	for _, tail := range []string{"\n", strings.Repeat("\xaa", 8192), strings.Repeat("\x00", 8192) + "signature"} {
		got, s := listing(t, append(slices.Clip(whole), tail...), ReadOptions{})
		wantEqual(t, "entries", got, "f=1")
		wantEqual(t, "bytes left out", s.LeftOut.Bytes, int64(len(strings.TrimLeft(tail, "\x00"))))
	}
	wantRefusal(t, validate(t, append(whole, strings.Repeat("x", 1<<20)...), ReadOptions{}), "", "follows the end marker")
}

// A download into a file that was given its full size first ends in zeros if it fails.
func TestALongRunOfZerosAtTheEndIsReported(t *testing.T) {
	for padding, changed := range map[int]string{10240: "", 1 << 20: "."} {
		_, s := listing(t, append(ar.Tar(ar.File("f", "1")), make([]byte, padding)...), ReadOptions{})
		wantEqual(t, "changed", paths(s.Changed), changed)
	}
}

func TestUnterminatedArchives(t *testing.T) {
	allow := ReadOptions{AllowUnterminated: true}
	whole := ar.Tar(ar.File("a", "1"), ar.PAX("path", "b"), ar.File("x", "2"))
	const first, end = 2 * blockSize, 6 * blockSize
	for n := range len(whole) {
		err := validate(t, whole[:n], ReadOptions{})
		if offered := err != nil && strings.Contains(err.Error(), "--allow-unterminated"); err == nil || offered != (n == first || n >= end) {
			t.Fatalf("cut to %d bytes: %v", n, err)
		} else if err := validate(t, whole[:n], allow); offered != (err == nil) {
			t.Fatalf("cut to %d bytes, and allowed: %v", n, err)
		}
	}
	got, s := listing(t, ar.Compress(t, "gzip", whole[:end]), allow)
	wantEqual(t, "entries", got, "a=1 b=2")
	wantEqual(t, "changed", paths(s.Changed), ".")
	_, s = listing(t, whole, allow)
	wantEqual(t, "changed in a whole archive", paths(s.Changed), "")
	gz := ar.Compress(t, "gzip", whole[:end])
	wantRefusal(t, validate(t, gz[:len(gz)-4], allow), "", "gzip stream is truncated")
}

// lz4Of compresses data as bsdtar does, with zeros up to its next record.
func lz4Of(t testing.TB, data []byte, options string) []byte {
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/data", data, 0o600))
	return ar.Run(t, dir, nil, "bsdtar", "-cf", "-", "--format=raw", "--lz4", "--options", options, "data")
}

// legacyLZ4 is the format of lz4 -l, with data as literals in one block.
func legacyLZ4(data []byte) []byte {
	block := slices.Concat([]byte{0xf0}, bytes.Repeat([]byte{255}, (len(data)-15)/255), []byte{byte((len(data) - 15) % 255)}, data)
	return slices.Concat([]byte("\x02\x21\x4c\x18"), []byte{byte(len(block)), byte(len(block) >> 8), 0, 0}, block)
}

func TestLZ4(t *testing.T) {
	t.Parallel()
	plain := ar.Tar(ar.File("f", strings.Repeat("data", 50_000)))
	padded := lz4Of(t, plain, "lz4:stream-checksum")
	whole := bytes.TrimRight(padded, "\x00")
	for form, archive := range map[string][]byte{
		"whole": whole, "padded": padded, "one byte of padding": padded[:len(whole)+1],
		"linked blocks with checksums": lz4Of(t, plain, "lz4:block-size=4,lz4:block-dependence,lz4:block-checksum,lz4:!stream-checksum"),
		"two frames":                   slices.Concat(legacyLZ4(plain[:700]), lz4Of(t, plain[700:], "lz4:block-size=4")),
		"skippable frame":              slices.Concat([]byte("\x50\x2a\x4d\x18\x02\x00\x00\x00hi"), whole),
		"legacy":                       legacyLZ4(ar.Tar(ar.File("f", "1"))),
	} {
		s, err := Validate(t.Context(), iotest.OneByteReader(bytes.NewReader(archive)), ReadOptions{})
		if err != nil || s.Compression != LZ4 || s.Files != 1 {
			t.Errorf("%s: %+v, %v", form, s, err)
		}
	}
	for n := 4; n < len(whole); n += 1 + (len(whole)-n)/16 {
		if err := validate(t, whole[:n], ReadOptions{AllowUnterminated: true}); err == nil || !strings.Contains(err.Error(), "lz4 stream is truncated") {
			t.Errorf("cut to %d of %d bytes: %v", n, len(whole), err)
		}
	}
	wantRefusal(t, validate(t, append(slices.Clip(whole), "some more text"...), ReadOptions{}), "", "lz4 stream is damaged")
	whole[len(whole)-1] ^= 1
	wantRefusal(t, validate(t, whole, ReadOptions{}), "", "lz4 stream is damaged")
}

func FuzzLZ4(f *testing.F) {
	plain := ar.Tar(ar.File("f", "1"))
	f.Add(bytes.TrimRight(lz4Of(f, plain, "lz4:block-size=4,lz4:block-checksum"), "\x00"))
	f.Add(legacyLZ4(plain))
	f.Fuzz(func(t *testing.T, archive []byte) {
		err := validate(t, archive, ReadOptions{Limits: Limits{Bytes: 1 << 22}})
		if _, refused := errors.AsType[*Error](err); err != nil && !refused {
			t.Fatalf("neither accepted nor refused: %v", err)
		}
	})
}

// A fast compressor leaves "ustar" legible, which must not pass for a damaged header.
func TestOtherFormatsAreNamed(t *testing.T) {
	plain := ar.Tar(ar.File("f", "1"))
	for magic, name := range map[string]string{
		"LZIP\x01": "with lzip,", "\x5d\x00\x00\x80\x00": "with lzma,", "\x1f\x9d\x90": "with compress,", "\x89LZO\x00\r\n\x1a\n": "with lzop,",
		"LRZI": "with lrzip,", "\xff\x06\x00\x00sNaPpY": "with snappy,", "\xff\x06\x00\x00S2sTwO": "with s2,", "\x78\x9c": "with zlib,",
		"BZ3v1": "with bzip3,", "PK\x03\x04": "a zip file", "070701": "a cpio archive", "!<arch>\n": "an ar archive", "hsqs": "a squashfs image",
	} {
		wantRefusal(t, validate(t, append([]byte(magic), plain...), ReadOptions{}), "", name)
	}
	// xz with the filter for ARM64 code, or any other that is newer than the decoder.
	wantRefusal(t, validate(t, ar.Run(t, "", plain, "python3", "-c", `import lzma, sys, zlib
x = bytearray(lzma.compress(sys.stdin.buffer.read(), filters=[{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 0}]))
x[14] = 0x0a
x[20:24] = zlib.crc32(x[12:20]).to_bytes(4, "little")
sys.stdout.buffer.write(x)`), ReadOptions{}), "", "not supported; decompress it first")
	for _, name := range []string{"a.tar.br", "a.tar.lzo", "a.tar.Z", "a.tlz4"} {
		if c, err := CompressionForName(name); err == nil {
			t.Errorf("%s would be written with compression %q", name, c)
		}
	}
}
