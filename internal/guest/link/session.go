// Package link is the host's end of the guest protocol: calls to the agent,
// and the serving side of its FUSE relay. Both reconnect by themselves.
//
// The guest is untrusted. Whatever it sends is bounded and checked here, and the
// worst that it can do is to fail its own calls.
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
	// A hello that goes unanswered is repeated on a new connection. The gap
	// before that lets a guest that was cut off in mid-frame notice the break.
	firstPatience, maxPatience = 2 * time.Second, 16 * time.Second
	firstGap, maxGap           = 20 * time.Millisecond, time.Second

	// maxStale bounds what a guest may send before it answers a hello. An honest
	// one has at most a full set of requests on their way.
	maxStale = 16 << 20

	// writeTimeout gives up a session whose guest has stopped reading.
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
	patience, gap := firstPatience, firstGap
	for {
		began := time.Now()
		err := connect(ctx, dial, patience, serve)
		switch {
		case errors.Is(err, ErrNewerGuest):
			return err
		case err != nil:
			patience = min(2*patience, maxPatience)
		case time.Since(began) > maxGap:
			patience, gap = firstPatience, firstGap
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(gap):
			gap = min(2*gap, maxGap)
		}
	}
}

func connect(ctx context.Context, dial DialFunc, patience time.Duration, serve func(*session)) error {
	conn, err := dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	s := &session{conn: conn, tag: rand.Uint64() | 1}
	if err := s.handshake(patience); err != nil {
		return err
	}
	serve(s)
	return nil
}

func (s *session) handshake(patience time.Duration) error {
	if err := s.conn.SetDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	if _, err := s.conn.Write(proto.Hello{Tag: s.tag, Version: proto.Version}.Append(nil)); err != nil {
		return err
	}
	for stale := 0; stale <= maxStale; {
		frame, ok, _ := s.dec.Next() // outside a session nothing counts as garbled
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

// next returns the next message, which is valid until the call after.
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

// write sends whole frames, or else ends the session. Callers take turns.
func (s *session) write(parts ...[]byte) {
	err := s.conn.SetWriteDeadline(time.Now().Add(writeTimeout))
	if err == nil {
		_, err = (*net.Buffers)(&parts).WriteTo(s.conn)
	}
	if err != nil {
		_ = s.conn.Close()
	}
}
