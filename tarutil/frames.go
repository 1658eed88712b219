package tarutil

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"

	"github.com/klauspost/compress/zstd"
)

// frames passes whole zstd or lz4 frames to their decoder, and stops at the padding after them,
// which the decoder would report as damage.
type frames struct {
	raw *bufio.Reader
	// next peeks at the next frame or block header in raw, and returns the distance to the header
	// after it.
	next func(raw *bufio.Reader) (int64, error)
	left int64
}

func (f *frames) Read(p []byte) (n int, err error) {
	if f.left == 0 {
		if f.left, err = f.next(f.raw); err != nil {
			return 0, err
		}
	}
	n, err = f.raw.Read(p[:min(int64(len(p)), f.left)])
	f.left -= int64(n)
	return n, unexpected(err)
}

// errCutFrame reports a truncated frame. It wraps io.ErrUnexpectedEOF, because the zstd decoder
// treats the bare error at the start of a frame as a clean end.
var errCutFrame = errors.Join(io.ErrUnexpectedEOF)

func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return errCutFrame
	}
	return err
}

// isSkippable reports whether p starts a skippable frame, which both zstd and lz4 ignore.
func isSkippable(p []byte) bool {
	return len(p) >= 4 && p[0]&0xf0 == 0x50 && string(p[1:4]) == "\x2a\x4d\x18"
}

// skippableLength returns the length of such a frame from its first 8 bytes.
func skippableLength(p []byte) int64 { return 8 + int64(binary.LittleEndian.Uint32(p[4:])) }

const (
	zstdBlockHeader = 3
	zstdChecksum    = 4
)

// zstdBlock returns the stored length of the block that p starts, with its header.
func zstdBlock(p []byte) (length int, last bool) {
	const repeatedByte = 1
	h := int(p[0]) | int(p[1])<<8 | int(p[2])<<16
	length = h >> 3
	if h>>1&3 == repeatedByte {
		length = 1
	}
	return zstdBlockHeader + length, h&1 != 0
}

// zstdLayout follows the headers of a zstd stream.
type zstdLayout struct {
	header  zstd.Header
	inFrame bool
}

func (z *zstdLayout) next(raw *bufio.Reader) (int64, error) {
	if z.inFrame {
		p, err := raw.Peek(zstdBlockHeader)
		if err != nil {
			return 0, unexpected(err)
		}
		length, last := zstdBlock(p)
		if last && z.header.HasCheckSum {
			length += zstdChecksum
		}
		z.inFrame = !last
		return int64(length), nil
	}
	if err := skipPadding(raw); err != nil {
		return 0, err
	}
	p, err := raw.Peek(zstd.HeaderMaxSize + 8)
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, err
	}
	if err := z.header.Decode(p); errors.Is(err, io.ErrUnexpectedEOF) {
		return 0, errCutFrame
	} else if err != nil {
		return 0, err
	}
	z.inFrame = !z.header.Skippable
	return int64(z.header.HeaderSize) + int64(z.header.SkippableSize), nil
}

const (
	lz4Magic       = "\x04\x22\x4d\x18"
	lz4LegacyMagic = "\x02\x21\x4c\x18" // of lz4 -l, whose frames have no end mark
	lz4Word        = 4                  // a magic number, a block's length or a checksum

	// The flags of a frame that add a field.
	lz4HasDictionary     = 1 << 0
	lz4HasChecksum       = 1 << 2
	lz4HasSize           = 1 << 3
	lz4HasBlockChecksums = 1 << 4
)

// lz4Layout follows the headers of an lz4 stream.
type lz4Layout struct {
	flags           byte
	inFrame, legacy bool
}

// field returns size if the current frame has that flag.
func (l *lz4Layout) field(flag byte, size int64) int64 {
	if l.flags&flag == 0 {
		return 0
	}
	return size
}

func (l *lz4Layout) next(raw *bufio.Reader) (int64, error) {
	const skippableHeader, shortestHeader = 8, 7
	for {
		p, err := raw.Peek(skippableHeader)
		if err != nil && !errors.Is(err, io.EOF) {
			return 0, err
		}
		word := p[:min(len(p), lz4Word)]
		switch {
		case !l.inFrame && allZero(word):
			return 0, skipPadding(raw)
		case len(word) < lz4Word:
			return 0, errCutFrame
		case l.inFrame && allZero(word):
			l.inFrame = false
			return lz4Word + l.field(lz4HasChecksum, lz4Word), nil
		case l.inFrame:
			const uncompressed = 1 << 31
			return lz4Word + int64(binary.LittleEndian.Uint32(word)&^uncompressed) + l.field(lz4HasBlockChecksums, lz4Word), nil
		case string(word) == lz4LegacyMagic && l.legacy:
			// Drop a repeated magic number: it has no effect, and the decoder recurses for each
			// one.
			if _, err := raw.Discard(lz4Word); err != nil {
				return 0, err
			}
			continue
		case string(word) == lz4LegacyMagic:
			l.legacy = true
			return lz4Word, nil
		case string(word) != lz4Magic && !isSkippable(word):
			if !l.legacy {
				return 0, errTrailingData
			}
			return lz4Word + int64(binary.LittleEndian.Uint32(word)), nil
		case len(p) < skippableHeader:
			return 0, errCutFrame
		}
		l.legacy = false
		if isSkippable(word) {
			return skippableLength(p), nil
		}
		l.inFrame, l.flags = true, p[lz4Word]
		return shortestHeader + l.field(lz4HasSize, 8) + l.field(lz4HasDictionary, lz4Word), nil
	}
}
