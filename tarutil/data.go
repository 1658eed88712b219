package tarutil

import (
	"errors"
	"fmt"
	"sync"

	"github.com/klauspost/compress/zstd"
)

// maxFrameLength bounds the plain length of a frame given to WriteFrameAt.
const maxFrameLength = 16 << 20

// Content is what a Writer needs of an entry beyond its attributes. The
// functions are called during Add, at most once each, and only for a file whose
// data goes into the archive.
type Content struct {
	// ID is the same for all names of one file, and differs between files. Leave
	// it zero for a file with one name, so that it need not be remembered.
	ID FileID
	// Extents returns the ranges that hold data, in ascending order. They may
	// touch, and need no alignment. If it is nil, the file has no holes.
	Extents func() ([]Extent, error)
	// Copy writes every byte of the extents and no other, in ascending order.
	Copy func(*DataWriter) error
}

// FileID identifies a file that has several names.
type FileID struct {
	Device, Inode uint64
}

// DataWriter takes the data of one file. It is valid during Content.Copy only,
// and keeps none of the slices it is given.
type DataWriter struct {
	out     *output
	due     []Extent // what the caller has yet to write
	stored  []Extent // what the archive has yet to hold: due, widened with zeros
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

// WriteFrameAt is like WriteAt for a piece of length plain bytes, at most
// 16 MiB, that is given as one standard zstd frame without a dictionary. Plain
// and gzip archives decompress it. A zstd archive checks its framing and takes
// it over as it is, so the caller vouches for its content.
//
// Each such frame ends the one before it, which costs about 150 bytes and the
// context shared with other files. Give small files to WriteAt.
func (d *DataWriter) WriteFrameAt(frame []byte, offset int64, length int) error {
	if d.err == nil {
		d.err = checkFrame(frame, length)
	}
	if !d.advance(offset, int64(length)) {
		return d.err
	}
	if d.out.compression == Zstd {
		d.out.writeFrame(frame)
	} else if d.err = d.decode(frame, length); d.err != nil {
		return d.err
	} else {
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

// advance checks that the n bytes at offset are due next, writes the zeros in
// front of them, and reports whether the caller should now write them.
func (d *DataWriter) advance(offset, n int64) bool {
	if d.err != nil || n == 0 {
		return false
	}
	if len(d.due) == 0 || offset != d.due[0].Offset || n > d.due[0].Length {
		d.err = fmt.Errorf("%d bytes at offset %d are not the next data of the file", n, offset)
		return false
	}
	if d.due[0] = (Extent{offset + n, d.due[0].Length - n}); d.due[0].Length == 0 {
		d.due = d.due[1:]
	}
	for d.stored[0].end() <= offset {
		d.out.writeZeros(d.stored[0].Length)
		d.stored = d.stored[1:]
	}
	d.out.writeZeros(offset - d.stored[0].Offset)
	d.stored[0] = Extent{offset + n, d.stored[0].end() - offset - n}
	return true
}

// copyFile writes the stored extents of a file, of which c supplies the due ones.
func (d *DataWriter) copyFile(c Content, due, stored []Extent) error {
	d.due, d.stored = due, stored
	if len(due) > 0 && c.Copy != nil {
		if err := c.Copy(d); err != nil {
			return err
		}
	}
	if d.err != nil {
		return d.err
	}
	if len(d.due) > 0 {
		return fmt.Errorf("its data ends early, at offset %d", d.due[0].Offset)
	}
	d.out.writeZeros(dataSize(d.stored))
	return nil
}

// dueExtents returns the extents of a file, joined where they touch.
func dueExtents(c Content, size int64) ([]Extent, error) {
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
