// Package netmux multiplexes many connections, opened by either side, over one guest stream.
//
// A frame's ID identifies a connection, and is odd if the host opened it. The first byte of its
// payload is its kind. A connection is opened, and then accepted or closed. Each side sends data
// only within the credit that the other has granted, may end its data, and closes exactly once. A
// close that no end precedes is a reset.
//
// The receiver of a frame therefore never blocks, and buffers a bounded amount whatever the other
// side does. Connections do not outlive their session.
//
// The agent links statically, so this package must not import net.
package netmux

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"

	"wsfs/internal/guest/proto"
)

const (
	// MaxConns bounds the connections that each side has opened, answered or not.
	MaxConns = 512

	window  = 128 << 10 // unread bytes of one direction of a connection
	maxHost = 254

	// maxData is chosen so that the largest frame takes one write to a serial port.
	maxData = MaxFrame - proto.HeaderSize - 1 - proto.TrailerSize
	// MaxFrame is the size of the largest frame on the wire.
	MaxFrame = 32 << 10
)

const (
	kindOpen   = iota + 1 // Request
	kindAccept            // nothing
	kindData              // the bytes
	kindCredit            // how many more bytes may be sent
	kindEnd               // nothing
	kindClose             // a Refusal, which matters only if the connection was not accepted
)

var le = binary.LittleEndian

// Service is what a connection is opened for.
type Service byte

// The services. The host serves the first two, and the guest the third.
const (
	Lookup  Service = iota + 1 // accepted if Host may be used and exists; carries no data
	Connect                    // TCP to Host and Port
	Inbound                    // TCP to a Port of the guest
)

// Request opens a connection. On the host, none of it can be trusted.
type Request struct {
	Service Service
	Port    uint16
	Host    string
}

// Refusal is why a connection was not accepted.
type Refusal byte

// The refusals.
const (
	Failed Refusal = iota
	Denied
	NoHost
	Busy
)

func (r Refusal) Error() string {
	switch r {
	case Denied:
		return "the connection is not allowed"
	case NoHost:
		return "there is no such host"
	case Busy:
		return "there are too many connections"
	}
	return "the connection was refused"
}

var (
	// ErrReset reports a connection that was closed without an end.
	ErrReset = errors.New("the connection was reset")

	errBroken   = errors.New("the guest channel broke")
	errProtocol = errors.New("a frame breaks the network protocol")
)

// Link is one side's end of the stream, across all its sessions. It must not be copied.
type Link struct {
	// Host is true on the host's side.
	Host bool
	// Serve handles each connection that the other side opens, in its own goroutine. The connection
	// is closed when Serve returns.
	Serve func(*Conn, Request)
	// Opening, if set, is called by each Open before that waits for a session.
	Opening func()

	serving sync.WaitGroup

	mu      sync.Mutex // guards current and changed
	current *Session
	changed chan struct{} // closed when current changes
}

// Session is a Link's connections between two breaks of its stream.
type Session struct {
	link *Link
	tag  uint64

	writing sync.Mutex // guards write and out; taken before mu
	write   func([]byte)
	out     []byte

	mu     sync.Mutex // guards the fields below, and the state of every Conn
	conns  map[uint32]*Conn
	counts [2]int // of conns, by the parity of their IDs
	lastID uint32
	ended  bool
}

// Begin starts a session, which the caller must end before starting another. Calls of write do not
// overlap. If one fails, the caller must end the session.
func (l *Link) Begin(tag uint64, write func(frame []byte)) *Session {
	s := &Session{link: l, tag: tag, write: write, conns: map[uint32]*Conn{}}
	if l.Host {
		s.lastID = 1
	}
	l.set(s)
	return s
}

func (l *Link) set(s *Session) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.current = s
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
}

// Ready waits for a session.
func (l *Link) Ready(ctx context.Context) error {
	_, err := l.await(ctx, nil)
	return err
}

