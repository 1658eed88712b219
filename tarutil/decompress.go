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
	"github.com/pierrec/lz4/v4"
)

var errTrailingData = errors.New("other data follows it")

// decompress returns the uncompressed stream, which ends only when raw has ended. Every format may
// be followed by zeros, because bsdtar pads what it writes to a pipe.
func decompress(c Compression, raw *bufio.Reader) (plain io.Reader, release func(), err error) {
	release = func() {}
	switch c {
	case Gzip:
		z, err := gzip.NewReader(raw)
		return &gzipMembers{z: z, raw: raw}, release, err
	case Zstd:
		// The decoder's concurrency helps only if it has spare cores.
		z, err := zstd.NewReader(&frames{raw: raw, next: new(zstdLayout).next}, zstd.WithDecoderMaxWindow(maxWindow),
			zstd.WithDecoderLowmem(false), zstd.WithDecoderConcurrency(min(max(runtime.GOMAXPROCS(0)-1, 1), 4)))
		if err != nil {
			return nil, nil, err
		}
		return z, z.Close, nil
	case LZ4:
		return lz4.NewReader(&frames{raw: raw, next: new(lz4Layout).next}), release, nil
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

func needsUnknownFilter(err error) bool { return errors.Is(err, xz.ErrOptions) }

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

// lastBytes remembers the last two bytes that a decoder read.
type lastBytes struct {
	*bufio.Reader
	last uint16
}

func (l *lastBytes) ReadByte() (byte, error) {
	c, err := l.Reader.ReadByte()
	l.last = l.last<<8 | uint16(c)
	return c, err
}

// bzip2Streams reads concatenated bzip2 streams, up to any padding. The decoder notices padding
// only by failing on its first two bytes, after it has verified the last stream's checksum.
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
