package boot

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/mikelolasagasti/xz"
	"github.com/pierrec/lz4/v4"
)

// Offsets in the header of the x86 boot protocol.
const (
	setupSectorsAt   = 0x1f1
	signatureAt      = 0x202
	versionPointerAt = 0x20e
	payloadOffsetAt  = 0x248
	payloadSizeAt    = 0x24c
	headerEnd        = 0x250

	sectorSize = 512
)

// maxUnpacked bounds a kernel or a module. Debian's kernel has about 50 MiB.
const maxUnpacked = 512 << 20

func isBzImage(image []byte) bool {
	return len(image) >= headerEnd && bytes.HasPrefix(image[signatureAt:], []byte("HdrS"))
}

// kernelRelease returns a bzImage's release, or "" for any other file.
func kernelRelease(image []byte) string {
	if !isBzImage(image) {
		return ""
	}
	at := min(len(image), sectorSize+int(binary.LittleEndian.Uint16(image[versionPointerAt:])))
	if end := bytes.IndexAny(image[at:], " \x00"); end > 0 {
		return string(image[at : at+end])
	}
	return ""
}

// unpackKernel returns the ELF kernel within a bzImage.
func unpackKernel(image []byte) ([]byte, error) {
	if !isBzImage(image) {
		return nil, errors.New("it is not a bzImage")
	}
	le := binary.LittleEndian
	start := (int64(image[setupSectorsAt])+1)*sectorSize + int64(le.Uint32(image[payloadOffsetAt:]))
	end := start + int64(le.Uint32(image[payloadSizeAt:]))
	if end-start < 4 || end > int64(len(image)) {
		return nil, errors.New("the bzImage is cut short")
	}
	plain, err := decompress(image[start:end])
	if err != nil {
		return nil, err
	}
	// The payload ends with its unpacked size, which most decoders would reject as trailing data.
	// So read exactly that many bytes.
	size := int64(le.Uint32(image[end-4:]))
	if size > maxUnpacked {
		return nil, fmt.Errorf("it would unpack to more than %d MiB", maxUnpacked>>20)
	}
	var program bytes.Buffer
	if _, err := io.CopyN(&program, plain, size); err != nil {
		return nil, fmt.Errorf("unpack it: %w", err)
	}
	if !bytes.HasPrefix(program.Bytes(), []byte(elf.ELFMAG)) {
		return nil, errors.New("it does not unpack to an ELF file")
	}
	return program.Bytes(), nil
}

// decompress picks a decoder by the magic number at the start of data.
func decompress(data []byte) (io.Reader, error) {
	packed := bytes.NewReader(data)
	switch string(data[:min(len(data), 2)]) {
	case "\x1f\x8b":
		return gzip.NewReader(packed)
	case "\xfd7":
		// Unlike others, this decoder has the x86 filter that kernels are packed with.
		return xz.NewReader(packed, 0)
	case "\x28\xb5":
		// Without concurrency the decoder starts no goroutines, so it need not be closed.
		return zstd.NewReader(packed, zstd.WithDecoderConcurrency(1))
	case "\x02\x21":
		return lz4.NewReader(packed), nil
	}
	return nil, errors.New("its compression is none of gzip, xz, zstd and LZ4")
}
