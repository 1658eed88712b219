// Package guestnet is the agent's TCP/IP code. A guest has no network device, so this
// package catches the guest's outgoing connections and DNS look-ups on a TUN device and
// forwards them to the host. It also connects to the guest's own ports for the host.
//
// It must link statically, so it does not import net.
package guestnet

import (
	"context"
	"log"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/netmux"
)

// The guest's addresses come from 198.18.0.0/15, which is reserved for benchmarks. Each has an IPv6
// counterpart: ipv6Prefix followed by the IPv4 address.
var (
	ownAddr       = netip.MustParseAddr("198.19.0.1")
	resolverAddr  = netip.MustParseAddr("198.19.0.2")
	firstNameAddr = netip.MustParseAddr("198.18.0.1")   // of the addresses that DNS gives to host names
	firstAlias    = netip.MustParseAddr("198.19.128.1") // of the addresses that stand for a route; see interceptor
	ipv6Prefix    = netip.MustParsePrefix("fd73:6e61:7064::/96")
	loopback4     = netip.MustParseAddr("127.0.0.1")
)

const (
	// listenPort is where the interceptor listens, on the guest's own addresses.
	listenPort = 1

	// openLimit bounds the wait for the host's answer. It is longer than the host's own time-out.
	openLimit = time.Minute

	// handshakeLimit is how long a program has to complete the TCP handshake after the host has
	// connected.
	handshakeLimit = 30 * time.Second

	poolSize = 1 << 14
)

// inFamily returns an IPv4 address as it is, or its IPv6 counterpart.
func inFamily(addr netip.Addr, ipv6 bool) netip.Addr {
	if !ipv6 {
		return addr
	}
	mapped := ipv6Prefix.Addr().As16()
	copy(mapped[12:], addr.AsSlice())
	return netip.AddrFrom16(mapped)
}

// interceptor forwards the guest's outgoing connections to the host, and leaves TCP itself to the
// guest's kernel.
//
// It delays a connection's first packet until the host has connected, so a program's connect fails
// if the host's does. After that it rewrites each packet and sends it back into the kernel. A
// packet to a destination becomes a packet from that destination's alias address to listenPort,
// where the interceptor accepts the connection. Replies are rewritten the opposite way.
//
// The source may be the guest itself, or a container whose packets the guest forwards, with or
// without masquerading.
type interceptor struct {
	link *netmux.Link
	tun  *os.File
	ipv6 bool // the kernel has IPv6

	lookups chan struct{} // a semaphore, with one element for each DNS look-up in progress

	mu        sync.Mutex // guards the fields below
	nameAddrs pool[string]
	aliases   pool[route]
	opening   map[flow]chan socket // connections not yet accepted; a channel is nil until the host has connected
}

// route is what an alias stands for.
type route struct {
	from netip.Addr
	to   netip.AddrPort
}

type flow struct {
	route
	port uint16 // the program's source port
}

// Intercept starts forwarding the guest's connections and look-ups over link, for the
// life of the process. It calls setNameserver with the address of its DNS resolver.
func Intercept(link *netmux.Link, setNameserver func(netip.Addr) error) error {
	tun, index, err := openTun()
	if err != nil {
		return err
	}
	in := &interceptor{
		link: link, tun: tun, lookups: make(chan struct{}, maxLookups), opening: map[flow]chan socket{},
		nameAddrs: newPool[string](firstNameAddr), aliases: newPool[route](firstAlias),
	}
	if err = setNameserver(resolverAddr); err == nil {
		err = in.listen(index, ownAddr)
	}
	if err != nil {
		_ = tun.Close()
		return err
	}
	in.ipv6 = in.listen(index, inFamily(ownAddr, true)) == nil
	go in.run()
	return nil
}

func (in *interceptor) listen(device uint32, addr netip.Addr) error {
	if err := routeAll(device, addr); err != nil {
		return err
	}
	listener, err := listenSocket(netip.AddrPortFrom(addr, listenPort))
	if err != nil {
		return err
	}
	go func() {
		for {
			conn, peer, err := listener.accept()
			if err != nil {
				return
			}
			in.handOver(conn, peer)
		}
	}()
	return nil
}

