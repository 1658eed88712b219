package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// RelayName is the name under which the agent runs itself as a relay.
const RelayName = "snapd-relay"

// The descriptors that a relay inherits.
const (
	relayDevice = 3
	relayPort   = 4 // from openStream
)

const (
	// A request of up to smallRequest bytes is copied into its slot. A larger one keeps the buffer
	// that it was read into. At most maxBuffers are in use that way.
	smallRequest = 32 << 10
	maxBuffers   = 5

	// burstGap is the idle time after which deferred FORGETs are sent. It is well above a timer
	// tick, so that a wait does not need to reprogram the timer.
	burstGap = 50 * time.Millisecond

	// spinLimit bounds how long the relay reads in a loop for a reply. After a reply that took
	// longer, as on a busy host, it sleeps for the next spinBackoff replies.
	spinLimit   = 300 * time.Microsecond
	spinBackoff = 16

	// runtimeSlack is how late the timers of the runtime's own threads may fire.
	runtimeSlack = 250 * time.Millisecond
)

// Relay carries one mount's FUSE messages between /dev/fuse and its stream, at whose other
// end is the host's link.Relay. It returns only on failure.
func Relay() error {
	// Ignore a job that signals every process, as kill -1 does.
	signal.Ignore(unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT)
	runtime.LockOSThread()
	slowOtherThreads()
	return runRelay(relayDevice, relayPort, slices.Contains(os.Args, bucketArg))
}

// slowOtherThreads keeps the runtime's sysmon thread from waking every 20 µs to 10 ms while the
// relay works. Under emulation each time costs about as much as a request. A failure only costs speed.
func slowOtherThreads() {
	threads, _ := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		if thread.Name() != strconv.Itoa(unix.Gettid()) {
			_ = writeSetting("/proc/"+thread.Name()+"/timerslack_ns", strconv.FormatInt(runtimeSlack.Nanoseconds(), 10))
		}
	}
}

// relay is a single-threaded event loop, because under emulation a thread switch costs more than
// the rest of a request. It never blocks on a write to the host, because the host may itself be
// blocked writing a reply.
type relay struct {
	device   int
	listener int  // -1 on a serial port
	port     int  // the stream: a serial port or a vsock connection; -1 while a listener has none
	bucket   bool // as in proto.Mount

	dec proto.Decoder
	tag uint64 // of the session; zero outside one

	slots [proto.Slots]slot
	free  []uint32 // slots without a request

	awaited   int // the number of requests in slots for which the kernel expects a reply
	spinPause int // the number of replies to sleep for before spinning again

	buffers [][]byte // unused read buffers
	lent    int      // the number of read buffers that slots are using

	out      []byte   // frames to send first, in one write
	large    [][]byte // frames to send after out, in order
	sent     int      // how much of out is sent
	deferred int      // the number of FORGETs in out, if it has nothing else; they wait for the next request
}

type slot struct {
	frame  []byte // header and request; empty when the slot is free
	small  []byte // the slot's own buffer, for small requests
	unique uint64
	forget bool
}

func runRelay(device, port int, bucket bool) error {
	if err := errors.Join(unix.SetNonblock(device, true), unix.SetNonblock(port, true)); err != nil {
		return err
	}
	r := &relay{device: device, listener: -1, port: port, bucket: bucket}
	if isListener(port) {
		r.listener, r.port = port, -1
		defer r.hangUp()
	}
	for id := range uint32(proto.Slots) {
		r.free = append(r.free, id)
	}
	for {
		if err := r.step(); err != nil {
			return err
		}
	}
}

