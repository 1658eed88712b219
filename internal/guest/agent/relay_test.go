package agent

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
)

func socketPair(t *testing.T, kind int) (ours *os.File, theirs int) {
	t.Helper()
	fds, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		t.Fatal(err)
	}
	return os.NewFile(uintptr(fds[0]), "socket"), fds[1]
}

// serialLine imitates the worst of a serial port: the host's connection breaks
// after some bytes, and the guest's end is never told.
type serialLine struct {
	guest *os.File

	mu    sync.Mutex
	host  net.Conn
	dials int
}

func (l *serialLine) dial(context.Context) (net.Conn, error) {
	host, line := net.Pipe()
	l.mu.Lock()
	l.host = line
	l.dials++
	l.mu.Unlock()
	go func() {
		_, _ = io.CopyN(l.guest, line, 2000+rand.Int64N(4000))
		_ = line.Close()
	}()
	return host, nil
}

func (l *serialLine) carryToHost() {
	buf := make([]byte, 4096)
	for {
		n, err := l.guest.Read(buf)
		if err != nil {
			return
		}
		l.mu.Lock()
		host := l.host
		l.mu.Unlock()
		if host != nil {
			_, _ = host.Write(buf[:n])
		}
	}
}

func fuseRequest(opcode uint32, unique uint64, size int) []byte {
	request := bytes.Repeat([]byte{byte(unique)}, size)
	binary.LittleEndian.PutUint32(request, uint32(size))
	binary.LittleEndian.PutUint32(request[4:], opcode)
	binary.LittleEndian.PutUint64(request[8:], unique)
	return request
}

// breakingSocket imitates vsock across snapshots: a connection ends after some
// bytes in either direction, and every other time the guest is not told.
func breakingSocket(t *testing.T, dials *atomic.Int32) (listener *os.File, dial link.DialFunc) {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix"}) // the kernel picks the name
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	fd := -1
	raw, _ := l.SyscallConn() // fails only when closed
	_ = raw.Control(func(own uintptr) { fd, err = unix.Dup(int(own)) })
	if err != nil {
		t.Fatal(err)
	}
	listener = os.NewFile(uintptr(fd), "listener")
	t.Cleanup(func() { _ = listener.Close() })
	return listener, func(context.Context) (net.Conn, error) {
		guest, err := net.Dial("unix", l.Addr().String())
		if err != nil {
			return nil, err
		}
		t.Cleanup(func() { _ = guest.Close() })
		host, line := net.Pipe()
		told := dials.Add(1)%2 == 0
		carry := func(to, from net.Conn, limit int64) {
			_, _ = io.CopyN(to, from, limit)
			if _ = line.Close(); told {
				_ = guest.Close()
			}
		}
		go carry(guest, line, 2000+rand.Int64N(4000))
		go carry(line, guest, 1<<20+rand.Int64N(8<<20))
		return host, nil
	}
}

func TestRelayRunsEachRequestOnceOverABreakingLine(t *testing.T) {
	guestEnd, port := socketPair(t, unix.SOCK_STREAM)
	defer func() { _, _ = unix.Close(port), guestEnd.Close() }()
	line := &serialLine{guest: guestEnd}
	go line.carryToHost()
	if checkRelay(t, port, line.dial); line.dials < 2 {
		t.Error("the line never broke")
	}
}

func TestRelayRunsEachRequestOnceOverBreakingConnections(t *testing.T) {
	var dials atomic.Int32
	listener, dial := breakingSocket(t, &dials)
	if checkRelay(t, int(listener.Fd()), dial); dials.Load() < 3 {
		t.Error("the connections did not break in both ways")
	}
}

func TestCallsGoOnOverBreakingConnections(t *testing.T) {
	var dials atomic.Int32
	listener, dial := breakingSocket(t, &dials)
	var last atomic.Uint64
	ended := make(chan error)
	go func() {
		ended <- serveControlListener(listener, func(arrival uint64, _ proto.Op, _ json.RawMessage, _ []byte) (any, []byte, error) {
			if last.Swap(arrival) == arrival || arrival == 1 && dials.Load() > 1 {
				t.Errorf("arrival %d is repeated", arrival)
			}
			return nil, nil, nil
		})
	}()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	host := link.NewClient(dial)
	for dials.Load() < 4 {
		if err := host.Ready(ctx); err != nil {
			t.Fatal(err)
		}
	}
	host.Close()
	_ = listener.Close()
	if err := <-ended; err == nil {
		t.Error("the server ended without a cause")
	}
}

func checkRelay(t *testing.T, port int, dial link.DialFunc) {
	const fuseWrite, requests = 16, 400
	request := func(unique uint64) []byte {
		switch unique % 5 {
		case 1, 2:
			return fuseRequest(uint32(fusemsg.Forget), unique, 48)
		case 3:
			return fuseRequest(fuseWrite, unique, 3*smallRequest)
		}
		return fuseRequest(fuseWrite, unique, 100)
	}
	kernel, device := socketPair(t, unix.SOCK_SEQPACKET)
	ended := make(chan error)
	go func() { ended <- runRelay(device, port, false) }()

	var mu sync.Mutex
	runs := map[uint64]int{}
	host := link.NewRelay(func(got []byte, reply func([]byte)) {
		header := fusemsg.Request(got)
		if !bytes.Equal(got, request(header.ID())) {
			t.Errorf("request %d arrived damaged", header.ID())
		}
		mu.Lock()
		runs[header.ID()]++
		mu.Unlock()
		if answer := bytes.Clone(got[:16]); header.ID()%2 == 0 {
			go reply(answer)
		} else {
			reply(answer)
		}
	}, nil)
	host.Connect(dial)
	defer func() {
		// Only in a session does the relay read the device, and so see it closed.
		host.Connect(dial)
		defer disconnect(t, host)
		_ = kernel.Close()
		if err := <-ended; err == nil {
			t.Error("the relay ended without a cause")
		}
		_ = unix.Close(device)
	}()

	if err := kernel.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	// The host would report this one as damaged.
	_, _ = kernel.Write(fuseRequest(uint32(fusemsg.Ioctl), requests+1, 72)) // a failure shows as a missing reply
	refusal := make(fusemsg.Reply, fusemsg.ReplyHeaderSize)
	if _, err := kernel.Read(refusal); err != nil || refusal.Errno() != unix.ENOSYS {
		t.Fatalf("the reply to an ioctl is %x, with the error %v", refusal, err)
	}
	go func() {
		for unique := uint64(1); unique <= requests; unique++ {
			_, _ = kernel.Write(request(unique)) // a failure shows as a missing reply
		}
	}()
	answered := map[uint64]bool{}
	for buf := make([]byte, 64); len(answered) < requests*3/5; {
		n, err := kernel.Read(buf)
		if err != nil {
			t.Fatalf("after %d replies: %v", len(answered), err)
		}
		unique := binary.LittleEndian.Uint64(buf[8:])
		if answered[unique] || !bytes.Equal(buf[:n], request(unique)[:16]) {
			t.Fatalf("the reply to %d is repeated or damaged", unique)
		}
		answered[unique] = true
	}
	disconnect(t, host)
	for unique := uint64(1); unique <= requests; unique++ {
		if runs[unique] != 1 {
			t.Errorf("request %d ran %d times", unique, runs[unique])
		}
	}
}

func disconnect(t *testing.T, r *link.Relay) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if err := r.Disconnect(ctx); err != nil {
		t.Error(err)
	}
}
