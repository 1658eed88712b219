package agent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/guest/proto"
)

// callFunc runs one call. Calls run concurrently; arrival numbers them in the order received.
type callFunc func(arrival uint64, op proto.Op, body json.RawMessage, data []byte) (result any, out []byte, err error)

// controlServer answers the calls of a serial port, or of one connection.
type controlServer struct {
	port     io.ReadWriter
	call     callFunc
	arrivals *atomic.Uint64

	mu    sync.Mutex // orders writes to port, and guards the fields below
	tag   uint64     // of the current session
	frame []byte     // the last reply, whose memory the next one uses
}

// serveControl answers calls on a serial port until that fails.
func serveControl(port io.ReadWriter, call callFunc) error {
	return (&controlServer{port: port, call: call, arrivals: new(atomic.Uint64)}).serve(true)
}

// serveControlListener answers calls on a listener's newest connection.
func serveControlListener(listener *os.File, call callFunc) error {
	var arrivals atomic.Uint64
	hangUp := func() {}
	defer func() { hangUp() }()
	for {
		conn, err := awaitHost(listener)
		if err != nil {
			return err
		}
		hangUp()
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			defer conn.Close()
			_ = (&controlServer{port: conn, call: call, arrivals: &arrivals}).serve(false) // the host reconnects
		}()
		// Wait for the old connection's reader, so that none of its calls is numbered after a call
		// on the new connection.
		hangUp = func() {
			_ = conn.Close()
			<-ended
		}
	}
}

// serve returns when reading the port fails. End of file counts as a failure, except on a serial
// port, where it only means that the host is not connected.
func (s *controlServer) serve(serial bool) error {
	var dec proto.Decoder
	for {
		frame, ok, err := dec.Next()
		switch {
		case err != nil:
			s.greet(0)
		case ok && frame.Hello != nil:
			s.greet(frame.Hello.Tag)
		case ok:
			go s.answer(s.tag, s.arrivals.Add(1), frame.ID, bytes.Clone(frame.Payload))
		default:
			n, err := s.port.Read(dec.Space())
			dec.Filled(n)
			switch {
			case serial && errors.Is(err, io.EOF) && dec.Partial():
				dec.EndSession()
				s.greet(0)
			case serial && errors.Is(err, io.EOF):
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
	s.write(proto.Hello{Tag: tag, Version: proto.Version}.Append(nil))
}

// write ignores errors, because the host repeats a call that gets no reply. They are not logged
// either: every VM snapshot causes some, and the console is slow.
func (s *controlServer) write(b []byte) { _, _ = s.port.Write(b) }

func (s *controlServer) answer(tag, arrival uint64, id uint32, request []byte) {
	reply, data, err := s.run(arrival, request)
	if err != nil {
		failure := &proto.Error{Code: proto.CodeFailed, Message: err.Error()}
		errors.As(err, &failure)
		if reply, err = (proto.Message{Error: failure}).Encode(nil); err != nil {
			log.Print("encode a failure: ", err)
			return
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tag == tag {
		s.frame = append(append(proto.AppendHeader(s.frame[:0], id, len(reply)+len(data)), reply...), data...)
		s.frame = proto.AppendTrailer(s.frame, tag)
		s.write(s.frame)
	}
}

// run returns a reply's payload in two parts, so that its data is copied only once.
func (s *controlServer) run(arrival uint64, request []byte) (reply, data []byte, err error) {
	m, data, err := proto.DecodeMessage(request)
	if err != nil {
		return nil, nil, err
	}
	result, data, err := s.call(arrival, m.Op, m.Body, data)
	if err != nil {
		return nil, nil, err
	}
	body, err := json.Marshal(result)
	if err != nil {
		return nil, nil, err
	}
	if reply, err = (proto.Message{Body: body}).Encode(nil); err == nil {
		err = proto.CheckPayload(len(reply) + len(data))
	}
	if err != nil {
		return nil, nil, err
	}
	return reply, data, nil
}