func (r *relay) step() error {
	fds := [3]unix.PollFd{{Fd: -1}, {Fd: int32(r.port), Events: unix.POLLIN}, {Fd: int32(r.listener), Events: unix.POLLIN}}
	if r.deferred == 0 && r.unsent() {
		fds[1].Events |= unix.POLLOUT
	} else if r.tag != 0 && len(r.free) > 0 && r.lent < maxBuffers {
		fds[0] = unix.PollFd{Fd: int32(r.device), Events: unix.POLLIN}
	}
	timeout := -1
	if r.deferred > 0 {
		timeout = int(burstGap.Milliseconds())
	}
	if ready, err := unix.Poll(fds[:], timeout); err != nil && !errors.Is(err, unix.EINTR) {
		return fmt.Errorf("poll: %w", err)
	} else if ready == 0 {
		r.deferred = 0
	}
	if fds[2].Revents != 0 {
		return r.accept()
	}
	if fds[1].Revents&^unix.POLLOUT != 0 {
		if err := r.receive(); err != nil {
			return err
		}
	}
	idle := r.awaited == 0
	if fds[0].Revents != 0 && r.tag != 0 && len(r.large) == 0 {
		if err := r.takeRequest(); err != nil {
			return err
		}
	}
	if err := r.send(); err != nil || !idle || r.awaited == 0 {
		return err
	}
	return r.spin()
}

// spin reads until the reply to a lone request has come, or spinLimit has passed. The host usually
// answers sooner than the CPU could go idle and wake again.
func (r *relay) spin() error {
	if r.spinPause > 0 {
		r.spinPause--
		return nil
	}
	for start := time.Now(); r.awaited > 0 && r.tag != 0 && !r.unsent(); {
		if err := r.receive(); err != nil {
			return err
		}
		if r.awaited > 0 && time.Since(start) > spinLimit {
			r.spinPause = spinBackoff
			break
		}
	}
	return nil
}

// accept switches to a new connection. The host connects again only after abandoning the old one.
func (r *relay) accept() error {
	conn, err := acceptHost(r.listener)
	if conn >= 0 {
		r.hangUp()
		r.port = conn
	}
	return err
}

// hangUp ends a listener's connection. The requests stay in their slots.
func (r *relay) hangUp() {
	if r.port >= 0 {
		_ = unix.Close(r.port)
	}
	r.port, r.dec = -1, proto.Decoder{}
	r.tag, r.sent, r.deferred, r.out, r.large = 0, 0, 0, r.out[:0], nil
}

func (r *relay) unsent() bool { return len(r.out) > 0 || len(r.large) > 0 }

// takeRequest moves one request from the kernel to a slot, and queues it.
func (r *relay) takeRequest() error {
	if len(r.buffers) == 0 {
		r.buffers = append(r.buffers, make([]byte, proto.MaxFrame))
	}
	buf := r.buffers[len(r.buffers)-1]
	room := buf[proto.HeaderSize:][:proto.MaxPayload]
	n, errno := rawIO(unix.SYS_READ, r.device, room)
	switch errno {
	case 0:
	case unix.EAGAIN, unix.EINTR, unix.ENOENT:
		return nil
	default:
		return fmt.Errorf("read /dev/fuse: %w", errno)
	}
	request := fusemsg.Request(room[:n])
	if !request.Valid() {
		return errors.New("/dev/fuse gave a malformed request")
	}
	switch request.Opcode() {
	case fusemsg.Interrupt:
		// The host always finishes a request. ENOSYS stops the kernel from sending interrupts.
		r.refuse(request.ID(), unix.ENOSYS)
		return nil
	case fusemsg.Ioctl:
		// No mount serves any, but the kernel keeps asking. Python asks of each file that it
		// opens whether it is a terminal.
		r.refuse(request.ID(), unix.ENOSYS)
		return nil
	case fusemsg.Flush:
		markKilledFlush(request)
	}
	if r.bucket {
		nameProcess(request)
	}

	id := r.free[len(r.free)-1]
	r.free = r.free[:len(r.free)-1]
	s := &r.slots[id]
	proto.AppendHeader(buf[:0], id, n)
	s.frame, s.unique, s.forget = buf[:proto.HeaderSize+n], request.ID(), request.Opcode().IsForget()
	if !s.forget {
		r.awaited++
	}
	if len(s.frame) <= smallRequest {
		s.small = append(s.small[:0], s.frame...)
		s.frame = s.small
	} else {
		r.buffers = r.buffers[:len(r.buffers)-1]
		r.lent++
	}
	if s.forget && r.deferred < proto.MaxDeferred && (r.deferred > 0 || !r.unsent()) {
		r.deferred++
	} else {
		r.deferred = 0
	}
	r.queue(s)
	return nil
}

