package guestlink

import (
	"context"
	"slices"
	"sync"

	"wsfs/internal/guestproto"
)

// Handler runs one FUSE request, which is valid only during the call. Unless
// the request is a FORGET, it calls reply exactly once, then or later; reply
// keeps no reference to its argument.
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
	done   chan struct{}

	mu      sync.Mutex // also orders writes to the session
	idle    *sync.Cond // signalled when a slot stops running
	session *session   // nil between sessions
	slots   [guestproto.Slots]relaySlot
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

// StartRelay serves a stream until Stop. The answers are those that an earlier
// Relay of the same mount returned, if there was one.
func StartRelay(dial DialFunc, handle Handler, answers []Answer) *Relay {
	ctx, stop := context.WithCancel(context.Background())
	r := newRelay(handle, answers)
	r.stop = stop
	go func() {
		defer close(r.done)
		_ = keepConnected(ctx, dial, r.serve) // the control stream reports a guest that is too new
	}()
	return r
}

func newRelay(handle Handler, answers []Answer) *Relay {
	r := &Relay{handle: handle, done: make(chan struct{})}
	r.idle = sync.NewCond(&r.mu)
	for _, a := range answers {
		if a.Slot < guestproto.Slots {
			r.slots[a.Slot] = relaySlot{unique: a.Unique, answered: true, reply: slices.Clone(a.Reply)}
		}
	}
	return r
}

// Disconnect takes no more requests. Those that are running go on.
func (r *Relay) Disconnect() { r.stop() }

// Stop disconnects, waits for the requests that are running, and returns the
// answers that the guest may not have received.
func (r *Relay) Stop() []Answer {
	r.stop()
	<-r.done
	r.mu.Lock()
	defer r.mu.Unlock()
	var answers []Answer
	for id := range r.slots {
		s := &r.slots[id]
		for s.running {
			r.idle.Wait()
		}
		if s.answered {
			answers = append(answers, Answer{Slot: uint32(id), Unique: s.unique, Reply: s.reply})
		}
	}
	return answers
}

func (r *Relay) serve(s *session) {
	r.setSession(s)
	for {
		frame, err := s.next()
		if err != nil || !r.receive(s, frame.ID, frame.Payload) {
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
func (r *Relay) receive(from *session, id uint32, request []byte) bool {
	header, ok := guestproto.ParseFuseHeader(request)
	if !ok || id >= guestproto.Slots || header.Opcode == guestproto.FuseInterrupt {
		return false
	}
	r.mu.Lock()
	s := &r.slots[id]
	if s.running || s.answered && s.unique == header.Unique {
		defer r.mu.Unlock()
		if s.unique != header.Unique {
			return false
		}
		if s.asker = from; !s.running {
			r.send(id, s.reply)
		}
		return true
	}
	s.unique, s.running, s.answered, s.asker = header.Unique, true, false, from
	r.mu.Unlock()

	if header.IsForget() {
		r.handle(request, func([]byte) {})
		r.finish(id, nil, true)
	} else {
		// A READ changes nothing, and is cheaper to repeat than to keep.
		r.handle(request, func(reply []byte) { r.finish(id, reply, header.Opcode != guestproto.FuseRead) })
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
	r.idle.Broadcast()
}

// send writes a reply in one system call with the acknowledgements that were
// waiting for one. The caller holds mu.
func (r *Relay) send(id uint32, reply []byte) {
	r.out = guestproto.AppendHeader(r.out, id, len(reply))
	head := len(r.out)
	r.out = guestproto.AppendTrailer(r.out, r.session.tag)
	if len(reply) == 0 && r.acks < guestproto.MaxDeferred {
		r.acks++
		return
	}
	r.session.write(r.out[:head], reply, r.out[head:])
	r.out, r.acks = r.out[:0], 0
}
