package agent

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/agent/guestnet"
	"wsfs/internal/guest/netmux"
	"wsfs/internal/guest/proto"
)

// network is the guest's end of egress and exposed ports. All policy is on the host.
type network struct {
	starting     sync.Mutex // serialises start, and guards serving
	serving      bool
	intercepting atomic.Bool
	link         netmux.Link
	demand       demand
}

// demand tells the host when a guest first needs the stream.
type demand struct {
	mu      sync.Mutex
	arisen  bool
	waiting chan struct{} // of the newest call of await
}

func (d *demand) raise() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.arisen = true
	d.release()
}

// await ends any earlier call, whose caller has gone with a pause or a restart.
func (d *demand) await() {
	d.mu.Lock()
	d.release()
	waiting := make(chan struct{})
	if d.waiting = waiting; d.arisen {
		d.release()
	}
	d.mu.Unlock()
	<-waiting
}

// release needs mu.
func (d *demand) release() {
	if d.waiting != nil {
		close(d.waiting)
		d.waiting = nil
	}
}

// callNetwork serves the calls whose names start with "net.".
func (a *agent) callNetwork(op proto.Op, body json.RawMessage, _ []byte) (result any, out []byte, err error) {
	switch op {
	case proto.OpNetStart:
		err = with(body, a.network.start)
	case proto.OpNetAwait:
		if a.network.intercepting.Load() {
			a.network.demand.await()
		}
	default:
		err = proto.UnknownCall(string(op))
	}
	return nil, nil, err
}

func (n *network) start(s proto.NetStart) error {
	n.starting.Lock()
	defer n.starting.Unlock()
	if !n.serving && !s.Lazy {
		stream, err := openStream(s.Stream)
		if err != nil {
			return err
		}
		n.serving, n.link.Serve = true, n.serveInbound
		n.demand.raise() // each later host must connect
		go func() {
			if overVsock() {
				log.Print("the network has ended: ", n.serveListener(stream))
			} else {
				log.Print("the network has ended: ", n.serve(stream, true))
			}
		}()
	}
	if s.Intercept && !n.intercepting.Load() {
		n.link.Opening = n.demand.raise
		if err := guestnet.Intercept(&n.link, setNameserver); err != nil {
			return err
		}
		n.intercepting.Store(true)
	}
	return nil
}

// serveListener serves a listener's newest connection.
func (n *network) serveListener(listener *os.File) error {
	hangUp := func() {}
	for {
		conn, err := awaitHost(listener)
		hangUp()
		if err != nil {
			return err
		}
		var serving sync.WaitGroup
		serving.Go(func() {
			defer conn.Close()
			_ = n.serve(conn, false) // the host reconnects
		})
		hangUp = func() {
			_ = conn.Close()
			serving.Wait()
		}
	}
}

// serve returns when reading the stream fails. End of file counts as a failure, except on a serial
// port, where it only means that the host is not connected.
func (n *network) serve(stream *os.File, serial bool) error {
	var dec proto.Decoder
	var session *netmux.Session
	end := func() {
		if session != nil {
			session.End()
		}
	}
	defer end()
	write := func(b []byte) { _, _ = stream.Write(b) } // the host notices a failure, and starts a new session
	greet := func(tag uint64) {
		end()
		if session != nil {
			session.WaitForWrite() // the host skips stale frames only if they come before the hello
		}
		write(proto.Hello{Tag: tag, Version: proto.Version}.Append(nil))
	}
	for {
		frame, ok, err := dec.Next()
		switch {
		case ok && frame.Hello != nil:
			greet(frame.Hello.Tag)
			session = n.link.Begin(frame.Hello.Tag, write)
		case err != nil, ok && session.Receive(frame.ID, frame.Payload) != nil:
			dec.EndSession()
			greet(0)
		case !ok:
			if err := fill(&dec, stream); serial && errors.Is(err, io.EOF) {
				time.Sleep(hangupPoll) // a late EOF can follow the next hello, so it must not end the session
			} else if err != nil {
				return err
			}
		}
	}
}

func fill(dec *proto.Decoder, stream *os.File) error {
	raw, err := stream.SyscallConn()
	if err != nil {
		return err
	}
	var n int
	var errno unix.Errno
	err = raw.Read(func(fd uintptr) bool {
		n, errno = readPages(int(fd), dec.Space(), dec.Missing())
		return errno != unix.EAGAIN
	})
	dec.Filled(n)
	switch {
	case err != nil || n > 0 || errno == unix.EINTR:
		return err
	case errno != 0:
		return errno
	}
	return io.EOF
}

// serveInbound connects a connection from the host to a port in the guest.
func (n *network) serveInbound(c *netmux.Conn, r netmux.Request) {
	if r.Service != netmux.Inbound {
		return
	}
	if s, err := guestnet.DialLocal(c.Context(), r.Port, n.intercepting.Load()); err == nil {
		c.Accept()
		c.Splice(context.Background(), s)
	}
}
