package agent

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"testing/synctest"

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

func TestAJobWaitsForEachReaderThatHasJoined(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := &job{changed: make(chan struct{})}
		chunk := make([]byte, proto.MaxChunk)
		j.add(0, chunk)
		for reader := range uint64(proto.MaxReaders + 1) {
			if state, err := j.join(reader + 1); state.StdoutBytes != proto.MaxChunk || (err == nil) != (reader < proto.MaxReaders) {
				t.Fatalf("reader %d got %+v and %v", reader, state, err)
			}
		}
		go func() {
			for range 2 * proto.OutputBuffer / proto.MaxChunk {
				j.add(0, chunk)
			}
		}()
		wantWritten := func(want int64) {
			t.Helper()
			if synctest.Wait(); j.wait(0).StdoutBytes != want {
				t.Fatalf("it has written %d bytes, want %d", j.wait(0).StdoutBytes, want)
			}
		}
		j.read(proto.Read{Reader: 1, Offsets: [2]int64{2 * proto.MaxChunk}})
		wantWritten(proto.OutputBuffer + proto.MaxChunk)
		for reader := uint64(2); reader <= proto.MaxReaders; reader++ {
			j.leave(reader)
			j.read(proto.Read{Reader: reader}) // one that was overtaken
		}
		wantWritten(proto.OutputBuffer + 2*proto.MaxChunk)
		j.abandon()
		wantWritten(2*proto.OutputBuffer + proto.MaxChunk)
	})
}
