package memnet

import (
	"context"
	"fmt"
	"net"
	"sync"
	"syscall"
)

// Network joins dialers to listeners by their addresses, which can be any text. The zero
// value is ready to use.
type Network struct {
	listeners sync.Map // a *listener for each address
}

type listener struct {
	arrivals chan net.Conn
	open     context.Context
	close    context.CancelFunc
}

// Listen replaces any earlier listener at the address.
func (n *Network) Listen(address string) net.Listener {
	l := &listener{arrivals: make(chan net.Conn)}
	l.open, l.close = context.WithCancel(context.Background())
	n.listeners.Store(address, l)
	return l
}

// Dial has the signature of net.Dialer.DialContext.
func (n *Network) Dial(ctx context.Context, _, address string) (net.Conn, error) {
	if found, ok := n.listeners.Load(address); ok {
		l := found.(*listener)
		ours, theirs := Pipe()
		select {
		case l.arrivals <- theirs:
			return ours, nil
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-l.open.Done():
		}
	}
	return nil, fmt.Errorf("dial %s: %w", address, syscall.ECONNREFUSED)
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.arrivals:
		return conn, nil
	case <-l.open.Done():
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	l.close()
	return nil
}

func (*listener) Addr() net.Addr { return loopback }
