package tarutil

import (
	"bytes"
	"fmt"
	"strings"
)

// Compression names how an archive is compressed.
type Compression string

// A Reader accepts all of these. A Writer writes the first three.
const (
	Plain Compression = "none"
	Gzip  Compression = "gzip"
	Zstd  Compression = "zstd"
	Xz    Compression = "xz"
	Bzip2 Compression = "bzip2"
	LZ4   Compression = "lz4"
)

// CompressionForName returns the compression that the extension of a file name or key implies. For
// an unknown extension it returns "", which leaves the choice to the Writer. It fails for the
// extension of a format that a Writer cannot produce.
func CompressionForName(name string) (Compression, error) {
	dot := strings.LastIndexByte(name, '.')
	if dot < 0 {
		return "", nil
	}
	switch suffix := strings.ToLower(name[dot:]); suffix {
	case ".tar":
		return Plain, nil
	case ".gz", ".tgz":
		return Gzip, nil
	case ".zst", ".zstd", ".tzst":
		return Zstd, nil
	case ".xz", ".txz", ".bz2", ".tbz", ".tbz2", ".tb2", ".bz3", ".lz", ".tlz", ".lz4", ".tlz4", ".lzma", ".lzo", ".tzo", ".lrz",
		".br", ".sz", ".z", ".taz", ".zip", ".7z", ".rar":
		return "", fmt.Errorf("cannot write a %s archive: end the name in .tar.zst, .tar.gz or .tar", suffix)
	}
	return "", nil
}

func startsWithHeader(head []byte) bool {
	return len(head) >= blockSize && (*block)(head).checksumOK()
}

// detect identifies the compression from the first bytes. It checks for a tar header first, because
// a member's name can start with any magic number.
func detect(head []byte) Compression {
	has := func(magic string) bool { return bytes.HasPrefix(head, []byte(magic)) }
	switch {
	case startsWithHeader(head):
		return Plain
	case has("\x1f\x8b"):
		return Gzip
	case has(lz4Magic), has(lz4LegacyMagic):
		return LZ4
	case isSkippable(head) && len(head) >= 8 && skippableLength(head) < int64(len(head)) && detect(head[skippableLength(head):]) == LZ4:
		return LZ4
	case has("\x28\xb5\x2f\xfd"), isSkippable(head):
		return Zstd
	case has("\xfd7zXZ\x00"):
		return Xz
	case has("BZh"):
		return Bzip2
	}
	return Plain
}

// otherCompressors and otherArchives map magic numbers to the formats that a Reader does not
// support. No magic number is a prefix of another.
var (
	otherCompressors = map[string]string{
		"LZIP": "lzip", "\x5d\x00\x00": "lzma", "\x1f\x9d": "compress", "\x1f\x1e": "pack", "\x89LZO": "lzop", "LRZI": "lrzip",
		"BZ3v1": "bzip3", "\xff\x06\x00\x00sNaPpY": "snappy", "\xff\x06\x00\x00S2sTwO": "s2", "bvx2": "lzfse",
		"\x78\x01": "zlib", "\x78\x5e": "zlib", "\x78\x9c": "zlib", "\x78\xda": "zlib",
	}
	otherArchives = map[string]string{
		"PK\x03\x04": "a zip file", "PK\x05\x06": "a zip file", "PK\x07\x08": "a zip file", "7z\xbc\xaf\x27\x1c": "a 7z file",
		"Rar!\x1a\x07": "a RAR file", "07070": "a cpio archive", "!<arch>\n": "an ar archive or a Debian package",
		"\xed\xab\xee\xdb": "an RPM package", "hsqs": "a squashfs image",
	}
)

func nameByMagic(names map[string]string, head []byte) string {
	for magic, name := range names {
		if bytes.HasPrefix(head, []byte(magic)) {
			return name
		}
	}
	return ""
}

// describeForeign explains what an input that is not a tar stream appears to be.
func describeForeign(head []byte) string {
	text := strings.ToLower(strings.TrimLeft(strings.TrimPrefix(string(head), "\ufeff"), " \t\r\n"))
	compressor, archive := nameByMagic(otherCompressors, head), nameByMagic(otherArchives, head)
	const download = ", not a tar archive; a download probably failed, so check its address and credentials"
	switch {
	case len(head) == 0:
		return "the input is empty, not a tar archive; check the command or download that made it"
	case compressor != "":
		return "this is compressed with " + compressor + ", which is not supported; decompress it first"
	case archive != "":
		return "this is " + archive + ", not a tar archive; unpack it and make a tar archive of its files"
	case detect(head) != Plain:
		return "this is compressed twice; decompress it once first"
	// This comes after the magic numbers, because a fast compressor leaves "ustar" readable.
	case bytes.Contains(head, []byte("ustar")) && bytes.IndexByte(head, 0) >= 0 && len(head) == blockSize:
		return "the first header is damaged: its checksum is wrong"
	case strings.HasPrefix(text, "<") && (strings.Contains(text, "html") || strings.Contains(text, "<head") || strings.Contains(text, "<body")):
		return "this is an HTML page" + download
	case strings.HasPrefix(text, "<"):
		return "this is an XML document" + download
	case strings.HasPrefix(text, "{"):
		return "this is a JSON document" + download
	case strings.HasPrefix(text, "version https://git-lfs"):
		return "this is a Git LFS pointer, not a tar archive; fetch the real file with git lfs pull"
	case len(head) < blockSize:
		return "this is not a tar archive, or is truncated inside its first header"
	}
	return "this is not a tar archive, plain or in gzip, zstd, xz, bzip2 or lz4"
}
