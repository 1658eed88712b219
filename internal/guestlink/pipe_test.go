package guestlink

import (
	"encoding/binary"
	"encoding/json"
	"strings"
	"testing"
	"unicode"

	"wsfs/internal/guestproto"
)

// FuzzPipeReply checks that no answer gets an oversized chunk past a pipe, or
// a result that is unsafe to log.
func FuzzPipeReply(f *testing.F) {
	f.Add([]byte(`{"body":{"ready":true,"result":{"count":-1,"first":["a\nb","","","","","","","","","","k"]}}}`), uint32(0))
	f.Add([]byte(`{"body":{"ready":true}}`), uint32(guestproto.PipeChunk+1))
	f.Add([]byte(`{"body":{"work":-5}}`), uint32(1))
	chunk := make([]byte, guestproto.PipeChunk+2)
	f.Fuzz(func(t *testing.T, head []byte, size uint32) {
		payload := append(binary.LittleEndian.AppendUint32(nil, uint32(len(head))), head...)
		var state guestproto.PipeState
		data, err := decodeReply(append(payload, chunk[:int(size)%len(chunk)]...), &state)
		if err != nil || checkChunk(state, data) != nil {
			return
		}
		if len(data) > guestproto.PipeChunk {
			t.Errorf("a chunk of %d bytes got through", len(data))
		}
		var o guestproto.Omissions
		_ = json.Unmarshal(state.Result, &o) // what a failure leaves is checked too
		o = checkOmissions(o)
		text := strings.Join(o.First, "")
		if o.Count < int64(len(o.First)) || len(text) > guestproto.MaxOmissions*maxOmissionText || strings.ContainsFunc(text, unicode.IsControl) {
			t.Errorf("unsafe result %+v", o)
		}
	})
}
