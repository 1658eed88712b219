// Package proto is what snapd and the agent inside a VM say to each other.
//
// A VM has numbered byte streams. Stream 0 carries control calls, and each
// further stream carries the FUSE messages of one mount. A stream may break at
// any byte, and a serial port may hide the break from the guest, so a stream is
// a series of sessions: the host opens one with a hello that holds a random
// tag, the guest echoes it, and every frame ends with that tag. A frame that
// was spliced from two sessions therefore never passes for a whole one.
//
// A paused VM holds the agent that it booted with, which makes this a stored
// format: a later snapd must go on speaking every earlier Version.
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

	// magic opens a hello. Read as a frame's length, it is far above MaxPayload.
	magic     = "\xffwsfsvm\xff"
	helloSize = len(magic) + 8 + 4

	// minSpace is the least room that a Decoder offers for a read.
	minSpace = 64 << 10
)

var le = binary.LittleEndian

// ErrGarbled reports bytes that are no frame of the current session.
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

// AppendTrailer ends a frame of the session tag.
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

// Decoder cuts a stream into frames. It does no I/O, so that an event loop can
// drive it: read into Space, call Filled, then call Next until it has no more.
// Outside a session it skips everything up to the next hello.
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
		held := d.buf[d.start:d.end]
		if len(d.buf)-len(held) < minSpace {
			d.buf = make([]byte, len(held)+d.Missing()+2*minSpace)
		}
		d.start, d.end = 0, copy(d.buf, held)
	}
	return d.buf[d.end:]
}

// Filled records that n bytes were read into Space.
func (d *Decoder) Filled(n int) { d.end += n }

// Missing returns how many bytes a frame that has begun is known to lack.
func (d *Decoder) Missing() int {
	held := d.buf[d.start:d.end]
	if !d.inSession || len(held) < HeaderSize || le.Uint32(held) > MaxPayload {
		return 0
	}
	return max(0, HeaderSize+int(le.Uint32(held))+TrailerSize-len(held))
}

// Partial reports whether a frame of the session has begun and not ended.
func (d *Decoder) Partial() bool { return d.inSession && d.start < d.end }

// EndSession makes the decoder look for a hello, also in the bytes it holds.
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
	held := d.buf[d.start:d.end]
	if len(held) < HeaderSize {
		return Frame{}, false, nil
	}
	if string(held[:len(magic)]) == magic {
		if len(held) < helloSize {
			return Frame{}, false, nil
		}
		hello := &Hello{Tag: le.Uint64(held[len(magic):]), Version: le.Uint32(held[len(magic)+8:])}
		d.start += helloSize
		d.tag, d.inSession = hello.Tag, true
		return Frame{Hello: hello}, true, nil
	}
	if le.Uint32(held) > MaxPayload {
		d.inSession = false
		return Frame{}, false, ErrGarbled
	}
	end := HeaderSize + int(le.Uint32(held))
	if len(held) < end+TrailerSize {
		return Frame{}, false, nil
	}
	if le.Uint64(held[end:]) != d.tag {
		d.inSession = false
		return Frame{}, false, ErrGarbled
	}
	d.start += end + TrailerSize
	return Frame{ID: le.Uint32(held[4:]), Payload: held[HeaderSize:end:end]}, true, nil
}
