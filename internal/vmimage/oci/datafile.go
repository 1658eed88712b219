package oci

import (
	"bufio"
	"errors"
	"io"
	"os"
)

// dataFile stores the data of many files, one after another, in one unlinked temporary file.
type dataFile struct {
	file   *os.File
	writer *bufio.Writer
	size   int64
}

// span is the position of one file's data in a dataFile.
type span struct{ offset, size int64 }

func newDataFile(dir string) (*dataFile, error) {
	file, err := os.CreateTemp(dir, "spool-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &dataFile{file: file, writer: bufio.NewWriterSize(struct{ io.Writer }{file}, bufferSize)}, nil
}

// add copies size bytes. It charges them to the budget itself, because the holes of a sparse member
// take no input and would otherwise not be counted.
func (s *dataFile) add(src io.Reader, size int64, b *budget) (span, error) {
	if size > MaxBytes-s.size {
		return span{}, errTooLarge
	}
	at := span{s.size, size}
	for size > 0 {
		n, err := io.CopyN(s.writer, src, min(size, 4*bufferSize))
		s.size, size = s.size+n, size-n
		b.plain = max(b.plain, s.size)
		if err == nil {
			err = b.check()
		}
		if err != nil {
			return at, malformed(err)
		}
	}
	return at, nil
}

// open returns data that was added before the last flush.
func (s *dataFile) open(at span) io.Reader { return io.NewSectionReader(s.file, at.offset, at.size) }

func (s *dataFile) flush() error { return s.writer.Flush() }

func (s *dataFile) close() { _ = s.file.Close() }
