// Package proto defines the protocol between snapd and the agent inside a VM.
//
// A VM has numbered byte streams. Stream 0 carries control calls, and each further stream carries
// the FUSE messages of one mount, or the network.
//
// A stream may break at any byte, and a serial port may hide the break from the guest. A stream is
// therefore a series of sessions. The host opens a session with a hello that has a random tag, the
// guest echoes the hello, and every frame ends with the tag. A frame spliced together from two
// sessions ends with the wrong tag, and is rejected.
//
// A paused VM keeps the agent that it booted with, which makes this a stored format: a later snapd
// must still speak every earlier Version.
//
// The agent links statically, so this package must not import net or os/user.
package proto

import (
	"bytes"
	"encoding/binary"
	"errors"
)

// Version is the newest version of the protocol that this build speaks.
const Version = 1

const (
	// MaxPayload bounds a frame: the largest FUSE write, with its headers.
	MaxPayload = 1<<20 + 4096

	// HeaderSize and TrailerSize are the bytes before and after a payload.
	HeaderSize  = 8
	TrailerSize = 8

	// MaxFrame is the size of the largest frame on the wire.
	MaxFrame = HeaderSize + MaxPayload + TrailerSize

	// magic starts a hello. Read as a frame's length, it is far above MaxPayload.
	magic     = "\xffwsfsvm\xff"
	helloSize = len(magic) + 8 + 4

	// minSpace is the least room that a Decoder offers for a read.
	minSpace = 64 << 10
)

var le = binary.LittleEndian

// ErrGarbled reports bytes that are not a frame of the current session.
var ErrGarbled = errors.New("the guest channel lost its framing")

// Hello opens a session. A guest that has lost the framing sends one with a
// zero Tag, to make the host open another.
type Hello struct {
	Tag     uint64
	Version uint32
}

// Append adds the encoded hello to b.
func (h Hello) Append(b []byte) []byte {
	return le.AppendUint32(le.AppendUint64(append(b, magic...), h.Tag), h.Version)
}

// AppendHeader starts a frame whose payload has size bytes.
func AppendHeader(b []byte, id uint32, size int) []byte {
	return le.AppendUint32(le.AppendUint32(b, uint32(size)), id)
}

// AppendTrailer ends a frame with its session's tag.
func AppendTrailer(b []byte, tag uint64) []byte { return le.AppendUint64(b, tag) }

// AppendFrame adds a whole frame to b.
func AppendFrame(b []byte, tag uint64, id uint32, payload []byte) []byte {
	return AppendTrailer(append(AppendHeader(b, id, len(payload)), payload...), tag)
}

// Frame is a hello or a message.
type Frame struct {
	Hello   *Hello // nil for a message
	ID      uint32 // pairs a reply with its request
	Payload []byte // valid until the next call of Space
}

// Decoder splits a stream into frames. It does no I/O, so that an event loop can drive it: read
// into Space, call Filled, then call Next until it returns no frame. Outside a session it skips
// everything up to the next hello.
type Decoder struct {
	buf        []byte
	start, end int
	tag        uint64
	inSession  bool
}

// Space returns the room for the next read, which is never empty.
func (d *Decoder) Space() []byte {
	if d.start == d.end {
		d.start, d.end = 0, 0
	}
	if len(d.buf)-d.end < minSpace {
		buffered := d.buf[d.start:d.end]
		if len(d.buf)-len(buffered) < minSpace {
			d.buf = make([]byte, len(buffered)+d.Missing()+2*minSpace)
		}
		d.start, d.end = 0, copy(d.buf, buffered)
	}
	return d.buf[d.end:]
}

// Filled records that n bytes were read into Space.
func (d *Decoder) Filled(n int) { d.end += n }

// Missing returns how many more bytes the current partial frame needs, or 0 if that is unknown.
func (d *Decoder) Missing() int {
	buffered := d.buf[d.start:d.end]
	if !d.inSession || len(buffered) < HeaderSize || le.Uint32(buffered) > MaxPayload {
		return 0
	}
	return max(0, HeaderSize+int(le.Uint32(buffered))+TrailerSize-len(buffered))
}

// Partial reports whether only part of a frame has been received.
func (d *Decoder) Partial() bool { return d.inSession && d.start < d.end }

// EndSession makes the decoder look for a hello, starting with the bytes that it has buffered.
func (d *Decoder) EndSession() { d.inSession = false }

// Next returns the next frame, or false if that needs more bytes. ErrGarbled
// ends the session, and the decoder remains usable.
func (d *Decoder) Next() (Frame, bool, error) {
	if !d.inSession {
		at := bytes.Index(d.buf[d.start:d.end], []byte(magic))
		if at < 0 {
			d.start = max(d.start, d.end-len(magic)+1)
			return Frame{}, false, nil
		}
		d.start += at
	}
	buffered := d.buf[d.start:d.end]
	if len(buffered) < HeaderSize {
		return Frame{}, false, nil
	}
	if string(buffered[:len(magic)]) == magic {
		if len(buffered) < helloSize {
			return Frame{}, false, nil
		}
		hello := &Hello{Tag: le.Uint64(buffered[len(magic):]), Version: le.Uint32(buffered[len(magic)+8:])}
		d.start += helloSize
		d.tag, d.inSession = hello.Tag, true
		return Frame{Hello: hello}, true, nil
	}
	if le.Uint32(buffered) > MaxPayload {
		d.inSession = false
		return Frame{}, false, ErrGarbled
	}
	end := HeaderSize + int(le.Uint32(buffered))
	if len(buffered) < end+TrailerSize {
		return Frame{}, false, nil
	}
	if le.Uint64(buffered[end:]) != d.tag {
		d.inSession = false
		return Frame{}, false, ErrGarbled
	}
	d.start += end + TrailerSize
	return Frame{ID: le.Uint32(buffered[4:]), Payload: buffered[HeaderSize:end:end]}, true, nil
}
