package guestnet

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

var be = binary.BigEndian

const (
	ip4Header, ip6Header = 20, 40
	tcpHeader, udpHeader = 20, 8

	tcpSYN, tcpRST, tcpACK = 0x02, 0x04, 0x10
)

// packet is a whole IP packet. Its slices share memory.
type packet struct {
	raw      []byte
	addrs    []byte // source and destination
	body     []byte // starts at the TCP, UDP or ICMP header
	protocol byte
	from, to netip.AddrPort // with ports for TCP and UDP
}

// parsePacket rejects fragments, which no program needs with this MTU.
func parsePacket(raw []byte) (p packet, ok bool) {
	switch {
	case len(raw) >= ip4Header && raw[0]>>4 == 4:
		size := int(raw[0]&15) * 4
		if size < ip4Header || size > len(raw) || be.Uint16(raw[6:])&0x3fff != 0 {
			return p, false
		}
		p = packet{raw: raw, addrs: raw[12:20], body: raw[size:], protocol: raw[9]}
	case len(raw) >= ip6Header && raw[0]>>4 == 6:
		p = packet{raw: raw, addrs: raw[8:40], body: raw[ip6Header:], protocol: raw[6]}
	default:
		return p, false
	}
	if len(p.body) < udpHeader || p.protocol == unix.IPPROTO_TCP && len(p.body) < tcpHeader {
		return p, false
	}
	from, _ := netip.AddrFromSlice(p.addrs[:len(p.addrs)/2])
	to, _ := netip.AddrFromSlice(p.addrs[len(p.addrs)/2:])
	p.from, p.to = netip.AddrPortFrom(from, be.Uint16(p.body)), netip.AddrPortFrom(to, be.Uint16(p.body[2:]))
	return p, true
}

func (p packet) opensConnection() bool { return p.body[13]&(tcpSYN|tcpRST|tcpACK) == tcpSYN }

// isICMPError reports true for any ICMP message but a ping.
func (p packet) isICMPError() bool {
	const ping4, ping6 = 8, 128
	return p.protocol == unix.IPPROTO_ICMP && p.body[0] != ping4 || p.protocol == unix.IPPROTO_ICMPV6 && p.body[0] != ping6
}

// sum computes the Internet checksum, without the final complement. Only the last part may have an
// odd length.
func sum(start uint32, parts ...[]byte) uint16 {
	total := uint64(start)
	for _, b := range parts {
		for ; len(b) > 1; b = b[2:] {
			total += uint64(be.Uint16(b))
		}
		if len(b) == 1 {
			total += uint64(b[0]) << 8
		}
	}
	for total > 0xffff {
		total = total>>16 + total&0xffff
	}
	return uint16(total)
}

// redirect rewrites a TCP packet's source and destination, within one address family. It updates
// the checksum incrementally, without reading the payload.
func (p packet) redirect(from, to netip.AddrPort) {
	before := sum(0, p.addrs, p.body[:4])
	copy(p.addrs, from.Addr().AsSlice())
	copy(p.addrs[len(p.addrs)/2:], to.Addr().AsSlice())
	be.PutUint16(p.body, from.Port())
	be.PutUint16(p.body[2:], to.Port())
	be.PutUint16(p.body[16:], ^sum(uint32(^be.Uint16(p.body[16:]))+uint32(^before), p.addrs, p.body[:4]))
	if from.Addr().Is4() {
		setHeaderChecksum(p.raw[:len(p.raw)-len(p.body)])
	}
}

func setHeaderChecksum(header []byte) {
	be.PutUint16(header[10:], 0)
	be.PutUint16(header[10:], ^sum(0, header))
}

// reply builds a packet to p's sender. checksum is the offset of the checksum field in body.
func (p packet) reply(protocol byte, body []byte, checksum int) []byte {
	const hops = 64
	addrs := slices.Concat(p.to.Addr().AsSlice(), p.from.Addr().AsSlice())
	pseudo := sum(uint32(protocol)+uint32(len(body)), addrs)
	if protocol == unix.IPPROTO_ICMP {
		pseudo = 0
	}
	check := ^sum(uint32(pseudo), body)
	if check == 0 {
		check = 0xffff // equivalent in ones' complement; in UDP, zero means "no checksum"
	}
	be.PutUint16(body[checksum:], check)
	if p.to.Addr().Is6() {
		return slices.Concat(be.AppendUint16([]byte{0x60, 0, 0, 0}, uint16(len(body))), []byte{protocol, hops}, addrs, body)
	}
	raw := slices.Concat(be.AppendUint16([]byte{0x45, 0}, uint16(ip4Header+len(body))), []byte{0, 0, 0, 0, hops, protocol, 0, 0}, addrs, body)
	setHeaderChecksum(raw[:ip4Header])
	return raw
}

func (p packet) replyPorts() []byte { return slices.Concat(p.body[2:4], p.body[:2]) }

// reset returns the TCP RST that refuses the connection that p opens.
func (p packet) reset() []byte {
	segment := be.AppendUint32(be.AppendUint32(p.replyPorts(), 0), be.Uint32(p.body[4:])+1)
	return p.reply(unix.IPPROTO_TCP, append(segment, tcpHeader/4<<4, tcpRST|tcpACK, 0, 0, 0, 0, 0, 0), 16)
}

func (p packet) datagram(data []byte) []byte {
	header := be.AppendUint16(p.replyPorts(), uint16(udpHeader+len(data)))
	return p.reply(unix.IPPROTO_UDP, slices.Concat(header, []byte{0, 0}, data), 6)
}

// prohibited returns the ICMP error "administratively prohibited" for p.
func (p packet) prohibited() []byte {
	quoted := p.raw[:len(p.raw)-len(p.body)+udpHeader]
	if p.to.Addr().Is6() {
		return p.reply(unix.IPPROTO_ICMPV6, append([]byte{1, 1, 0, 0, 0, 0, 0, 0}, quoted...), 2)
	}
	return p.reply(unix.IPPROTO_ICMP, append([]byte{3, 13, 0, 0, 0, 0, 0, 0}, quoted...), 2)
}
