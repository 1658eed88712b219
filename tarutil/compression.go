package tarutil

import (
	"bytes"
	"fmt"
	"strings"
)

// Compression names how an archive is compressed.
type Compression string

// A Reader takes all of these. A Writer writes the first three.
const (
	Plain Compression = "none"
	Gzip  Compression = "gzip"
	Zstd  Compression = "zstd"
	Xz    Compression = "xz"
	Bzip2 Compression = "bzip2"
)

// CompressionForName returns the compression that a file name or key asks for.
// For a name that does not say, it returns "", which leaves the choice to the
// Writer. It fails for a name that promises a format no Writer produces.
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
	case ".xz", ".txz", ".bz2", ".tbz", ".tbz2", ".lz", ".lz4", ".lzma", ".zip", ".7z":
		return "", fmt.Errorf("cannot write a %s archive: end the name in .tar.zst, .tar.gz or .tar", suffix)
	}
	return "", nil
}

func startsWithHeader(head []byte) bool {
	return len(head) >= blockSize && (*block)(head).checksumOK()
}

// detect looks for a tar header first, since a member's name can start like
// any magic number.
func detect(head []byte) Compression {
	has := func(magic string) bool { return bytes.HasPrefix(head, []byte(magic)) }
	switch {
	case startsWithHeader(head):
		return Plain
	case has("\x1f\x8b"):
		return Gzip
	case has("\x28\xb5\x2f\xfd"), len(head) >= 4 && head[0]&0xf0 == 0x50 && string(head[1:4]) == "\x2a\x4d\x18":
		return Zstd
	case has("\xfd7zXZ\x00"):
		return Xz
	case has("BZh"):
		return Bzip2
	}
	return Plain
}

// describeForeign says what the start of something other than a tar stream is.
func describeForeign(head []byte) string {
	text := strings.ToLower(strings.TrimLeft(strings.TrimPrefix(string(head), "\ufeff"), " \t\r\n"))
	has := func(magic string) bool { return bytes.HasPrefix(head, []byte(magic)) }
	const repack = ", not a tar archive; unpack it and make a tar archive of its files"
	const download = ", not a tar archive; a download probably failed, so check its address and credentials"
	switch {
	case len(head) == 0:
		return "the input is empty, not a tar archive; check the command or download that made it"
	case bytes.Contains(head, []byte("ustar")) && bytes.IndexByte(head, 0) >= 0 && len(head) == blockSize:
		return "the first header is damaged: its checksum is wrong"
	case has("PK\x03\x04"), has("PK\x05\x06"), has("PK\x07\x08"):
		return "this is a zip file" + repack
	case has("7z\xbc\xaf\x27\x1c"):
		return "this is a 7z file" + repack
	case has("Rar!\x1a\x07"):
		return "this is a RAR file" + repack
	case has("\x04\x22\x4d\x18"), has("LZIP"), has("\x1f\x9d"), has("\x5d\x00\x00"):
		return "this is compressed with lz4, lzip, lzma or compress, which is not supported; decompress it first"
	case detect(head) != Plain:
		return "this is compressed twice; decompress it once first"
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
	return "this is not a tar archive, plain or in gzip, zstd, xz or bzip2"
}
