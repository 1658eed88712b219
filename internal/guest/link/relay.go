package link

import (
	"context"
	"slices"
	"sync"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// Handler runs one FUSE request, whose bytes are valid only during the call. Calls do not overlap.
// Unless the request is a FORGET, the handler must call reply exactly once, before or after it
// returns. reply does not retain its argument.
type Handler func(request []byte, reply func([]byte))

// Answer is the last request that a slot carried, with its reply.
type Answer struct {
	Slot   uint32 `json:"slot"`
	Unique uint64 `json:"unique"`
	Reply  []byte `json:"reply,omitempty"`
}

// Relay serves one mount of a guest, whose requests agent.Relay sends. It runs each request
// exactly once, however often the stream breaks.
type Relay struct {
	handle Handler
	stop   context.CancelFunc
	ended  chan struct{} // closed when the last Connect has stopped calling handle

	mu      sync.Mutex // guards the fields below, and orders writes to the session
	session *session   // nil between sessions
	slots   [proto.Slots]relaySlot
	out     []byte // deferred acknowledgements
	acks    int    // their number
}

type relaySlot struct {
	unique    uint64
	running   bool
	answered  bool     // reply is the answer to unique
	requester *session // the last session that sent this request; only it gets the reply
	reply     []byte
}

// NewRelay returns a Relay that is not yet connected. answers comes from the Answers method of an
// earlier Relay for the same mount, if there was one.
func NewRelay(handle Handler, answers []Answer) *Relay {
	r := &Relay{handle: handle, stop: func() {}, ended: make(chan struct{})}
	close(r.ended)
	for _, a := range answers {
		if a.Slot < proto.Slots {
			r.slots[a.Slot] = relaySlot{unique: a.Unique, answered: true, reply: slices.Clone(a.Reply)}
		}
	}
	return r
}

// Connect serves a stream until Disconnect, replacing any earlier stream. It does not block.
// Connect and Disconnect must not be called concurrently.
func (r *Relay) Connect(dial DialFunc) {
	r.stop()
	ctx, stop := context.WithCancel(context.Background())
	earlier, ended := r.ended, make(chan struct{})
	r.stop, r.ended = stop, ended
	go func() {
		defer close(ended)
		<-earlier
		// Ignore ErrNewerGuest: the control stream reports it.
		_ = keepConnected(ctx, dial, func(s *session) { r.serve(ctx, s) })
	}()
}

// Disconnect ends the stream, and waits until the Handler has returned for the last time. Requests
// that it has started keep running. If ctx ends first, the Handler call that is blocked is still
// the last one. Disconnect is idempotent.
func (r *Relay) Disconnect(ctx context.Context) error {
	r.stop()
	select {
	case <-r.ended:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Answers returns the replies that the guest may not have received. The list is complete once the
// Relay is disconnected and the Handler has answered every request.
func (r *Relay) Answers() []Answer {
	r.mu.Lock()
	defer r.mu.Unlock()
	var answers []Answer
	for id, s := range r.slots {
		if s.answered {
			answers = append(answers, Answer{Slot: uint32(id), Unique: s.unique, Reply: slices.Clone(s.reply)})
		}
	}
	return answers
}

func (r *Relay) serve(ctx context.Context, s *session) {
	r.setSession(s)
	for {
		frame, err := s.next()
		if err != nil || ctx.Err() != nil || !r.receive(s, frame.ID, frame.Payload) {
			break
		}
	}
	_ = s.conn.Close() // unblocks a writer that holds mu
	r.setSession(nil)
}

func (r *Relay) setSession(s *session) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.session, r.out, r.acks = s, r.out[:0], 0
}

// receive handles one request, and reports whether it follows the protocol.
func (r *Relay) receive(from *session, id uint32, request fusemsg.Request) bool {
	if !request.Valid() || id >= proto.Slots || request.Opcode() == fusemsg.Interrupt {
		return false
	}
	r.mu.Lock()
	s := &r.slots[id]
	if s.running || s.answered && s.unique == request.ID() {
		defer r.mu.Unlock()
		if s.unique != request.ID() {
			return false
		}
		s.requester = from
		if !s.running {
			r.send(id, s.reply)
		}
		return true
	}
	s.unique, s.running, s.answered, s.requester = request.ID(), true, false, from
	r.mu.Unlock()

	if request.Opcode().IsForget() {
		r.handle(request, func([]byte) {})
		r.finish(id, nil, true)
	} else {
		// A READ changes nothing, so repeating it is cheaper than keeping its reply.
		keep := request.Opcode() != fusemsg.Read // the reply may come when request has been overwritten
		r.handle(request, func(reply []byte) { r.finish(id, reply, keep) })
	}
	return true
}

func (r *Relay) finish(id uint32, reply []byte, keep bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := &r.slots[id]
	s.running, s.answered = false, keep
	if keep {
		s.reply = append(s.reply[:0], reply...)
	}
	if s.requester == r.session && r.session != nil {
		r.send(id, reply)
	}
	s.requester = nil
}

// send writes a reply, together with any deferred acknowledgements, in one system call. The caller
// holds mu.
func (r *Relay) send(id uint32, reply []byte) {
	r.out = proto.AppendHeader(r.out, id, len(reply))
	head := len(r.out)
	r.out = proto.AppendTrailer(r.out, r.session.tag)
	if len(reply) == 0 && r.acks < proto.MaxDeferred {
		r.acks++
		return
	}
	r.session.write(r.out[:head], reply, r.out[head:])
	r.out, r.acks = r.out[:0], 0
}
