package tarutil

import (
	"bufio"
	"compress/bzip2"
	"errors"
	"io"
	"runtime"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/mikelolasagasti/xz"
)

var errTrailingData = errors.New("other data follows it")

// decompress returns the plain stream, which ends only when raw has ended. All
// formats may be followed by zeros: bsdtar pads what it writes to a pipe.
func decompress(c Compression, raw *bufio.Reader) (plain io.Reader, release func(), err error) {
	release = func() {}
	switch c {
	case Gzip:
		z, err := gzip.NewReader(raw)
		return &gzipMembers{z: z, raw: raw}, release, err
	case Zstd:
		// The decoder's own pipeline pays only where it has cores to itself.
		z, err := zstd.NewReader(&zstdFrames{raw: raw}, zstd.WithDecoderMaxWindow(maxWindow),
			zstd.WithDecoderLowmem(false), zstd.WithDecoderConcurrency(min(max(runtime.GOMAXPROCS(0)-1, 1), 4)))
		if err != nil {
			return nil, nil, err
		}
		return z, z.Close, nil
	case Xz:
		// Unlike other xz decoders for Go, this one can bound its dictionary.
		z, err := xz.NewReader(raw, maxWindow)
		return z, release, err
	case Bzip2:
		tail := &lastBytes{Reader: raw}
		return &bzip2Streams{z: bzip2.NewReader(tail), raw: tail}, release, nil
	}
	return raw, release, nil
}

func needsLargeWindow(err error) bool {
	return errors.Is(err, zstd.ErrWindowSizeExceeded) || errors.Is(err, zstd.ErrDecoderSizeExceeded) ||
		errors.Is(err, xz.ErrMemlimit)
}

// skipPadding returns io.EOF if only zeros are left, and nil if data comes next.
func skipPadding(raw *bufio.Reader) error {
	if p, err := raw.Peek(1); err != nil || p[0] != 0 {
		return err
	}
	for range maxPadding {
		if c, err := raw.ReadByte(); err != nil {
			return err
		} else if c != 0 {
			break
		}
	}
	return errTrailingData
}

// gzipMembers reads concatenated gzip members, up to any padding.
type gzipMembers struct {
	z   *gzip.Reader
	raw *bufio.Reader
}

func (g *gzipMembers) Read(p []byte) (int, error) {
	g.z.Multistream(false)
	n, err := g.z.Read(p)
	if errors.Is(err, io.EOF) {
		if err = skipPadding(g.raw); err == nil {
			err = g.z.Reset(g.raw)
		}
	}
	return n, err
}

// lastBytes remembers the last two bytes that a decoder took.
type lastBytes struct {
	*bufio.Reader
	last uint16
}

func (l *lastBytes) ReadByte() (byte, error) {
	c, err := l.Reader.ReadByte()
	l.last = l.last<<8 | uint16(c)
	return c, err
}

// bzip2Streams reads up to any padding. The decoder finds it only by failing on
// its first two bytes, after the checksum of the last stream was verified.
type bzip2Streams struct {
	z   io.Reader
	raw *lastBytes
}

func (b *bzip2Streams) Read(p []byte) (int, error) {
	n, err := b.z.Read(p)
	if errors.Is(err, bzip2.StructuralError("bad magic value in continuation file")) && b.raw.last == 0 {
		if err = skipPadding(b.raw.Reader); err == nil {
			err = errTrailingData
		}
	}
	return n, err
}

const (
	zstdBlockHeader = 3
	zstdChecksum    = 4
)

// zstdBlock returns the stored length of the block that p starts, with its header.
func zstdBlock(p []byte) (length int, last bool) {
	const repeatedByte = 1
	h := int(p[0]) | int(p[1])<<8 | int(p[2])<<16
	if length = h >> 3; h>>1&3 == repeatedByte {
		length = 1
	}
	return zstdBlockHeader + length, h&1 != 0
}

// zstdFrames passes on whole zstd frames, up to any padding.
type zstdFrames struct {
	raw     *bufio.Reader
	header  zstd.Header
	inFrame bool
	left    int64 // up to the next frame or block header
}

func (z *zstdFrames) Read(p []byte) (int, error) {
	if z.left == 0 {
		if err := z.advance(); err != nil {
			return 0, err
		}
	}
	n, err := z.raw.Read(p[:min(int64(len(p)), z.left)])
	z.left -= int64(n)
	return n, unexpected(err)
}

func (z *zstdFrames) advance() error {
	if z.inFrame {
		p, err := z.raw.Peek(zstdBlockHeader)
		if err != nil {
			return unexpected(err)
		}
		length, last := zstdBlock(p)
		if last && z.header.HasCheckSum {
			length += zstdChecksum
		}
		z.left, z.inFrame = int64(length), !last
		return nil
	}
	if err := skipPadding(z.raw); err != nil {
		return err
	}
	p, err := z.raw.Peek(zstd.HeaderMaxSize + 8)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if err := z.header.Decode(p); err != nil {
		return cutFrame(err)
	}
	z.left, z.inFrame = int64(z.header.HeaderSize)+int64(z.header.SkippableSize), !z.header.Skippable
	return nil
}

// errCutFrame is a truncation that the zstd decoder cannot mistake for a clean
// end, as it does io.ErrUnexpectedEOF at the start of a frame.
var errCutFrame = errors.Join(io.ErrUnexpectedEOF)

func cutFrame(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return errCutFrame
	}
	return err
}

func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return errCutFrame
	}
	return err
}
