package tarutil

import (
	"errors"
	"fmt"
	"sync"

	"github.com/klauspost/compress/zstd"
)

// maxFrameLength bounds the uncompressed length of a frame given to WriteFrameAt.
const maxFrameLength = 16 << 20

// Content is what a Writer needs to know about an entry besides its attributes. The functions are
// called during Add, at most once each, and only for a file whose data goes into the archive.
type Content struct {
	// ID is the same for all names of one file, and differs between files. Leave
	// it zero for a file with one name, so that it need not be remembered.
	ID FileID
	// Extents returns the ranges that have data, in ascending order. They may be adjacent, and need
	// no alignment. If Extents is nil, the file has no holes.
	Extents func() ([]Extent, error)
	// Copy writes every byte of the extents and no other, in ascending order.
	Copy func(*DataWriter) error
}

// FileID identifies a file that has several names.
type FileID struct {
	Device, Inode uint64
}

// DataWriter receives the data of one file. It is valid only during Content.Copy, and does not
// retain the slices that it is given.
type DataWriter struct {
	out     *output
	pending []Extent // what the caller has yet to write
	stored  []Extent // what the archive still needs: pending, widened with zeros
	scratch []byte
	err     error
}

// WriteAt writes the next piece of data, which lies at offset in the file.
func (d *DataWriter) WriteAt(p []byte, offset int64) (int, error) {
	if d.advance(offset, int64(len(p))) {
		d.out.write(p)
		d.err = d.out.err
	}
	if d.err != nil {
		return 0, d.err
	}
	return len(p), nil
}

// WriteFrameAt is like WriteAt for data that is already compressed as one standard zstd frame
// without a dictionary. length is the uncompressed size, at most 16 MiB. For plain and gzip
// archives the frame is decompressed. For a zstd archive only its framing is checked and it is
// copied as it is, so the caller is responsible for its content.
//
// Each such frame ends the archive's current frame, which costs about 150 bytes and the compression
// context shared with other files. Use WriteAt for small files.
func (d *DataWriter) WriteFrameAt(frame []byte, offset int64, length int) error {
	if d.err == nil {
		d.err = checkFrame(frame, length)
	}
	if !d.advance(offset, int64(length)) {
		return d.err
	}
	if d.out.compression == Zstd {
		d.out.writeFrame(frame)
	} else {
		if d.err = d.decode(frame, length); d.err != nil {
			return d.err
		}
		d.out.write(d.scratch)
	}
	d.err = d.out.err
	return d.err
}

var frameDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxWindow))
})

func (d *DataWriter) decode(frame []byte, length int) error {
	decoder, err := frameDecoder()
	if err != nil {
		return err
	}
	if d.scratch, err = decoder.DecodeAll(frame, d.scratch[:0]); err != nil {
		return fmt.Errorf("decompress a zstd frame: %w", err)
	}
	if len(d.scratch) != length {
		return fmt.Errorf("a zstd frame holds %d bytes, not %d", len(d.scratch), length)
	}
	return nil
}

func checkFrame(frame []byte, length int) error {
	var h zstd.Header
	if h.Decode(frame) != nil || h.Skippable || h.DictionaryID != 0 || h.WindowSize > maxWindow {
		return errors.New("a piece of data is not a standard zstd frame")
	}
	if length <= 0 || length > maxFrameLength || h.HasFCS && h.FrameContentSize != uint64(length) {
		return fmt.Errorf("a zstd frame cannot hold the stated %d bytes", length)
	}
	end, last := h.HeaderSize, false
	for !last && end+zstdBlockHeader <= len(frame) {
		var n int
		n, last = zstdBlock(frame[end:])
		end += n
	}
	if h.HasCheckSum {
		end += zstdChecksum
	}
	if !last || end != len(frame) {
		return errors.New("a piece of data is not exactly one zstd frame")
	}
	return nil
}

// advance checks that the n bytes at offset are the next expected data, and writes any zeros that
// precede them. It reports whether the caller should now write the bytes.
func (d *DataWriter) advance(offset, n int64) bool {
	if d.err != nil || n == 0 {
		return false
	}
	if len(d.pending) == 0 || offset != d.pending[0].Offset || n > d.pending[0].Length {
		d.err = fmt.Errorf("%d bytes at offset %d are not the next data of the file", n, offset)
		return false
	}
	d.pending[0] = Extent{offset + n, d.pending[0].Length - n}
	if d.pending[0].Length == 0 {
		d.pending = d.pending[1:]
	}
	for d.stored[0].end() <= offset {
		d.out.writeZeros(d.stored[0].Length)
		d.stored = d.stored[1:]
	}
	d.out.writeZeros(offset - d.stored[0].Offset)
	d.stored[0] = Extent{offset + n, d.stored[0].end() - offset - n}
	return true
}

// copyFile writes a file's stored extents. c supplies the data of the pending ones, and the rest is
// zeros.
func (d *DataWriter) copyFile(c Content, pending, stored []Extent) error {
	d.pending, d.stored = pending, stored
	if len(pending) > 0 && c.Copy != nil {
		if err := c.Copy(d); err != nil {
			return err
		}
	}
	if d.err != nil {
		return d.err
	}
	if len(d.pending) > 0 {
		return fmt.Errorf("its data ends early, at offset %d", d.pending[0].Offset)
	}
	d.out.writeZeros(dataSize(d.stored))
	return nil
}

// dataExtents returns the extents of a file, with adjacent ones merged.
func dataExtents(c Content, size int64) ([]Extent, error) {
	if size == 0 {
		return nil, nil
	}
	if c.Extents == nil {
		return []Extent{{0, size}}, nil
	}
	extents, err := c.Extents()
	if err != nil {
		return nil, err
	}
	if !validExtents(extents, size) {
		return nil, errors.New("its extents overlap or lie outside the file")
	}
	var joined []Extent
	for _, e := range extents {
		if last := len(joined) - 1; last >= 0 && joined[last].end() == e.Offset {
			joined[last].Length += e.Length
		} else if e.Length > 0 {
			joined = append(joined, e)
		}
	}
	return joined, nil
}
