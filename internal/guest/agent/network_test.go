package agent

import (
	"context"
	"errors"
	"io"
	"net"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/netmux"
)

// A Unix socket stands in for vsock, whose connections end at every snapshot.
func TestTheNetworkComesBackOnAListener(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	server, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer server.Close()
	stream, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(t.TempDir(), "s")})
	check(err)
	defer stream.Close()
	listener, err := stream.File()
	check(err)
	defer listener.Close()

	guest, host, newest := &network{}, &netmux.Link{Host: true}, atomic.Value{}
	guest.link.Serve = guest.serveInbound
	running.Go(func() { _ = guest.serveListener(listener) })
	running.Go(func() {
		link.ServeNetwork(ctx, func(context.Context) (net.Conn, error) {
			conn, err := net.Dial("unix", stream.Addr().String())
			if err == nil {
				newest.Store(conn)
			}
			return conn, err
		}, host)
	})
	for range 3 {
		near, err := host.Open(ctx, netmux.Request{Service: netmux.Inbound, Port: uint16(server.Addr().(*net.TCPAddr).Port)})
		check(err)
		far, err := server.Accept()
		check(err)
		defer far.Close()
		check(far.SetDeadline(time.Now().Add(time.Minute)))
		_, err = far.Write(make([]byte, 100_000))
		check(err)
		_, err = io.ReadFull(near, make([]byte, 100_000))
		check(err)

		check(newest.Load().(net.Conn).Close())
		_, nearErr := io.ReadAll(near)
		if _, farErr := io.ReadAll(far); !errors.Is(nearErr, netmux.ErrReset) || farErr == nil {
			t.Fatalf("after the break, the host read %v and the guest's server %v", nearErr, farErr)
		}
	}
}

func TestOnlyTheNewestCallWaitsForTheDemand(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d demand
		var ended atomic.Int32
		await := func() {
			d.await()
			ended.Add(1)
		}
		for i, step := range []func(){await, await, d.raise, await} {
			go step()
			if synctest.Wait(); int(ended.Load()) != i {
				t.Fatalf("after step %d, %d calls have ended", i, ended.Load())
			}
		}
	})
}
