package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"wsfs/internal/guest/proto"
)

// A guest can lose a request for a connection while its driver is loading, so
// one that goes unanswered is repeated, with growing patience.
const firstPatience, maxPatience = 250 * time.Millisecond, 8 * time.Second

// streams knows the connections to a guest. A snapshot resets them in the guest,
// but Firecracker leaves the host's ends open, and a reader would wait for ever.
type streams struct {
	mu    sync.Mutex
	conns map[int]net.Conn // the last of each stream
	held  bool
}

// hold ends every connection, and admits none until release.
func (s *streams) hold() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.held = true
	for _, conn := range s.conns {
		_ = conn.Close()
	}
}

func (s *streams) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.held = false
}

// open returns the connection that dial makes, or nil.
func (s *streams) open(stream int, dial func() (net.Conn, error)) net.Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held {
		return nil
	}
	conn, err := dial()
	if err != nil {
		return nil
	}
	if s.conns == nil {
		s.conns = map[int]net.Conn{}
	}
	s.conns[stream] = conn
	return conn
}

// Dial waits until the guest listens, and the VM runs.
func (m *machine) Dial(ctx context.Context, stream int) (conn net.Conn, err error) {
	patience := firstPatience
	err = m.Poll(ctx, func() (bool, error) {
		if conn = m.streams.open(stream, func() (net.Conn, error) { return m.dialSocket(ctx, vsockSocket) }); conn == nil {
			return false, nil
		}
		err := connectPort(ctx, conn, proto.VsockPort+stream, patience)
		if err != nil {
			_ = conn.Close()
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			patience = min(2*patience, maxPatience)
		}
		return err == nil, nil
	})
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// connectPort asks Firecracker to join conn to a port of the guest. It hangs up
// if nothing listens there.
func connectPort(ctx context.Context, conn net.Conn, port int, patience time.Duration) error {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := conn.SetDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	if _, err := fmt.Fprintf(conn, "CONNECT %d\n", port); err != nil {
		return err
	}
	// The guest's bytes follow the line at once, so none may be read ahead.
	var line [32]byte
	for i := range line {
		if _, err := io.ReadFull(conn, line[i:i+1]); err != nil {
			return err
		}
		if line[i] == '\n' && strings.HasPrefix(string(line[:i]), "OK ") {
			return conn.SetDeadline(time.Time{})
		}
	}
	return fmt.Errorf("the answer to CONNECT is %q", line)
}
