package link

import (
	"encoding/binary"
	"encoding/json"
	"strings"
	"testing"
	"unicode"

	"wsfs/internal/guest/proto"
)

// FuzzPipeReply checks that no answer gets an oversized chunk past a pipe, or
// a result that is unsafe to log.
func FuzzPipeReply(f *testing.F) {
	f.Add([]byte(`{"body":{"ready":true,"result":{"count":-1,"first":["a\nb","","","","","","","","","","k"]}}}`), uint32(0))
	f.Add([]byte(`{"body":{"ready":true}}`), uint32(proto.PipeChunk+1))
	f.Add([]byte(`{"body":{"work":-5}}`), uint32(1))
	chunk := make([]byte, proto.PipeChunk+2)
	f.Fuzz(func(t *testing.T, head []byte, size uint32) {
		payload := append(binary.LittleEndian.AppendUint32(nil, uint32(len(head))), head...)
		var state proto.PipeState
		data, err := decodeReply(append(payload, chunk[:int(size)%len(chunk)]...), &state)
		if err != nil || checkChunk(state, data) != nil {
			return
		}
		if len(data) > proto.PipeChunk {
			t.Errorf("a chunk of %d bytes got through", len(data))
		}
		var o proto.Omissions
		_ = json.Unmarshal(state.Result, &o) // what a failure leaves is checked too
		o = checkOmissions(o)
		text := strings.Join(o.First, "")
		if o.Count < int64(len(o.First)) || len(text) > proto.MaxOmissions*maxOmissionText || strings.ContainsFunc(text, unicode.IsControl) {
			t.Errorf("unsafe result %+v", o)
		}
	})
}
