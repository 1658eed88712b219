package tunnel

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"github.com/coder/websocket"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func sockets(t *testing.T) (near, far *websocket.Conn) {
	accepted := make(chan *websocket.Conn, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { accepted <- must(websocket.Accept(w, r, nil)) }))
	defer server.Close()
	near, _, err := websocket.Dial(t.Context(), server.URL, nil)
	must(0, err)
	far = <-accepted
	t.Cleanup(func() { _, _ = near.CloseNow(), far.CloseNow() })
	return near, far
}

func tcpPair(t *testing.T) (near, far *net.TCPConn) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	near, far = must(net.Dial("tcp", listener.Addr().String())).(*net.TCPConn), must(listener.Accept()).(*net.TCPConn)
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return near, far
}

// chain joins two TCP connections through a tunnel. wait returns once both joins have.
func chain(t *testing.T) (caller, service *net.TCPConn, wait func()) {
	caller, accepted := tcpPair(t)
	dialed, service := tcpPair(t)
	near, far := sockets(t)
	done := make(chan struct{}, 2)
	for _, ends := range [][2]Stream{{accepted, New(near)}, {New(far), dialed}} {
		go func() {
			Join(context.Background(), ends[0], ends[1])
			done <- struct{}{}
		}()
	}
	return caller, service, func() { _, _ = <-done, <-done }
}

func TestEachDirectionEndsByItself(t *testing.T) {
	data := make([]byte, 3<<20+1)
	must(rand.NewChaCha8([32]byte{}).Read(data))
	for _, callerFirst := range []bool{true, false} {
		first, second, wait := chain(t)
		if !callerFirst {
			first, second = second, first
		}
		for _, ends := range [][2]*net.TCPConn{{first, second}, {second, first}} {
			go func() {
				_, _ = ends[0].Write(data) // the reader notices a failure
				_ = ends[0].CloseWrite()
			}()
			if got, err := io.ReadAll(ends[1]); err != nil || !bytes.Equal(got, data) {
				t.Fatalf("got %d bytes, and the error %v", len(got), err)
			}
		}
		wait()
	}
}

func TestDataWaitsForALateReader(t *testing.T) {
	caller, service, wait := chain(t)
	must(0, caller.CloseWrite())
	must(service.Write(make([]byte, 20_000)))
	must(0, service.CloseWrite())
	wait()
	if got, err := io.ReadAll(caller); err != nil || len(got) != 20_000 {
		t.Fatalf("got %d bytes, and the error %v", len(got), err)
	}
}

func TestAResetIsPassedOn(t *testing.T) {
	for _, byCaller := range []bool{true, false} {
		from, to, wait := chain(t)
		if !byCaller {
			from, to = to, from
		}
		reset(from)
		if _, err := io.ReadAll(to); err == nil {
			t.Error("a reset passed for the end")
		}
		wait()
	}
}

func TestASilentServiceIsClosedAfterItsCaller(t *testing.T) {
	near, far := sockets(t)
	dialed, _ := tcpPair(t)
	go func() { _ = New(near).Close() }()
	Join(t.Context(), New(far), dialed)
	if _, err := dialed.Write([]byte{0}); !errors.Is(err, net.ErrClosed) {
		t.Errorf("got %v", err)
	}
}

func TestMessagesThatAreNotData(t *testing.T) {
	near, far := sockets(t)
	c := New(far)
	defer c.Reset()
	c.KeepAlive(time.Millisecond)
	if kind, data, err := near.Read(t.Context()); err != nil || kind != websocket.MessageBinary || len(data) > 0 {
		t.Fatalf("the keep-alive is %v %q, with the error %v", kind, data, err)
	}
	must(0, c.SetReadDeadline(time.Now()))
	if _, err := c.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("got %v", err)
	}
	must(0, c.SetReadDeadline(time.Time{}))
	must(0, near.Write(t.Context(), websocket.MessageBinary, nil))
	must(0, near.Write(t.Context(), websocket.MessageBinary, []byte("data")))
	must(0, near.Write(t.Context(), websocket.MessageText, []byte("endless")))
	if got, err := io.ReadAll(c); string(got) != "data" || !errors.Is(err, ErrReset) {
		t.Errorf("got %q, and the error %v", got, err)
	}
}
