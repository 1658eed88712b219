package inject

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"strings"

	"wsfs/internal/base/errcode"
)

// The bits of a frame's first two bytes, and the lengths that have a meaning of their own (RFC 6455).
const (
	finalBit, reservedBits, opcodeBits, controlBit = 0x80, 0x70, 0x0f, 0x08
	maskedBit                                      = 0x80

	maxControl, length16, length64 = 125, 126, 127
)

var errBadFrame = errors.New("the server sent a WebSocket frame that cannot be checked for secrets")

// scrubUpgrade is scrubReply for a reply that begins a WebSocket.
func (s *session) scrubUpgrade(res *http.Response) error {
	conn, ok := res.Body.(io.ReadWriteCloser)
	if !ok || !strings.EqualFold(res.Header.Get("Upgrade"), "websocket") || len(res.Header["Sec-Websocket-Extensions"]) > 0 {
		return refuse(http.StatusBadGateway, errcode.Forbidden, "%s switched to a protocol that cannot be checked for secrets", s.to)
	}
	// This reply is written to the connection as it is, and not through a replyWriter.
	res.Status = http.StatusText(res.StatusCode)
	s.currentScrubber().scrubHeader(res.Header)
	res.Body = newScrubbedSocket(conn, s.currentScrubber)
	return nil
}

// scrubbedSocket is the server's end of a WebSocket, without echoes in the messages that are read
// from it. A message keeps its bounds, but may come in other frames.
type scrubbedSocket struct {
	io.WriteCloser
	from    *bufio.Reader
	message stream

	first byte   // of the frame that is being read; its opcode is cleared once a part has been passed on
	left  uint64 // of its payload
	piece []byte
	ready bytes.Buffer
}

func newScrubbedSocket(conn io.ReadWriteCloser, current func() *scrubber) *scrubbedSocket {
	return &scrubbedSocket{WriteCloser: conn, from: bufio.NewReader(conn), message: stream{scrubber: current}, piece: make([]byte, pieceSize)}
}

func (s *scrubbedSocket) Read(p []byte) (int, error) {
	if s.ready.Len() == 0 {
		if err := s.readPiece(); err != nil {
			return 0, err
		}
	}
	return s.ready.Read(p)
}

// readPiece makes one frame ready.
func (s *scrubbedSocket) readPiece() error {
	if s.left == 0 {
		if err := s.readHeader(); err != nil {
			return err
		}
	}
	piece := s.piece[:min(s.left, pieceSize)]
	if _, err := io.ReadFull(s.from, piece); err != nil {
		return err
	}
	s.left -= uint64(len(piece))
	if s.first&controlBit != 0 { // it is whole, and may come between the frames of a message
		payload, _ := s.message.scrubber().scrub(nil, piece, true)
		s.writeFrame(s.first, payload[:min(len(payload), maxControl)])
		return nil
	}
	first := s.first
	if s.left > 0 {
		first &^= finalBit
	}
	s.writeFrame(first, s.message.next(piece, first&finalBit != 0))
	s.first &^= opcodeBits
	return nil
}

func (s *scrubbedSocket) readHeader() error {
	var header [2]byte
	if _, err := io.ReadFull(s.from, header[:]); err != nil {
		return err
	}
	first, size := header[0], header[1]
	if first&reservedBits != 0 || size&maskedBit != 0 || first&controlBit != 0 && size > maxControl {
		return errBadFrame
	}
	length := [8]byte{7: size}
	var err error
	switch size {
	case length16:
		_, err = io.ReadFull(s.from, length[6:])
	case length64:
		_, err = io.ReadFull(s.from, length[:])
	}
	s.first, s.left = first, binary.BigEndian.Uint64(length[:])
	return err
}

func (s *scrubbedSocket) writeFrame(first byte, payload []byte) {
	switch size := len(payload); {
	case size < length16:
		s.ready.Write([]byte{first, byte(size)})
	case size < 1<<16:
		s.ready.Write(binary.BigEndian.AppendUint16([]byte{first, length16}, uint16(size)))
	default:
		s.ready.Write(binary.BigEndian.AppendUint64([]byte{first, length64}, uint64(size)))
	}
	s.ready.Write(payload)
}
