package oci

import (
	"bufio"
	"errors"
	"io"
	"os"
)

// spool holds the data of many files, end to end, in one file without a name.
type spool struct {
	file   *os.File
	writer *bufio.Writer
	size   int64
}

// span is one file's place in a spool.
type span struct{ offset, size int64 }

func newSpool(dir string) (*spool, error) {
	file, err := os.CreateTemp(dir, "spool-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &spool{file: file, writer: bufio.NewWriterSize(struct{ io.Writer }{file}, bufferSize)}, nil
}

// add copies size bytes. The holes of a sparse member cost no input, so they
// are charged to the budget here.
func (s *spool) add(src io.Reader, size int64, b *budget) (span, error) {
	if size > MaxBytes-s.size {
		return span{}, errTooLarge
	}
	at := span{s.size, size}
	for size > 0 {
		n, err := io.CopyN(s.writer, src, min(size, 4*bufferSize))
		s.size, size = s.size+n, size-n
		if b.plain = max(b.plain, s.size); err == nil {
			err = b.check()
		}
		if err != nil {
			return at, malformed(err)
		}
	}
	return at, nil
}

// open returns data that was added before the last flush.
func (s *spool) open(at span) io.Reader { return io.NewSectionReader(s.file, at.offset, at.size) }

func (s *spool) flush() error { return s.writer.Flush() }

func (s *spool) close() { _ = s.file.Close() }
