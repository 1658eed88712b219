package guestnet

import (
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"
)

func TestAFullPoolReusesTheOldestThatIsNotHeld(t *testing.T) {
	p := newPool[int](firstAlias)
	for key := range poolSize {
		p.add(key)
	}
	p.slots[0].users++
	for i, want := range []int{1, 2} {
		slot := p.add(poolSize + i)
		if key, _ := p.keyAt(p.addr(slot, i == 0)); slot != want || key != poolSize+i {
			t.Errorf("got slot %d, whose address leads to %d", slot, key)
		}
	}
	if _, ok := p.keyAt(ownAddr); ok || len(p.index) != poolSize || p.add(0) != 0 {
		t.Errorf("the pool has %d keys, or a wrong one", len(p.index))
	}
}

func checksumHolds(p packet) bool {
	return sum(uint32(p.protocol)+uint32(len(p.body)), p.addrs, p.body) == 0xffff
}

func TestEachSourceGetsItsOwnReplies(t *testing.T) {
	in := &interceptor{aliases: newPool[route](firstAlias)}
	server := netip.AddrPortFrom(firstNameAddr, 80)
	segment := func(from, to netip.AddrPort) packet {
		p := packet{from: to, to: from}
		p, _ = parsePacket(p.reply(unix.IPPROTO_TCP, slices.Concat(be.AppendUint16(be.AppendUint16(nil, from.Port()), to.Port()), make([]byte, tcpHeader)), 16))
		return p
	}
	for _, source := range []netip.Addr{ownAddr, netip.MustParseAddr("10.88.0.2"), netip.MustParseAddr("10.88.0.3")} {
		program := netip.AddrPortFrom(source, 5000)
		in.aliases.add(route{source, server})
		inward, _ := parsePacket(in.rewrite(segment(program, server)))
		back, _ := parsePacket(in.rewrite(segment(inward.to, inward.from)))
		if back.from != server || back.to != program || !checksumHolds(back) {
			t.Errorf("the reply to %v goes from %v to %v", program, back.from, back.to)
		}
		if refusal, _ := parsePacket(back.prohibited()); !refusal.isICMPError() {
			t.Error("a refusal that comes back would be refused again")
		}
	}
}

func FuzzPacket(f *testing.F) {
	for _, ipv6 := range []bool{false, true} {
		p := packet{from: netip.AddrPortFrom(inFamily(ownAddr, ipv6), 1), to: netip.AddrPortFrom(inFamily(firstNameAddr, ipv6), 2)}
		f.Add(p.reply(unix.IPPROTO_TCP, make([]byte, tcpHeader+3), 16))
		f.Add(p.reply(unix.IPPROTO_UDP, make([]byte, udpHeader), 6))
	}
	f.Fuzz(func(t *testing.T, raw []byte) {
		p, ok := parsePacket(slices.Clone(raw))
		if !ok {
			return
		}
		p.prohibited()
		replies := [][]byte{p.datagram([]byte("odd"))}
		if p.protocol == unix.IPPROTO_TCP {
			replies = append(replies, p.reset())
			held, to := checksumHolds(p), netip.AddrPortFrom(inFamily(ownAddr, p.to.Addr().Is6()), listenPort)
			p.redirect(p.to, to)
			if rewritten, _ := parsePacket(p.raw); rewritten.to != to || rewritten.from != p.to || checksumHolds(rewritten) != held {
				t.Errorf("it was redirected into %x", p.raw)
			}
		}
		for _, raw := range replies {
			if reply, ok := parsePacket(raw); !ok || reply.to != p.from || reply.from != p.to || !checksumHolds(reply) {
				t.Errorf("the reply is %x", raw)
			}
		}
	})
}

func FuzzQuery(f *testing.F) {
	query, _ := (&dnsmessage.Message{Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName("A.test."), Type: dnsmessage.TypeA}}}).Pack()
	f.Add(query)
	f.Fuzz(func(t *testing.T, query []byte) {
		const plainLimit = 512
		reply := answerQuery(query, func(string) ([]netip.Addr, error) { return []netip.Addr{firstNameAddr}, nil })
		var m dnsmessage.Message
		if reply != nil && (m.Unpack(reply) != nil || !m.Response || m.ID != be.Uint16(query) || len(reply) > plainLimit) {
			t.Errorf("the reply is %x", reply)
		}
	})
}
