package guestnet

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"

	"golang.org/x/net/dns/dnsmessage"

	"wsfs/internal/guest/netmux"
)

const (
	dnsPort    = 53
	maxQuery   = 4096
	maxLookups = 128
	answerTTL  = 300 // seconds
)

// lookUp answers a DNS query, whichever server it was addressed to.
func (in *interceptor) lookUp(p packet) {
	if len(p.raw) > maxQuery {
		return
	}
	p, _ = parsePacket(slices.Clone(p.raw))
	answer := func(find finder) {
		if reply := answerQuery(p.body[udpHeader:], find); reply != nil {
			in.send(p.datagram(reply))
		}
	}
	select {
	case in.lookups <- struct{}{}:
		go func() {
			answer(in.find)
			<-in.lookups
		}()
	default:
		answer(func(string) ([]netip.Addr, error) { return nil, netmux.Busy })
	}
}

// finder returns the addresses of a lower-case name, or a netmux.Refusal.
type finder func(name string) ([]netip.Addr, error)

// find asks the host whether a name is allowed and exists, and assigns it addresses from the pool.
// The guest never learns the real ones.
func (in *interceptor) find(name string) ([]netip.Addr, error) {
	own, _ := os.Hostname()
	switch {
	case strings.HasSuffix("."+name, ".localhost"):
		return []netip.Addr{loopback4, netip.IPv6Loopback()}, nil
	case strings.EqualFold(name, own) && !strings.Contains(name, "."):
		return []netip.Addr{loopback4}, nil
	case strings.HasSuffix(name, ".in-addr.arpa"), strings.HasSuffix(name, ".ip6.arpa"):
		return nil, netmux.NoHost
	}
	in.mu.Lock()
	_, known := in.nameAddrs.index[name]
	in.mu.Unlock()
	if !known {
		ctx, cancel := context.WithTimeout(context.Background(), openLimit)
		defer cancel()
		conn, err := in.link.Open(ctx, netmux.Request{Service: netmux.Lookup, Host: name})
		if err != nil {
			return nil, err
		}
		_ = conn.Close()
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	slot := in.nameAddrs.add(name)
	addrs := []netip.Addr{in.nameAddrs.addr(slot, false)}
	if in.ipv6 {
		addrs = append(addrs, in.nameAddrs.addr(slot, true))
	}
	return addrs, nil
}

// answerQuery returns the DNS reply to a message, or nil if the message is not a query.
func answerQuery(query []byte, find finder) []byte {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	if err != nil || header.Response {
		return nil
	}
	reply := dnsmessage.Message{Header: dnsmessage.Header{
		ID: header.ID, OpCode: header.OpCode, Response: true, RecursionDesired: header.RecursionDesired, RecursionAvailable: true,
	}}
	if q, err := parser.Question(); err != nil || header.OpCode != 0 {
		reply.RCode = dnsmessage.RCodeFormatError
	} else {
		reply.Questions = []dnsmessage.Question{q}
		reply.Answers, reply.RCode = answerQuestion(q, find)
	}
	packed, _ := reply.Pack()
	return packed
}

func answerQuestion(q dnsmessage.Question, find finder) (answers []dnsmessage.Resource, code dnsmessage.RCode) {
	name := []byte(strings.TrimSuffix(q.Name.String(), "."))
	for i, b := range name {
		if 'A' <= b && b <= 'Z' {
			name[i] += 'a' - 'A'
		}
	}
	addrs, err := find(string(name))
	if errors.Is(err, netmux.Denied) || errors.Is(err, netmux.NoHost) {
		return nil, dnsmessage.RCodeNameError
	} else if err != nil {
		return nil, dnsmessage.RCodeServerFailure
	}
	header := dnsmessage.ResourceHeader{Name: q.Name, Class: dnsmessage.ClassINET, TTL: answerTTL}
	for _, addr := range addrs {
		if q.Type == dnsmessage.TypeA && addr.Is4() {
			answers = append(answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: addr.As4()}})
		} else if q.Type == dnsmessage.TypeAAAA && addr.Is6() {
			answers = append(answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: addr.As16()}})
		}
	}
	return answers, dnsmessage.RCodeSuccess
}