func (l *Link) await(ctx context.Context, not *Session) (*Session, error) {
	for {
		l.mu.Lock()
		if l.changed == nil {
			l.changed = make(chan struct{})
		}
		s, changed := l.current, l.changed
		l.mu.Unlock()
		if s != nil && s != not {
			return s, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// Open returns an accepted connection, or a Refusal. If the session breaks first, the request is
// repeated in the next one.
func (l *Link) Open(ctx context.Context, r Request) (*Conn, error) {
	if len(r.Host) > maxHost {
		return nil, NoHost
	} else if l.Opening != nil {
		l.Opening()
	}
	var s *Session
	for {
		var err error
		if s, err = l.await(ctx, s); err != nil {
			return nil, err
		}
		if c, err := s.open(ctx, r); !errors.Is(err, errBroken) {
			return c, err
		}
	}
}

// Wait waits for every call of Serve to return. No session may be active.
func (l *Link) Wait() { l.serving.Wait() }

func (s *Session) open(ctx context.Context, r Request) (*Conn, error) {
	s.mu.Lock()
	if s.counts[s.lastID%2] >= MaxConns {
		s.mu.Unlock()
		return nil, Busy
	} else if s.ended {
		s.mu.Unlock()
		return nil, errBroken
	}
	for s.lastID += 2; s.conns[s.lastID] != nil; {
		s.lastID += 2
	}
	c := s.add(s.lastID)
	s.mu.Unlock()

	c.send(kindOpen, append(le.AppendUint16([]byte{byte(r.Service)}, r.Port), r.Host...))
	err := c.awaitAnswer(ctx)
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// add and drop are called with mu held.
func (s *Session) add(id uint32) *Conn {
	c := &Conn{s: s, id: id, credit: window}
	c.changed.L = &s.mu
	c.ctx, c.cancel = context.WithCancel(context.Background())
	s.conns[id] = c
	s.counts[id%2]++
	return c
}

func (s *Session) drop(c *Conn) {
	if c.closeSent && c.gotClose {
		delete(s.conns, c.id)
		s.counts[c.id%2]--
	}
}

// Receive handles a frame without blocking. After an error the caller must end the session.
func (s *Session) Receive(id uint32, payload []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(payload) == 0 || s.ended {
		return errProtocol
	}
	kind, body, c, ours := payload[0], payload[1:], s.conns[id], id%2 == s.lastID%2
	if kind == kindOpen {
		if c != nil || ours || s.counts[id%2] >= MaxConns || len(body) < 3 || len(body) > 3+maxHost {
			return errProtocol
		}
		c, r := s.add(id), Request{Service(body[0]), le.Uint16(body[1:]), string(body[3:])}
		s.link.serving.Go(func() {
			defer c.Close()
			s.link.Serve(c, r)
		})
		return nil
	}
	if c == nil || c.gotClose {
		return errProtocol
	}
	defer c.changed.Broadcast()
	switch {
	case kind == kindAccept && ours && !c.accepted:
		c.accepted = true
	case kind == kindData && c.accepted && !c.gotEnd && c.owed+c.unread.Len()+len(body) <= window:
		c.unread.Write(body)
	case kind == kindCredit && len(body) == 4 && le.Uint32(body) <= uint32(window-c.credit):
		c.credit += int(le.Uint32(body))
	case kind == kindEnd && c.accepted:
		c.gotEnd = true
	case kind == kindClose && len(body) == 1:
		c.gotClose, c.refusal = true, Refusal(body[0])
		c.cancel()
		s.drop(c)
	default:
		return errProtocol
	}
	return nil
}

// End resets all connections. It may be called again, until the next session begins.
func (s *Session) End() {
	s.link.set(nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ended = true
	clear(s.counts[:])
	for _, c := range s.conns {
		c.cancel()
		c.changed.Broadcast()
	}
}

// WaitForWrite, called after End, waits for a write in progress. No write follows it.
func (s *Session) WaitForWrite() {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.out = nil
}
