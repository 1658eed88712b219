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

// A guest can miss a connection request while its driver is loading, so an unanswered request is
// retried with a growing time-out.
const firstConnectTimeout, maxConnectTimeout = 250 * time.Millisecond, 8 * time.Second

// streams tracks the connections to a guest. A snapshot resets them in the guest, but Firecracker
// leaves the host's ends open, so a reader would block for ever.
type streams struct {
	mu        sync.Mutex       // guards the fields below
	conns     map[int]net.Conn // the latest connection of each stream
	suspended bool
}

// suspend closes every connection, and allows no new one until resume.
func (s *streams) suspend() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.suspended = true
	for _, conn := range s.conns {
		_ = conn.Close()
	}
}

func (s *streams) resume() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.suspended = false
}

// open returns the connection that dial makes, or nil.
func (s *streams) open(stream int, dial func() (net.Conn, error)) net.Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.suspended {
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

// Dial connects to a stream. It waits until the VM is running and the guest is listening.
func (m *machine) Dial(ctx context.Context, stream int) (conn net.Conn, err error) {
	timeout := firstConnectTimeout
	err = m.Poll(ctx, func() (bool, error) {
		conn = m.streams.open(stream, func() (net.Conn, error) { return m.dialSocket(ctx, vsockSocket) })
		if conn == nil {
			return false, nil
		}
		err := connectPort(ctx, conn, proto.VsockPort+stream, timeout)
		if err != nil {
			_ = conn.Close()
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			timeout = min(2*timeout, maxConnectTimeout)
		}
		return err == nil, nil
	})
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// connectPort asks Firecracker to connect conn to a port in the guest. Firecracker closes conn if
// nothing listens there.
func connectPort(ctx context.Context, conn net.Conn, port int, timeout time.Duration) error {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	if _, err := fmt.Fprintf(conn, "CONNECT %d\n", port); err != nil {
		return err
	}
	// Read one byte at a time, because the guest's data directly follows the line.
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
