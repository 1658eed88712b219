package tarutil

import (
	"bytes"
	"errors"
	"fmt"
	"io"
)

const (
	// markerSize is the length of the zeros that end an archive.
	markerSize = 2 * blockSize
	// maxRecord bounds the padding that common writers add after the marker, to fill their last
	// record.
	maxRecord = 32 << 10
)

// ending is what follows an archive's last member.
type ending struct {
	zeros     int64 // the end marker and its padding; less than markerSize if that is missing
	leftovers int64 // other bytes after those
}

// readEnding reads everything after the last member, and returns io.EOF if it is acceptable. seen
// is the number of zeros already read. Reading to the very end makes the decompressor verify its
// last checksum.
func (s *scanner) readEnding(seen int64) error {
	for s.ending.zeros = seen; s.ending.zeros <= blockSize+maxPadding; {
		p, err := s.in.take(maxPadding)
		switch {
		case err == nil:
		case !errors.Is(err, errEndOfInput):
			return err
		case s.ending.zeros >= markerSize || s.allowUnterminated:
			return io.EOF
		default:
			return refuse("", "the archive has no end marker %s, so it may be truncated; "+
				"copy or make it again, or use --allow-unterminated if you know that it is whole", s.where())
		}
		rest := bytes.TrimLeft(p, "\x00")
		s.ending.zeros += int64(len(p) - len(rest))
		if len(rest) > 0 {
			return s.readLeftovers(rest)
		}
	}
	return refuse("", "more than %d bytes of padding follow the end marker %s", maxPadding, s.where())
}

// readLeftovers accepts the few bytes that a writer may leave after the end marker, such as a
// signature or the rest of its buffer. It refuses anything that could contain members: a second
// archive, or the rest of one in which damage has turned a header into zeros.
func (s *scanner) readLeftovers(start []byte) error {
	tail := make([]byte, maxRecord+1)
	n := copy(tail, start)
	more, err := s.in.readFull(tail[n:])
	if err != nil && !errors.Is(err, errEndOfInput) {
		return err
	}
	tail = tail[:n+more]
	if s.members == 0 || s.ending.zeros < markerSize || len(tail) > maxRecord ||
		startsWithHeader(tail) || detect(tail) != Plain || bytes.Contains(tail, zeros[:markerSize]) {
		return refuse("", "data follows the end marker %s; either the archive is damaged, or several were joined and must be read one at a time", s.where())
	}
	s.ending.leftovers = int64(len(tail))
	return io.EOF
}

// reportEnding reports anything suspicious about an ending that was accepted.
func (s *scanner) reportEnding(summary *Summary) {
	switch zeros := s.ending.zeros; {
	case zeros < markerSize:
		summary.Changed.add(".", 0, "the archive has no end marker, so members may be missing "+s.where())
	case zeros > markerSize+maxRecord:
		summary.Changed.add(".", 0, fmt.Sprintf("the archive ends in %d zeros %s; if its download failed, data is missing", zeros, s.where()))
	}
	if n := s.ending.leftovers; n > 0 {
		summary.LeftOut.add(".", n, fmt.Sprintf("%d bytes after the end marker, which are not a member", n))
	}
}

// isOwnRoot reports whether b is exactly the header that a Writer writes for the root directory e.
func isOwnRoot(b *block, e Entry) bool {
	e.Path, e.Type = ".", Dir
	return bytes.HasSuffix(new(headerEncoder).encode(&e, 0, false), b[:])
}

// isOwnEmptyTree reports whether the archive, once read to its end, is a Writer's archive of an
// empty tree: the root, and an end marker without padding.
func (s *scanner) isOwnEmptyTree() bool {
	return s.members == 1 && s.ownRoot && s.ending == ending{zeros: markerSize}
}
