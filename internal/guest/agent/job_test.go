package agent

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"wsfs/internal/guest/proto"
)

func TestTailKeepsTheEndOfAStream(t *testing.T) {
	stream := make([]byte, 3*proto.OutputBuffer+12345)
	_, _ = rand.NewChaCha8([32]byte{}).Read(stream)
	var kept tail
	for end := 0; end < len(stream); {
		next := min(len(stream), end+70001)
		kept.write(stream[end:next])
		end = next

		first := max(0, end-proto.OutputBuffer)
		got, from := kept.appendFrom(nil, 0, proto.MaxChunk)
		for from+int64(len(got)) < int64(end) {
			got, _ = kept.appendFrom(got, from+int64(len(got)), proto.MaxChunk)
		}
		if from != int64(first) || !bytes.Equal(got, stream[first:end]) {
			t.Fatalf("after %d bytes: got %d bytes from %d, want the bytes from %d", end, len(got), from, first)
		}
	}
}

func TestASessionLeavesNoOutputAndIsForgottenFirst(t *testing.T) {
	var table jobTable
	for i := range proto.MaxJobs {
		table.jobs = append(table.jobs, &job{state: proto.Job{Done: true}, login: i == 5, lossless: i == 5, changed: make(chan struct{})})
	}
	oldest, session := table.jobs[0], table.jobs[5]
	session.add(0, []byte("before"))
	session.release()
	session.add(0, []byte("after"))
	if out, data := session.read(proto.Read{}); len(data) > 0 || !out.End || out.Job.StdoutBytes != 11 {
		t.Errorf("got %q and %+v", data, out)
	}
	if !table.makeRoom() || table.jobs[0] != oldest || table.jobs[5] == session {
		t.Error("the session did not make room")
	}
}