// send ignores errors, which the program sees as a lost packet.
func (in *interceptor) send(raw []byte) { _, _ = in.tun.Write(raw) }

func (in *interceptor) run() {
	for buf := make([]byte, 1<<16); ; {
		n, err := in.tun.Read(buf)
		if err != nil {
			log.Print("egress has ended: ", err)
			return
		}
		p, ok := parsePacket(buf[:n])
		switch {
		case !ok || !p.from.Addr().IsGlobalUnicast() || p.to.Addr().IsMulticast():
		case p.protocol == unix.IPPROTO_TCP:
			if raw := in.rewrite(p); raw != nil {
				in.send(raw)
			}
		case p.protocol == unix.IPPROTO_UDP && p.to.Port() == dnsPort:
			in.lookUp(p)
		case !p.isICMPError(): // the guest may forward our own back to us
			in.send(p.prohibited())
		}
	}
}

// rewrite returns the packet to send back into the kernel in place of p, or nil if there is none
// yet.
func (in *interceptor) rewrite(p packet) []byte {
	in.mu.Lock()
	defer in.mu.Unlock()
	own := inFamily(ownAddr, p.to.Addr().Is6())
	if r, ok := in.aliases.keyAt(p.to.Addr()); ok && p.from == netip.AddrPortFrom(own, listenPort) && r.from.Is6() == own.Is6() {
		p.redirect(r.to, netip.AddrPortFrom(r.from, p.to.Port()))
		return p.raw
	}
	f := flow{route{p.from.Addr(), p.to}, p.from.Port()}
	if p.opensConnection() {
		switch taken, known := in.opening[f]; {
		case !known && len(in.opening) >= netmux.MaxConns:
			return p.reset()
		case !known:
			in.opening[f] = nil
			first, _ := parsePacket(slices.Clone(p.raw))
			go in.connect(f, first)
			return nil
		case taken == nil:
			return nil
		}
	}
	slot, ok := in.aliases.index[f.route]
	if !ok {
		return nil
	}
	p.redirect(netip.AddrPortFrom(in.aliases.addr(slot, own.Is6()), p.from.Port()), netip.AddrPortFrom(own, listenPort))
	return p.raw
}

// connect asks the host to open a connection, and then copies its data until it ends.
func (in *interceptor) connect(f flow, first packet) {
	in.mu.Lock()
	host, ok := in.nameAddrs.keyAt(f.to.Addr())
	in.mu.Unlock()
	if !ok {
		host = f.to.Addr().String()
	}
	ctx, cancel := context.WithTimeout(context.Background(), openLimit)
	conn, err := in.link.Open(ctx, netmux.Request{Service: netmux.Connect, Host: host, Port: f.to.Port()})
	cancel()
	in.mu.Lock()
	if err != nil {
		delete(in.opening, f)
		in.mu.Unlock()
		in.send(first.reset())
		return
	}
	taken, slot := make(chan socket, 1), in.aliases.add(f.route)
	in.opening[f] = taken
	in.aliases.slots[slot].users++
	in.mu.Unlock()

	in.send(in.rewrite(first))
	giveUp := time.AfterFunc(handshakeLimit, func() {
		in.mu.Lock()
		defer in.mu.Unlock()
		if in.opening[f] == taken {
			delete(in.opening, f)
			close(taken)
		}
	})
	if s, ok := <-taken; ok {
		giveUp.Stop()
		conn.Splice(context.Background(), s)
	}
	_ = conn.Close()
	in.mu.Lock()
	defer in.mu.Unlock()
	in.aliases.slots[slot].users--
}

// handOver passes an accepted socket to the call of connect that is waiting for it.
func (in *interceptor) handOver(s socket, peer netip.AddrPort) {
	in.mu.Lock()
	defer in.mu.Unlock()
	r, _ := in.aliases.keyAt(peer.Addr())
	f := flow{r, peer.Port()}
	if taken := in.opening[f]; taken != nil {
		delete(in.opening, f)
		taken <- s
	} else {
		_, _ = s.SetLinger(0), s.Close()
	}
}
