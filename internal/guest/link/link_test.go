package link

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"
	"unicode"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// fakeGuest answers each connection's hello with version, then runs script.
func fakeGuest(version uint32, script func(*session)) DialFunc {
	return func(context.Context) (net.Conn, error) {
		host, guest := net.Pipe()
		go func() {
			defer guest.Close()
			s := &session{conn: guest}
			if _, err := s.fill(); err != nil {
				return
			}
			frame, _, _ := s.dec.Next()
			s.tag = frame.Hello.Tag
			s.write(proto.Hello{Tag: s.tag, Version: version}.Append([]byte("stale bytes")))
			script(s)
		}()
		return host, nil
	}
}

func deadline(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	return ctx
}

func TestACallIsRepeatedInTheNextSession(t *testing.T) {
	seen := make(chan []byte, 2)
	c := NewClient(fakeGuest(proto.Version, func(s *session) {
		frame, err := s.next()
		if err != nil {
			return
		}
		if seen <- bytes.Clone(frame.Payload); len(seen) == 2 {
			reply, _ := proto.Message{Body: []byte(`{"pid":42,"command":"a\u001b[2Jb"}`)}.Encode(nil)
			s.write(proto.AppendFrame(nil, s.tag, frame.ID, reply))
			_, _ = s.next()
		}
	}))
	defer c.Close()
	job, err := c.Start(deadline(t), proto.Start{ID: "j", Argv: []string{"true"}})
	if err != nil || job.PID != 42 || job.Command != "a [2Jb" {
		t.Fatalf("got %+v, %v", job, err)
	}
	if first, second := <-seen, <-seen; !bytes.Equal(first, second) {
		t.Errorf("sent %q, then %q", first, second)
	}
}

func TestANewerAgentIsRefused(t *testing.T) {
	c := NewClient(fakeGuest(proto.Version+1, func(*session) {}))
	defer c.Close()
	if err := c.Ready(deadline(t)); !errors.Is(err, ErrNewerGuest) {
		t.Errorf("got %v", err)
	}
}

func fuseRequest(opcode uint32, unique uint64) []byte {
	request := make([]byte, 40)
	binary.LittleEndian.PutUint32(request, 40)
	binary.LittleEndian.PutUint32(request[4:], opcode)
	binary.LittleEndian.PutUint64(request[8:], unique)
	return request
}

func TestAnswersOutliveTheRelay(t *testing.T) {
	const mkdir = 9
	replies := make(chan string, 1)
	guest := fakeGuest(proto.Version, func(s *session) {
		s.write(proto.AppendFrame(nil, s.tag, 3, fuseRequest(mkdir, 10)))
		if frame, err := s.next(); err == nil {
			replies <- string(frame.Payload)
			_, _ = s.next()
		}
	})
	var answers []Answer
	for _, outcome := range []string{"made", "exists"} {
		r := NewRelay(func(_ []byte, reply func([]byte)) { reply([]byte(outcome)) }, answers)
		r.Connect(guest)
		select {
		case got := <-replies:
			if got != "made" {
				t.Errorf("the guest was told %q", got)
			}
		case <-deadline(t).Done():
			t.Error("no reply")
		}
		disconnect(t, r)
		answers = r.Answers()
	}
}

func TestDisconnectGivesUpOnABlockedHandler(t *testing.T) {
	calls, unblock := make(chan struct{}, 2), make(chan struct{})
	r := NewRelay(func([]byte, func([]byte)) {
		calls <- struct{}{}
		select {
		case <-unblock:
		case <-t.Context().Done():
		}
	}, nil)
	t.Cleanup(func() { disconnect(t, r) })
	r.Connect(fakeGuest(proto.Version, func(s *session) {
		s.write(proto.AppendFrame(proto.AppendFrame(nil, s.tag, 0, fuseRequest(1, 1)), s.tag, 1, fuseRequest(1, 2)))
		_, _ = s.next()
	}))
	select {
	case <-calls:
	case <-deadline(t).Done():
		t.Fatal("no request came")
	}
	brief, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if err := r.Disconnect(brief); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("while the handler is blocked: got %v", err)
	}
	close(unblock)
	if disconnect(t, r); len(calls) > 0 {
		t.Error("the handler was called after the disconnect")
	}
}

// cannedConn is a guest that has said all it will.
type cannedConn struct {
	net.Conn
	said io.Reader
}

func (c cannedConn) Read(b []byte) (int, error)     { return c.said.Read(b) }
func (cannedConn) Write(b []byte) (int, error)      { return len(b), nil }
func (cannedConn) Close() error                     { return nil }
func (cannedConn) SetDeadline(time.Time) error      { return nil }
func (cannedConn) SetWriteDeadline(time.Time) error { return nil }

