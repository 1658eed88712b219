package proto

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"testing"
)

// decodeAll feeds stream to a decoder in pieces, and describes what comes out.
func decodeAll(t *testing.T, stream []byte, piece int) (events []string) {
	t.Helper()
	var d Decoder
	for len(stream) > 0 {
		n := copy(d.Space(), stream[:min(piece, len(stream))])
		d.Filled(n)
		stream = stream[n:]
		for more := true; more; {
			frame, ok, err := d.Next()
			switch {
			case errors.Is(err, ErrGarbled):
				events = append(events, "garbled")
			case !ok:
				more = false
			case frame.Hello != nil:
				events = append(events, fmt.Sprint("hello ", frame.Hello.Tag))
			default:
				events = append(events, fmt.Sprintf("%d %s", frame.ID, frame.Payload))
			}
		}
		if len(d.buf) > MaxFrame+2*minSpace {
			t.Fatalf("the decoder grew to %d bytes", len(d.buf))
		}
	}
	return events
}

func TestFramesSurviveAnySplit(t *testing.T) {
	large := bytes.Repeat([]byte("x"), MaxPayload)
	stream := Hello{Tag: 7}.Append([]byte("left over from before"))
	want := []string{"hello 7"}
	for id, payload := range [][]byte{nil, large, Hello{Tag: 9}.Append(nil), large, []byte("end")} {
		stream = AppendFrame(stream, 7, uint32(id), payload)
		want = append(want, fmt.Sprintf("%d %s", id, payload))
	}
	for _, piece := range []int{1, 13, 4096, len(stream)} {
		if got := decodeAll(t, stream, piece); !slices.Equal(got, want) {
			t.Errorf("in pieces of %d bytes: %.40q", piece, got)
		}
	}
}

// A serial port may hide a reconnect, so the next session follows a cut frame
// with nothing between them.
func TestACutFrameIsNeverDelivered(t *testing.T) {
	frame := AppendFrame(nil, 7, 1, []byte("the old session's last words"))
	next := AppendFrame(Hello{Tag: 9}.Append(nil), 9, 2, bytes.Repeat([]byte("n"), 300))
	for cut := HeaderSize; cut < len(frame); cut++ {
		got := decodeAll(t, slices.Concat(Hello{Tag: 7}.Append(nil), frame[:cut], next), 5)
		if want := []string{"hello 7", "garbled", "hello 9", "2 " + string(bytes.Repeat([]byte("n"), 300))}; !slices.Equal(got, want) {
			t.Fatalf("cut after %d bytes: %.40q", cut, got)
		}
	}
}

// The bytes of version 1 are in the memory of paused VMs, and may never change.
func TestWireFormatOfVersion1(t *testing.T) {
	payload, err := Message{Op: OpWait, Body: []byte(`{"id":"a"}`)}.Encode([]byte("D"))
	if err != nil {
		t.Fatal(err)
	}
	got := AppendFrame(Hello{Tag: 3, Version: 1}.Append(nil), 3, 5, payload)
	const tag = "\x03\x00\x00\x00\x00\x00\x00\x00"
	want := "\xffwsfsvm\xff" + tag + "\x01\x00\x00\x00" +
		"\x28\x00\x00\x00\x05\x00\x00\x00" + "\x23\x00\x00\x00" + `{"op":"job.wait","body":{"id":"a"}}D` + tag
	if string(got) != want {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func FuzzDecoder(f *testing.F) {
	f.Add(AppendFrame(Hello{Tag: 1}.Append(nil), 1, 2, []byte("payload")), uint8(3))
	f.Add(AppendHeader(Hello{Tag: 1}.Append([]byte(magic)), 0, MaxPayload+1), uint8(0))
	f.Fuzz(func(t *testing.T, stream []byte, piece uint8) {
		whole, pieces := decodeAll(t, stream, len(stream)), decodeAll(t, stream, int(piece)+1)
		if !slices.Equal(whole, pieces) {
			t.Errorf("whole: %q\nin pieces: %q", whole, pieces)
		}
	})
}
