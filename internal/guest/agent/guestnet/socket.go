package guestnet

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/netmux"
)

// shortagePause is the wait before accepting again, when jobs have used up the memory
// or the descriptors that a connection needs.
const shortagePause = 100 * time.Millisecond

// socket is a TCP socket, without package net.
type socket struct{ *os.File }

func newSocket(addr netip.Addr) (socket, error) {
	family := unix.AF_INET
	if addr.Is6() {
		family = unix.AF_INET6
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return socket{}, os.NewSyscallError("socket", err)
	}
	// Pass data on without delay: the program at the far end has already batched it. Accepted
	// sockets inherit this option.
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	return socket{os.NewFile(uintptr(fd), "socket")}, nil
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is6() {
		return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
}

func (s socket) control(do func(fd int) error) error {
	raw, err := s.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = do(int(fd)) })
	return cmp.Or(closed, err)
}

func (s socket) CloseWrite() error {
	return s.control(func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) })
}

// SetLinger works like that of net.TCPConn.
func (s socket) SetLinger(seconds int) error {
	var linger unix.Linger
	if seconds >= 0 {
		linger = unix.Linger{Onoff: 1, Linger: int32(seconds)}
	}
	return s.control(func(fd int) error { return unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &linger) })
}

// DialLocal connects to a TCP port in the guest. It tries the loopback addresses and,
// if Intercept has been called, the addresses of the TUN device.
func DialLocal(ctx context.Context, port uint16, intercepting bool) (_ netmux.Socket, err error) {
	addrs := []netip.Addr{loopback4, netip.IPv6Loopback()}
	if intercepting {
		addrs = append(addrs, ownAddr, inFamily(ownAddr, true))
	}
	for _, addr := range addrs {
		var s socket
		if s, err = dialSocket(ctx, netip.AddrPortFrom(addr, port)); err == nil {
			return s, nil
		}
	}
	return nil, err
}

func dialSocket(ctx context.Context, to netip.AddrPort) (socket, error) {
	s, err := newSocket(to.Addr())
	if err != nil {
		return s, err
	}
	defer context.AfterFunc(ctx, func() { _ = s.Close() })()
	raw, err := s.SyscallConn()
	if err == nil {
		// Calling connect again reports the result of the first call.
		closed := raw.Write(func(fd uintptr) bool {
			err = unix.Connect(int(fd), sockaddr(to))
			return !errors.Is(err, unix.EINPROGRESS) && !errors.Is(err, unix.EALREADY)
		})
		err = cmp.Or(closed, err)
	}
	if err != nil {
		_ = s.Close()
	}
	return s, err
}

func listenSocket(at netip.AddrPort) (socket, error) {
	s, err := newSocket(at.Addr())
	if err != nil {
		return s, err
	}
	err = s.control(func(fd int) error {
		// A new IPv6 address takes a moment to become usable, so allow binding before then.
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_FREEBIND, 1)
		return cmp.Or(unix.Bind(fd, sockaddr(at)), unix.Listen(fd, netmux.MaxConns))
	})
	if err != nil {
		_ = s.Close()
	}
	return s, os.NewSyscallError("listen on "+at.String(), err)
}

// accept fails only if the listener is closed.
func (s socket) accept() (conn socket, peer netip.AddrPort, err error) {
	raw, err := s.SyscallConn()
	if err != nil {
		return conn, peer, err
	}
	err = raw.Read(func(listener uintptr) bool {
		for {
			fd, from, err := unix.Accept4(int(listener), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			if errors.Is(err, unix.EAGAIN) {
				return false
			} else if err != nil {
				time.Sleep(shortagePause)
				continue
			}
			switch from := from.(type) {
			case *unix.SockaddrInet4:
				peer = netip.AddrPortFrom(netip.AddrFrom4(from.Addr), uint16(from.Port))
			case *unix.SockaddrInet6:
				peer = netip.AddrPortFrom(netip.AddrFrom16(from.Addr), uint16(from.Port))
			}
			conn = socket{os.NewFile(uintptr(fd), "socket")}
			return true
		}
	})
	return conn, peer, err
}
