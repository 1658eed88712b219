package agent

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

// The guest's addresses come from the range that is reserved for benchmarks.
// Each has a twin in IPv6, whose last four bytes it is.
var (
	ownAddr      = netip.MustParseAddr("198.19.0.1")
	resolverAddr = netip.MustParseAddr("198.19.0.2")
	firstStandIn = netip.MustParseAddr("198.18.0.1")
	firstAlias   = netip.MustParseAddr("198.19.128.1")
	twins        = netip.MustParsePrefix("fd73:6e61:7064::/96")
	loopback4    = netip.MustParseAddr("127.0.0.1")
)

const (
	// catchPort is where the interceptor listens, on the guest's own addresses.
	catchPort = 1

	// openLimit bounds the wait for the host's answer. It is longer than the host's own.
	openLimit = time.Minute

	// handshakeLimit is how long a program has to take a connection that the host has made.
	handshakeLimit = 30 * time.Second

	poolSize = 1 << 14
)

// inFamily returns an IPv4 address, or its twin.
func inFamily(addr netip.Addr, six bool) netip.Addr {
	if !six {
		return addr
	}
	twin := twins.Addr().As16()
	copy(twin[12:], addr.AsSlice())
	return netip.AddrFrom16(twin)
}

// pool gives keys addresses. When it is full, it reuses the oldest that is not held.
type pool[K comparable] struct {
	first  netip.Addr
	slots  []poolSlot[K]
	index  map[K]int
	oldest int
}

type poolSlot[K comparable] struct {
	key   K
	holds int
}

func newPool[K comparable](first netip.Addr) pool[K] {
	return pool[K]{first: first, index: map[K]int{}}
}

// add returns the slot of key. Fewer than poolSize may be held.
func (p *pool[K]) add(key K) int {
	i, ok := p.index[key]
	if ok {
		return i
	}
	if i = len(p.slots); i < poolSize {
		p.slots = append(p.slots, poolSlot[K]{})
	} else {
		for i = p.oldest; p.slots[i].holds > 0; {
			i = (i + 1) % poolSize
		}
		p.oldest = (i + 1) % poolSize
		delete(p.index, p.slots[i].key)
	}
	p.slots[i].key, p.index[key] = key, i
	return i
}

func (p *pool[K]) addr(slot int, six bool) netip.Addr {
	return inFamily(netip.AddrFrom4([4]byte(be.AppendUint32(nil, be.Uint32(p.first.AsSlice())+uint32(slot)))), six)
}

func (p *pool[K]) keyAt(addr netip.Addr) (key K, ok bool) {
	bytes := addr.As16()
	slot := be.Uint32(bytes[12:]) - be.Uint32(p.first.AsSlice())
	if addr.Is6() && !twins.Contains(addr) || slot >= uint32(len(p.slots)) {
		return key, false
	}
	return p.slots[slot].key, true
}

// interceptor leads the guest's connections to the host, and leaves TCP to the
// kernel. It holds back a connection's first packet until the host has answered,
// so a program's connect fails if the host's does. From then on it turns each
// packet round: one for a destination comes back as one from that destination's
// alias to catchPort, and the other way about.
type interceptor struct {
	link *netmux.Link
	tun  *os.File
	six  bool // the kernel has IPv6

	lookups chan struct{} // has an element for each that is under way

	mu       sync.Mutex
	standIns pool[string]
	aliases  pool[netip.AddrPort]
	opening  map[flow]chan socket // nil until the host has connected
}

type flow struct {
	port uint16 // the program's
	to   netip.AddrPort
}

func intercept(link *netmux.Link) error {
	tun, index, err := openTun()
	if err != nil {
		return err
	}
	in := &interceptor{
		link: link, tun: tun, lookups: make(chan struct{}, maxLookups), opening: map[flow]chan socket{},
		standIns: newPool[string](firstStandIn), aliases: newPool[netip.AddrPort](firstAlias),
	}
	if err = pointResolverHere(); err == nil {
		err = in.listen(index, ownAddr)
	}
	if err != nil {
		_ = tun.Close()
		return err
	}
	in.six = in.listen(index, inFamily(ownAddr, true)) == nil
	go in.run()
	return nil
}

func (in *interceptor) listen(device uint32, addr netip.Addr) error {
	if err := routeAll(device, addr); err != nil {
		return err
	}
	listener, err := listenSocket(netip.AddrPortFrom(addr, catchPort))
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

// send leaves a failure to the program, as the loss of a packet.
func (in *interceptor) send(raw []byte) { _, _ = in.tun.Write(raw) }

func (in *interceptor) run() {
	for buf := make([]byte, 1<<16); ; {
		n, err := in.tun.Read(buf)
		if err != nil {
			log.Print("egress has ended: ", err)
			return
		}
		switch p, ok := parsePacket(buf[:n]); {
		case !ok || p.from.Addr() != inFamily(ownAddr, p.to.Addr().Is6()) || p.to.Addr().IsMulticast():
		case p.protocol == unix.IPPROTO_TCP:
			if raw := in.turn(p); raw != nil {
				in.send(raw)
			}
		case p.protocol == unix.IPPROTO_UDP && p.to.Port() == dnsPort:
			in.lookUp(p)
		default:
			// The kernel sends no error about an error, so this cannot go on for ever.
			in.send(p.prohibited())
		}
	}
}

// turn returns what a TCP packet comes back as, if anything yet.
func (in *interceptor) turn(p packet) []byte {
	in.mu.Lock()
	defer in.mu.Unlock()
	own := p.from.Addr()
	if to, ok := in.aliases.keyAt(p.to.Addr()); ok && p.from.Port() == catchPort && to.Addr().Is6() == own.Is6() {
		p.redirect(to, netip.AddrPortFrom(own, p.to.Port()))
		return p.raw
	}
	if f := (flow{p.from.Port(), p.to}); p.opensConnection() {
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
	slot, ok := in.aliases.index[p.to]
	if !ok {
		return nil
	}
	p.redirect(netip.AddrPortFrom(in.aliases.addr(slot, own.Is6()), p.from.Port()), netip.AddrPortFrom(own, catchPort))
	return p.raw
}

// connect is the life of one connection.
func (in *interceptor) connect(f flow, first packet) {
	in.mu.Lock()
	host, ok := in.standIns.keyAt(f.to.Addr())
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
	taken, slot := make(chan socket, 1), in.aliases.add(f.to)
	in.opening[f] = taken
	in.aliases.slots[slot].holds++
	in.mu.Unlock()

	in.send(in.turn(first))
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
	in.aliases.slots[slot].holds--
}

// handOver gives an accepted socket to the connect that waits for it.
func (in *interceptor) handOver(s socket, peer netip.AddrPort) {
	in.mu.Lock()
	defer in.mu.Unlock()
	to, _ := in.aliases.keyAt(peer.Addr())
	f := flow{peer.Port(), to}
	if taken := in.opening[f]; taken != nil {
		delete(in.opening, f)
		taken <- s
	} else {
		_, _ = s.SetLinger(0), s.Close()
	}
}