func (r *relay) queue(s *slot) {
	if len(s.frame) <= smallRequest && len(r.large) == 0 {
		r.out = proto.AppendTrailer(append(r.out, s.frame...), r.tag)
	} else {
		r.large = append(r.large, proto.AppendTrailer(s.frame, r.tag))
	}
}

// send writes as much of the queue as the port takes.
func (r *relay) send() error {
	for r.deferred == 0 && r.unsent() {
		next := r.out[r.sent:]
		if len(r.out) == 0 {
			next = r.large[0]
		}
		n, errno := rawIO(unix.SYS_WRITE, r.port, next)
		switch {
		case errno == unix.EAGAIN || errno == unix.EINTR:
			return nil
		case errno != 0 && r.listener >= 0:
			r.hangUp()
		case errno != 0:
			return fmt.Errorf("write to the host: %w", errno)
		case len(r.out) == 0 && n == len(next):
			r.large = slices.Delete(r.large, 0, 1)
		case len(r.out) == 0:
			r.large[0] = next[n:]
		case n == len(next):
			r.out, r.sent = r.out[:0], 0
		default:
			r.sent += n
		}
	}
	return nil
}

// receive reads from the host once, and handles every complete frame.
func (r *relay) receive() error {
	n, errno := readPages(r.port, r.dec.Space(), r.dec.Missing())
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR:
		return nil
	case n == 0 && r.listener >= 0:
		r.hangUp()
		return nil
	case errno != 0:
		return fmt.Errorf("read from the host: %w", errno)
	case n == 0 && r.dec.Partial():
		r.dec.EndSession()
		r.greet(0)
	case n == 0:
		_ = unix.Nanosleep(new(unix.NsecToTimespec(hangupPoll.Nanoseconds())), nil) // time.Sleep would add runtimeSlack
	}
	r.dec.Filled(n)
	for {
		frame, ok, err := r.dec.Next()
		switch {
		case err != nil:
			r.greet(0)
		case !ok:
			return nil
		case frame.Hello != nil:
			r.greet(frame.Hello.Tag)
		default:
			r.deliver(frame.ID, frame.Payload)
		}
	}
}

// greet starts a session, and resends the unanswered requests in the kernel's order. With a zero
// tag it asks the host to start a session instead.
func (r *relay) greet(tag uint64) {
	r.tag, r.sent, r.deferred, r.large = tag, 0, 0, nil
	r.out = proto.Hello{Tag: tag, Version: proto.Version}.Append(r.out[:0])
	if tag == 0 {
		return
	}
	var unanswered []*slot
	for id := range r.slots {
		if len(r.slots[id].frame) > 0 {
			unanswered = append(unanswered, &r.slots[id])
		}
	}
	slices.SortFunc(unanswered, func(a, b *slot) int { return cmp.Compare(a.unique, b.unique) })
	for _, s := range unanswered {
		r.queue(s)
	}
}

// deliver hands a reply to the kernel and frees its slot.
func (r *relay) deliver(id uint32, reply []byte) {
	if id >= proto.Slots || len(r.slots[id].frame) == 0 {
		return
	}
	s := &r.slots[id]
	if len(reply) > 0 {
		// ENOENT means that the caller has gone. After any other error it may still be waiting, so
		// send it EIO.
		if _, errno := rawIO(unix.SYS_WRITE, r.device, reply); errno != 0 && errno != unix.ENOENT {
			r.refuse(s.unique, unix.EIO)
		}
	}
	if len(s.frame) > smallRequest {
		r.buffers = append(r.buffers, s.frame[:proto.MaxFrame])
		r.lent--
	}
	if !s.forget {
		r.awaited--
	}
	s.frame = nil
	r.free = append(r.free, id)
}

// refuse answers a request with an error. That has no effect if the request is already finished.
func (r *relay) refuse(unique uint64, errno unix.Errno) {
	_, _ = unix.Write(r.device, fusemsg.AppendReply(nil, unique, errno))
}