// FuzzRelay checks that no stream gets a malformed request past the relay, or
// more requests running than there are slots.
func FuzzRelay(f *testing.F) {
	var flood []byte
	for id := range uint32(proto.Slots + 2) {
		flood = proto.AppendFrame(flood, 1, id, fuseRequest(1, uint64(id)))
	}
	f.Add(flood)
	f.Add(proto.AppendFrame(proto.AppendFrame(nil, 1, 0, fuseRequest(1, 1)), 1, 0, fuseRequest(1, 2)))
	f.Add(proto.AppendFrame(nil, 1, 0, fuseRequest(uint32(fusemsg.Forget), 1)[:39]))
	f.Fuzz(func(t *testing.T, stream []byte) {
		running := 0
		r := NewRelay(func(request []byte, _ func([]byte)) {
			ok := fusemsg.Request(request).Valid()
			if ok && !fusemsg.Request(request).Opcode().IsForget() {
				running++
			}
			if !ok || running > proto.Slots {
				t.Fatalf("request %x got through, with %d running", request, running)
			}
		}, nil)
		hello := proto.Hello{Tag: 1, Version: proto.Version}.Append(nil)
		s := &session{tag: 1, conn: cannedConn{said: bytes.NewReader(append(hello, stream...))}}
		if err := s.handshake(time.Second); err != nil {
			t.Fatal(err)
		}
		r.serve(t.Context(), s)
	})
}

// FuzzReply checks that whatever a guest answers is safe to slice, print and
// pass on as JSON.
func FuzzReply(f *testing.F) {
	f.Add([]byte(`{"body":{"offsets":[5,0],"sizes":[2,1],"job":{"command":"\u001b","exit_code":-4}}}`), []byte("abc"))
	f.Add([]byte(`{"body":{"offsets":[5,0],"sizes":[-1,9]}}`), []byte("abc"))
	f.Add([]byte(`{"error":{"code":"x","message":"two\nlines"}}`), []byte(nil))
	f.Fuzz(func(t *testing.T, head, data []byte) {
		payload := append(append(binary.LittleEndian.AppendUint32(nil, uint32(len(head))), head...), data...)
		var out proto.Output
		data, err := decodeReply(payload, &out)
		job := checkJob(out.Job, "j")
		text := job.Command
		if err != nil {
			text = err.Error()
		}
		if strings.ContainsFunc(text, unicode.IsControl) || len(text) > maxErrorText {
			t.Errorf("unsafe text %q", text)
		}
		if _, err := json.Marshal(job); err != nil || job.ExitCode != int(uint8(job.ExitCode)) {
			t.Errorf("unsafe job %+v: %v", job, err)
		}
		pieces, err := splitOutput(proto.Read{Offsets: [2]int64{5, 0}}, out, data)
		if err == nil && (out.Offsets[0] < 5 || len(pieces[0])+len(pieces[1]) > len(data)) {
			t.Errorf("unsafe output %+v", out)
		}
	})
}

func disconnect(t *testing.T, r *Relay) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if err := r.Disconnect(ctx); err != nil {
		t.Error(err)
	}
}

// FuzzCalls gives one answer to every call that has a result, through a real
// session, and checks the bounds that callers rely on.
func FuzzCalls(f *testing.F) {
	f.Add([]byte(`{"body":[{"id":"a\nb","stdout_bytes":-1},null]}`))
	f.Add([]byte(`{"body":[` + strings.Repeat("{},", 2*proto.MaxJobs) + `{}]}`))
	f.Add([]byte(`{"body":{"cpu_percent":-1,"memory":5,"sizes":[1,0],"stderr_bytes":-9}}`))
	f.Fuzz(func(t *testing.T, head []byte) {
		head = head[:min(len(head), proto.MaxPayload-4)]
		reply := append(binary.LittleEndian.AppendUint32(nil, uint32(len(head))), head...)
		c := NewClient(fakeGuest(proto.Version, func(s *session) {
			for frame, err := s.next(); err == nil; frame, err = s.next() {
				s.write(proto.AppendFrame(nil, s.tag, frame.ID, reply))
			}
		}))
		defer c.Close()
		ctx := deadline(t)
		jobs, _ := c.Jobs(ctx)
		if len(jobs) > proto.MaxJobs {
			t.Errorf("%d jobs got through", len(jobs))
		}
		waited, _ := c.Wait(ctx, "j", 0)
		out, _, _ := c.Read(ctx, proto.Read{ID: "j"})
		if out.Job.ID == "j" {
			jobs = append(jobs, out.Job)
		}
		for _, job := range append(jobs, waited) {
			if strings.ContainsFunc(job.ID+job.Command, unicode.IsControl) || min(job.StdoutBytes, job.StderrBytes) < 0 {
				t.Errorf("unsafe job %+v", job)
			}
		}
		if u, err := c.Usage(ctx); err == nil && (u.CPUPercent < 0 || min(u.Memory, u.Disk, u.Tasks) < 0) {
			t.Errorf("unsafe usage %+v", u)
		}
		if ctx.Err() != nil {
			t.Error("a call hung")
		}
	})
}
