package guestagent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
	"time"

	"wsfs/internal/guestproto"
)

// hangupPoll is how often a stream is tried while the host is away. A serial
// port reads as ended for as long as that lasts, and cannot be waited on.
const hangupPoll = 5 * time.Millisecond

// openStream opens the guest's end of a stream. It stays open across sessions.
func openStream(stream int) (*os.File, error) {
	// Port 0 is reserved for a console.
	path, err := awaitDevice(fmt.Sprintf("/dev/vport*p%d", stream+1), func(string) bool { return true })
	if err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

// callFunc runs one call. Calls run concurrently; arrival gives their order.
type callFunc func(arrival uint64, op guestproto.Op, body json.RawMessage, data []byte) (result any, out []byte, err error)

type controlServer struct {
	port io.ReadWriter
	call callFunc

	mu  sync.Mutex // orders writes to port, and guards tag
	tag uint64     // of the current session
}

// serveControl answers calls until the port fails.
func serveControl(port io.ReadWriter, call callFunc) error {
	s := &controlServer{port: port, call: call}
	var dec guestproto.Decoder
	for arrival := uint64(1); ; arrival++ {
		frame, ok, err := dec.Next()
		switch {
		case err != nil:
			s.greet(0)
		case ok && frame.Hello != nil:
			s.greet(frame.Hello.Tag)
		case ok:
			go s.answer(s.tag, arrival, frame.ID, bytes.Clone(frame.Payload))
		default:
			n, err := port.Read(dec.Space())
			dec.Filled(n)
			switch {
			case errors.Is(err, io.EOF) && dec.Partial():
				dec.EndSession()
				s.greet(0)
			case errors.Is(err, io.EOF):
				time.Sleep(hangupPoll)
			case err != nil:
				return fmt.Errorf("read the control stream: %w", err)
			}
		}
	}
}

func (s *controlServer) greet(tag uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tag = tag
	s.write(guestproto.Hello{Tag: tag, Version: guestproto.Version}.Append(nil))
}

func (s *controlServer) write(b []byte) {
	if _, err := s.port.Write(b); err != nil {
		log.Print("write to the control stream: ", err)
	}
}

func (s *controlServer) answer(tag, arrival uint64, id uint32, request []byte) {
	reply, err := s.run(arrival, request)
	if err != nil {
		failure := &guestproto.Error{Code: guestproto.CodeFailed, Message: err.Error()}
		errors.As(err, &failure)
		if reply, err = (guestproto.Message{Error: failure}).Encode(nil); err != nil {
			log.Print("encode a failure: ", err)
			return
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tag == tag {
		s.write(guestproto.AppendFrame(nil, tag, id, reply))
	}
}

func (s *controlServer) run(arrival uint64, request []byte) ([]byte, error) {
	m, data, err := guestproto.DecodeMessage(request)
	if err != nil {
		return nil, err
	}
	result, out, err := s.call(arrival, m.Op, m.Body, data)
	if err != nil {
		return nil, err
	}
	body, err := json.Marshal(result)
	if err != nil {
		return nil, err
	}
	return guestproto.Message{Body: body}.Encode(out)
}

func failure(code, format string, args ...any) error {
	return &guestproto.Error{Code: code, Message: fmt.Sprintf(format, args...)}
}
