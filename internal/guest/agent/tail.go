package agent

import (
	"wsfs/internal/guest/proto"
)

// tail keeps the last OutputBuffer bytes of a stream.
type tail struct {
	ring []byte // grows to OutputBuffer; byte i of the stream is at i % OutputBuffer
	end  int64  // the length of the stream
}

func (t *tail) write(data []byte) {
	for len(data) > 0 {
		at := int(t.end % proto.OutputBuffer)
		n := min(len(data), proto.OutputBuffer-at)
		if at == len(t.ring) {
			t.ring = append(t.ring, data[:n]...)
		} else {
			copy(t.ring[at:], data[:n])
		}
		t.end += int64(n)
		data = data[n:]
	}
}

// appendFrom appends at most limit bytes from offset, or from the oldest byte
// kept if that is later, and returns where they begin.
func (t *tail) appendFrom(b []byte, offset int64, limit int) ([]byte, int64) {
	offset = max(offset, t.end-int64(len(t.ring)))
	if offset >= t.end {
		return b, offset
	}
	at := int(offset % proto.OutputBuffer)
	n := min(limit, int(t.end-offset), len(t.ring)-at)
	return append(b, t.ring[at:at+n]...), offset
}
