package guestagent

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guestlink"
	"wsfs/internal/guestproto"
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

func TestRelayRunsEachRequestOnceOverABreakingLine(t *testing.T) {
	const fuseWrite, requests = 16, 400
	request := func(unique uint64) []byte {
		switch unique % 5 {
		case 1, 2:
			return fuseRequest(guestproto.FuseForget, unique, 48)
		case 3:
			return fuseRequest(fuseWrite, unique, 3*smallRequest)
		}
		return fuseRequest(fuseWrite, unique, 100)
	}
	kernel, device := socketPair(t, unix.SOCK_SEQPACKET)
	guestEnd, port := socketPair(t, unix.SOCK_STREAM)
	ended := make(chan error)
	go func() { ended <- runRelay(device, port) }()
	line := &serialLine{guest: guestEnd}
	go line.carryToHost()

	var mu sync.Mutex
	runs := map[uint64]int{}
	host := guestlink.NewRelay(func(got []byte, reply func([]byte)) {
		header, _ := guestproto.ParseFuseHeader(got)
		if !bytes.Equal(got, request(header.Unique)) {
			t.Errorf("request %d arrived damaged", header.Unique)
		}
		mu.Lock()
		runs[header.Unique]++
		mu.Unlock()
		if answer := bytes.Clone(got[:16]); header.Unique%2 == 0 {
			go reply(answer)
		} else {
			reply(answer)
		}
	}, nil)
	host.Connect(line.dial)
	defer func() {
		disconnect(t, host)
		_ = kernel.Close()
		if err := <-ended; err == nil {
			t.Error("the relay ended without a cause")
		}
		_, _, _ = unix.Close(device), unix.Close(port), guestEnd.Close()
	}()

	if err := kernel.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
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
	if line.dials < 2 {
		t.Error("the line never broke")
	}
}

func disconnect(t *testing.T, r *guestlink.Relay) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if err := r.Disconnect(ctx); err != nil {
		t.Error(err)
	}
}
