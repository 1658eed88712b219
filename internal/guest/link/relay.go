package link

import (
	"context"
	"slices"
	"sync"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// Handler runs one FUSE request, which is valid only during the call. Calls do
// not overlap. Unless the request is a FORGET, it calls reply once, then or
// later; reply keeps no reference to its argument.
type Handler func(request []byte, reply func([]byte))

// Answer is the last request that a slot carried, with its reply.
type Answer struct {
	Slot   uint32 `json:"slot"`
	Unique uint64 `json:"unique"`
	Reply  []byte `json:"reply,omitempty"`
}

// Relay serves one mount of a guest, and runs each request once however often
// the stream breaks.
type Relay struct {
	handle Handler
	stop   context.CancelFunc
	ended  chan struct{} // closed when the last Connect has stopped calling handle

	mu      sync.Mutex // also orders writes to the session
	session *session   // nil between sessions
	slots   [proto.Slots]relaySlot
	out     []byte // deferred acknowledgements
	acks    int    // their number
}

type relaySlot struct {
	unique   uint64
	running  bool
	answered bool     // reply is the answer to unique
	asker    *session // the last to send this request; only that one gets the reply
	reply    []byte
}

// NewRelay returns a Relay that is not yet connected. The answers are those of
// an earlier Relay of the same mount, if there was one.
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

// Connect serves a stream until Disconnect, in place of any earlier one. It never
// waits. Calls of the two must not overlap.
func (r *Relay) Connect(dial DialFunc) {
	r.stop()
	ctx, stop := context.WithCancel(context.Background())
	earlier, ended := r.ended, make(chan struct{})
	r.stop, r.ended = stop, ended
	go func() {
		defer close(ended)
		<-earlier
		// The control stream reports a guest that is too new.
		_ = keepConnected(ctx, dial, func(s *session) { r.serve(ctx, s) })
	}()
}

// Disconnect ends the stream, and waits until the Handler is not being called
// and will not be again; requests that it has begun go on. If ctx ends first,
// the call that is blocked is the last. It may be repeated.
func (r *Relay) Disconnect(ctx context.Context) error {
	r.stop()
	select {
	case <-r.ended:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Answers returns the replies that the guest may not have received. They are
// complete when the Relay is disconnected and the Handler has answered all.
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
	_ = s.conn.Close() // frees a writer that holds mu
	r.setSession(nil)
}

func (r *Relay) setSession(s *session) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.session, r.out, r.acks = s, r.out[:0], 0
}

// receive acts on one request, and reports whether it kept to the protocol.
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
		if s.asker = from; !s.running {
			r.send(id, s.reply)
		}
		return true
	}
	s.unique, s.running, s.answered, s.asker = request.ID(), true, false, from
	r.mu.Unlock()

	if request.Opcode().IsForget() {
		r.handle(request, func([]byte) {})
		r.finish(id, nil, true)
	} else {
		// A READ changes nothing, and is cheaper to repeat than to keep.
		r.handle(request, func(reply []byte) { r.finish(id, reply, request.Opcode() != fusemsg.Read) })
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
	if s.asker == r.session && r.session != nil {
		r.send(id, reply)
	}
	s.asker = nil
}

// send writes a reply in one system call with the acknowledgements that were
// waiting for one. The caller holds mu.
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
