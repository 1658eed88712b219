package testenv

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// privateAddress is the second address of a network's loopback device.
var privateAddress = net.IPv4(203, 0, 113, 1).To4()

// network is a network namespace that has only a loopback device, and no way out.
type network struct{ calls chan func() }

// newNetwork makes one for the length of a test. It needs root.
func newNetwork(t testing.TB) *network {
	t.Helper()
	n, made := &network{calls: make(chan func())}, make(chan error)
	go n.serve(made)
	t.Cleanup(func() { close(n.calls) })
	err := <-made
	if errors.Is(err, unix.EPERM) {
		Require(t, fmt.Errorf("a network namespace needs root: %w", err))
	}
	if err != nil {
		t.Fatal("make a network namespace: ", err)
	}
	return n
}

// serve moves one thread into a new namespace, and runs n.calls on it. Afterwards
// it moves the thread back instead of letting it exit. An exit would send the
// parent-death signal to the processes that other tests started from that thread.
func (n *network) serve(made chan<- error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if unix.Gettid() == unix.Getpid() {
		// /proc/self shows the namespace of the main thread, so use another thread.
		other := make(chan error)
		go n.serve(other)
		made <- <-other
		return
	}
	outside, err := os.Open("/proc/thread-self/ns/net")
	if err == nil {
		defer outside.Close()
		err = unix.Unshare(unix.CLONE_NEWNET)
	}
	if err != nil {
		made <- err
		return
	}
	defer func() {
		if err := unix.Setns(int(outside.Fd()), unix.CLONE_NEWNET); err != nil {
			panic(err)
		}
	}()
	made <- raiseLoopback()
	for call := range n.calls {
		call()
	}
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	device, _ := unix.NewIfreq("lo") // only a long name fails
	alias, _ := unix.NewIfreq("lo:1")
	device.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK)
	return errors.Join(unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, device),
		alias.SetInet4Addr(privateAddress), unix.IoctlIfreq(socket, unix.SIOCSIFADDR, alias))
}

// inside runs do in the namespace. The sockets and processes that it makes stay there.
func (n *network) inside(do func() error) error {
	done := make(chan error)
	n.calls <- func() { done <- do() }
	return <-done
}

// publish listens on the test's own loopback, and relays connections to an address
// in the namespace. It returns the address that it listens on.
func (n *network) publish(t testing.TB, address string) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var accepting sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		accepting.Wait()
	})
	accepting.Go(func() {
		for {
			outer, err := listener.Accept()
			if err != nil {
				return
			}
			var inner net.Conn
			if n.inside(func() (err error) { inner, err = net.Dial("tcp", address); return err }) != nil {
				_ = outer.Close()
				continue
			}
			go pass(inner, outer)
			go pass(outer, inner)
		}
	})
	return listener.Addr().String()
}

func pass(to, from net.Conn) {
	defer to.Close()
	_, _ = io.Copy(to, from) // either end may hang up
}
