package fakevm

import (
	"bytes"
	"context"
	"fmt"
	"net"

	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv/memnet"
)

// session is the guest's end of a connection, after the hellos.
type session struct {
	conn net.Conn
	tag  uint64
	dec  proto.Decoder
}

// connect takes mu, and replaces the connection of a stream.
func (m *Machine) connect(d *Daemon, stream int) (net.Conn, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case d.life.Err() != nil:
		return nil, context.Cause(d.life)
	case m.life.Err() != nil:
		return nil, errEnded
	case stream < 0 || stream >= m.shape.Streams:
		return nil, fmt.Errorf("the VM has no stream %d", stream)
	}
	if old := m.conns[stream]; old != nil {
		_ = old.Close()
	}
	hostEnd, guestEnd := memnet.Pipe()
	m.conns[stream] = guestEnd
	m.changed.Broadcast()
	go m.serveStream(stream, guestEnd)
	return hostEnd, nil
}

// serveStream takes mu. It answers the hello once the guest has opened the stream.
func (m *Machine) serveStream(stream int, conn net.Conn) {
	defer conn.Close()
	s := &session{conn: conn}
	hello, ok := s.next()
	if !ok {
		return
	}
	s.tag = hello.Hello.Tag
	var serve func(*session)
	m.update(func() {
		_ = m.await(forever, func() bool { // if the VM ends, serve stays nil
			serve = m.serverOf(stream)
			return serve != nil || m.conns[stream] != conn
		})
	})
	if serve != nil {
		s.write(proto.Hello{Tag: s.tag, Version: proto.Version}.Append(nil))
		serve(s)
	}
}

// serverOf returns nil for a stream that the guest has not opened.
func (m *Machine) serverOf(stream int) func(*session) {
	switch {
	case stream == proto.ControlStream:
		return m.serveCalls
	case m.Network != nil && !m.Network.Lazy && m.Network.Stream == stream:
		return m.serveNetwork
	case m.mountOn(stream) != nil:
		return m.mountOn(stream).serve
	}
	return nil
}

// next returns false when the connection has ended. The caller may keep the payload.
func (s *session) next() (proto.Frame, bool) {
	for {
		frame, ok, err := s.dec.Next()
		if ok || err != nil {
			frame.Payload = bytes.Clone(frame.Payload)
			return frame, ok
		}
		n, err := s.conn.Read(s.dec.Space())
		if err != nil {
			return frame, false
		}
		s.dec.Filled(n)
	}
}

// write does not wait. It ignores errors, since the host then starts a new session.
func (s *session) write(b []byte) { _, _ = s.conn.Write(b) }

func (s *session) send(id uint32, payload []byte) {
	s.write(proto.AppendFrame(nil, s.tag, id, payload))
}
