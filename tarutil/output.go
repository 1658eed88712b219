package tarutil

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"runtime"
	"sync"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/zstd"
)

const (
	// batchSize is how much is compressed in one piece. Batches are cut by size
	// alone, so the output does not depend on timing or on the number of cores.
	batchSize  = 1 << 20
	maxWorkers = 32

	// gzipHeader has no name and no time. gzipLastBlock is an empty final block.
	gzipHeader    = "\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03"
	gzipLastBlock = "\x03\x00"
)

// batch is a piece of the tar stream, on its way through a compressor.
type batch struct {
	in     []byte
	frames []Extent // the parts of in that are zstd frames already
	out    []byte
	err    error
	done   sync.WaitGroup
	flate  *flate.Writer
}

// output compresses batches in parallel and writes them in order. Only the caller's goroutine
// touches dst. Every other goroutine ends with its batch, so abandoning an output leaks nothing.
type output struct {
	dst         io.Writer
	compression Compression
	encoder     *zstd.Encoder
	maxQueue    int
	filling     *batch
	queue       []*batch

	digest    hash.Hash
	size      int64
	crc       uint32 // with plainSize, the gzip trailer
	plainSize uint32
	err       error
}

func newOutput(dst io.Writer, c Compression) (o *output, err error) {
	workers := min(runtime.GOMAXPROCS(0), maxWorkers)
	o = &output{dst: dst, compression: c, maxQueue: 2 * workers, filling: new(batch), digest: sha256.New()}
	switch c {
	case Plain:
		o.maxQueue = 0
	case Gzip:
	case Zstd:
		o.encoder, err = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest),
			zstd.WithEncoderConcurrency(workers), zstd.WithWindowSize(batchSize))
	default:
		err = fmt.Errorf("cannot write compression %s: choose zstd, gzip or none", quote(string(c)))
	}
	return o, err
}

// write, like the methods below, does nothing once o.err is set.
func (o *output) write(p []byte) {
	for len(p) > 0 && o.err == nil {
		b := o.filling
		n := min(len(p), batchSize-len(b.in))
		b.in, p = append(b.in, p[:n]...), p[n:]
		if len(b.in) == batchSize {
			o.submit()
		}
	}
}

func (o *output) writeZeros(n int64) {
	for ; n > 0 && o.err == nil; n -= int64(len(zeros)) {
		o.write(zeros[:min(n, int64(len(zeros)))])
	}
}

// writeFrame adds a finished frame to a zstd stream.
func (o *output) writeFrame(frame []byte) {
	if o.err != nil {
		return
	}
	b := o.filling
	b.frames = append(b.frames, Extent{int64(len(b.in)), int64(len(frame))})
	b.in = append(b.in, frame...)
	if len(b.in) >= batchSize {
		o.submit()
	}
}

func (o *output) submit() {
	b := o.filling
	switch o.compression {
	case Zstd:
		b.done.Go(func() { b.compressZstd(o.encoder) })
	case Gzip:
		b.done.Go(func() { b.err = b.deflate() })
	}
	o.queue = append(o.queue, b)
	if len(o.queue) > o.maxQueue {
		o.filling = o.retire()
	} else {
		o.filling = &batch{in: make([]byte, 0, batchSize)}
	}
}

// retire writes out the oldest batch, and returns it emptied for reuse.
func (o *output) retire() *batch {
	b := o.queue[0]
	o.queue = o.queue[1:]
	b.done.Wait()
	if o.err == nil {
		o.err = b.err
	}
	switch o.compression {
	case Plain:
		o.emit(b.in)
	case Gzip:
		if o.size == 0 {
			o.emit([]byte(gzipHeader))
		}
		o.crc = crc32.Update(o.crc, crc32.IEEETable, b.in)
		o.plainSize += uint32(len(b.in))
		fallthrough
	default:
		o.emit(b.out)
	}
	b.in, b.frames, b.out = b.in[:0], b.frames[:0], b.out[:0]
	return b
}

func (o *output) emit(p []byte) {
	if o.err != nil {
		return
	}
	if _, err := o.dst.Write(p); err != nil {
		o.err = fmt.Errorf("write archive: %w", err)
	}
	o.digest.Write(p)
	o.size += int64(len(p))
}

func (o *output) close() error {
	if len(o.filling.in) > 0 {
		o.submit()
	}
	for len(o.queue) > 0 {
		o.retire()
	}
	if o.compression == Gzip {
		trailer := binary.LittleEndian.AppendUint32([]byte(gzipLastBlock), o.crc)
		o.emit(binary.LittleEndian.AppendUint32(trailer, o.plainSize))
	}
	return o.err
}

func (b *batch) compressZstd(encoder *zstd.Encoder) {
	var at int64
	for _, f := range append(b.frames, Extent{Offset: int64(len(b.in))}) {
		if at < f.Offset {
			b.out = encoder.EncodeAll(b.in[at:f.Offset], b.out)
		}
		b.out, at = append(b.out, b.in[f.Offset:f.end()]...), f.end()
	}
}

// deflate compresses the batch, and ends on a byte boundary without ending the stream. The archive
// is then a single gzip member, which is all that some readers support.
func (b *batch) deflate() (err error) {
	out := bytes.NewBuffer(b.out)
	if b.flate != nil {
		b.flate.Reset(out)
	} else if b.flate, err = flate.NewWriter(out, flate.DefaultCompression); err != nil {
		return err
	}
	_, err = b.flate.Write(b.in)
	err = errors.Join(err, b.flate.Flush())
	b.out = out.Bytes()
	return err
}
