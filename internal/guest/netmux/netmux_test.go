package netmux

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"testing/synctest"

	"wsfs/internal/guest/proto"
)

func split(frame []byte) (id uint32, payload []byte) {
	return le.Uint32(frame[4:]), frame[proto.HeaderSize : len(frame)-proto.TrailerSize]
}

// join begins a session between two links, and returns its end.
func join(t *testing.T, links ...*Link) (end func()) {
	var sessions [2]*Session
	var begun sync.WaitGroup
	begun.Add(1)
	defer begun.Done()
	for i, l := range links {
		sessions[i] = l.Begin(1, func(frame []byte) {
			begun.Wait()
			_ = sessions[1-i].Receive(split(frame)) // a frame that is refused shows as a stall
		})
	}
	end = sync.OnceFunc(func() { sessions[0].End(); sessions[1].End() })
	t.Cleanup(end)
	return end
}

func echo(c *Conn, _ Request) {
	c.Accept()
	_ = copyAndCloseWrite(c, c)
}

func open(t *testing.T, l *Link, r Request) *Conn {
	t.Helper()
	c, err := l.Open(t.Context(), r)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestAStalledConnectionHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, guest := &Link{Host: true, Serve: echo}, &Link{Serve: echo}
		join(t, host, guest)
		data := make([]byte, 10*window+1)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		stalled, written := open(t, guest, Request{}), make(chan int)
		go func() {
			n, _ := stalled.Write(data)
			written <- n
		}()
		for _, l := range []*Link{host, guest} {
			c := open(t, l, Request{})
			go func() { _ = copyAndCloseWrite(c, bytes.NewReader(data)) }()
			if got, err := io.ReadAll(c); err != nil || !bytes.Equal(got, data) {
				t.Errorf("got %d bytes back, and %v", len(got), err)
			}
		}
		synctest.Wait()
		_ = stalled.Close()
		if n := <-written; n > 2*window+maxData {
			t.Errorf("%d bytes were taken for a reader that never read", n)
		}
	})
}

func TestConnectionsAreBoundedAndComeBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, guest := &Link{Host: true, Serve: echo}, &Link{}
		join(t, host, guest)
		for range 2 {
			var all []*Conn
			for range MaxConns {
				all = append(all, open(t, guest, Request{}))
			}
			if _, err := guest.Open(t.Context(), Request{}); !errors.Is(err, Busy) {
				t.Fatal("one too many gave ", err)
			}
			for _, c := range all {
				_ = c.Close()
			}
			synctest.Wait()
		}
	})
}

func TestABreakResetsConnectionsAndRepeatsRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		answering := make(chan struct{})
		host, guest := &Link{Host: true, Serve: func(c *Conn, r Request) {
			if r.Host == "" {
				echo(c, r)
				return
			}
			<-answering
			c.Refuse(Denied)
		}}, &Link{}
		end := join(t, host, guest)
		c, answer := open(t, guest, Request{}), make(chan error)
		go func() {
			_, err := guest.Open(t.Context(), Request{Host: "slow"})
			answer <- err
		}()
		synctest.Wait()
		end()
		join(t, host, guest)
		close(answering)
		if _, err := io.ReadAll(c); !errors.Is(err, ErrReset) {
			t.Error("the reader got ", err)
		}
		if err := <-answer; !errors.Is(err, Denied) {
			t.Error("the request got ", err)
		}
	})
}

func TestSpliceTellsAnEndFromAReset(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	host, guest := &Link{Host: true, Serve: func(c *Conn, _ Request) {
		if socket, err := listener.Accept(); err == nil {
			c.Accept()
			c.Splice(t.Context(), socket.(*net.TCPConn))
		}
	}}, &Link{}
	join(t, host, guest)
	for _, whole := range []bool{true, false} {
		far, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		defer far.Close()
		c := open(t, guest, Request{})
		_, _ = c.Write([]byte("data"))
		if whole {
			_ = c.CloseWrite()
		}
		_ = c.Close()
		if got, err := io.ReadAll(far); whole != (err == nil) || whole && string(got) != "data" {
			t.Errorf("with whole=%v, the far end read %q and %v", whole, got, err)
		}
	}
	host.Wait()
}

// FuzzReceive plays a guest that reads nothing, and sends frames of three bytes
// of header and any body, which may be blown up to a full frame.
func FuzzReceive(f *testing.F) {
	f.Add([]byte{2, kindOpen, 3, 2, 80, 0, 2, kindData, 255, 2, kindData, 255, 2, kindData, 255, 2, kindData, 255, 2, kindData, 255})
	f.Add([]byte{2, kindOpen, 3, 2, 80, 0, 2, kindCredit, 4, 1, 0, 0, 0, 2, kindEnd, 0, 2, kindClose, 1, 0})
	f.Fuzz(func(t *testing.T, input []byte) {
		accepted := make(chan struct{}, len(input))
		ctx, release := context.WithCancel(t.Context())
		link := &Link{Host: true, Serve: func(c *Conn, _ Request) {
			c.Accept()
			accepted <- struct{}{}
			<-ctx.Done()
		}}
		s := link.Begin(1, func([]byte) {})
		for len(input) >= 3 {
			id, payload, size := uint32(input[0]), []byte{input[1]}, int(input[2])
			if input = input[3:]; size == 255 {
				payload = append(payload, make([]byte, maxData)...)
			} else {
				size = min(size, len(input))
				payload, input = append(payload, input[:size]...), input[size:]
			}
			if s.Receive(id, payload) != nil {
				break
			} else if payload[0] == kindOpen {
				<-accepted
			}
		}
		for id, c := range s.conns {
			if id%2 == 1 || c.unread.Len() > window || c.credit > window {
				t.Errorf("connection %d holds %d bytes, with a credit of %d", id, c.unread.Len(), c.credit)
			}
		}
		s.End()
		release()
		link.Wait()
	})
}
