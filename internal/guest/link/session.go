// Package link is the host's end of the guest protocol: calls to the agent,
// and the serving side of its FUSE relay. Both reconnect by themselves. In the guest, the
// method call of package agent answers each proto.Op.
//
// The guest is untrusted. Everything that it sends is bounded and checked here, so the worst that
// it can do is make its own calls fail.
package link

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
)

// DialFunc connects to one stream of a VM.
type DialFunc func(ctx context.Context) (net.Conn, error)

// ErrNewerGuest reports an agent that speaks a protocol from a later snapd.
var ErrNewerGuest = errcode.New(errcode.Incompatible, "the sandbox's agent is newer than this snapd; upgrade snapd")

const (
	// An unanswered hello is repeated on a new connection. The gap before reconnecting lets a guest
	// that was cut off in the middle of a frame notice the break.
	firstHelloTimeout, maxHelloTimeout = 2 * time.Second, 16 * time.Second
	firstGap, maxGap                   = 20 * time.Millisecond, time.Second

	// maxStale bounds what a guest may send before it answers a hello. A correct guest has at most
	// one full set of requests in flight.
	maxStale = 16 << 20

	// writeTimeout ends a session whose guest has stopped reading.
	writeTimeout = time.Minute
)

// session is one connection after its handshake.
type session struct {
	conn net.Conn
	tag  uint64
	dec  proto.Decoder
}

// keepConnected runs serve on one session after another, until ctx ends or the
// guest turns out to be too new. The connection is closed when ctx ends.
func keepConnected(ctx context.Context, dial DialFunc, serve func(*session)) error {
	helloTimeout, gap := firstHelloTimeout, firstGap
	for {
		began := time.Now()
		err := connect(ctx, dial, helloTimeout, serve)
		switch {
		case errors.Is(err, ErrNewerGuest):
			return err
		case err != nil:
			helloTimeout = min(2*helloTimeout, maxHelloTimeout)
		case time.Since(began) > maxGap:
			helloTimeout, gap = firstHelloTimeout, firstGap
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(gap):
			gap = min(2*gap, maxGap)
		}
	}
}

func connect(ctx context.Context, dial DialFunc, helloTimeout time.Duration, serve func(*session)) error {
	conn, err := dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	s := &session{conn: conn, tag: rand.Uint64() | 1}
	if err := s.handshake(helloTimeout); err != nil {
		return err
	}
	serve(s)
	return nil
}

func (s *session) handshake(helloTimeout time.Duration) error {
	if err := s.conn.SetDeadline(time.Now().Add(helloTimeout)); err != nil {
		return err
	}
	if _, err := s.conn.Write(proto.Hello{Tag: s.tag, Version: proto.Version}.Append(nil)); err != nil {
		return err
	}
	for stale := 0; stale <= maxStale; {
		frame, ok, _ := s.dec.Next() // outside a session, Next never returns an error
		switch {
		case !ok:
			n, err := s.fill()
			if err != nil {
				return err
			}
			stale += n
		case frame.Hello.Tag != s.tag:
			s.dec.EndSession()
		case frame.Hello.Version > proto.Version:
			return fmt.Errorf("%w (guest protocol %d, this snapd speaks up to %d)",
				ErrNewerGuest, frame.Hello.Version, proto.Version)
		default:
			return s.conn.SetDeadline(time.Time{})
		}
	}
	return proto.ErrGarbled
}

func (s *session) fill() (int, error) {
	n, err := s.conn.Read(s.dec.Space())
	s.dec.Filled(n)
	return n, err
}

// next returns the next message, which is valid until the following call.
func (s *session) next() (proto.Frame, error) {
	for {
		frame, ok, err := s.dec.Next()
		switch {
		case err != nil:
			return frame, err
		case ok && frame.Hello != nil:
			return frame, proto.ErrGarbled
		case ok:
			return frame, nil
		}
		if _, err := s.fill(); err != nil {
			return frame, err
		}
	}
}

// write sends whole frames, and ends the session if it cannot. It must not be called concurrently.
func (s *session) write(parts ...[]byte) {
	err := s.conn.SetWriteDeadline(time.Now().Add(writeTimeout))
	if err == nil {
		_, err = (*net.Buffers)(&parts).WriteTo(s.conn)
	}
	if err != nil {
		_ = s.conn.Close()
	}
}
