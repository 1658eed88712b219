package egress

import (
	"context"
	"net"
	"net/netip"
	"strconv"

	"wsfs/internal/guest/netmux"
	"wsfs/sandbox/policy"
)

// connection is one that is open, or is being made.
type connection struct {
	netmux.Request
	addrs []netip.Addr // what its host resolved to; guarded by Proxy.mu
	end   context.CancelCauseFunc
}

func target(r netmux.Request) string { return net.JoinHostPort(r.Host, strconv.Itoa(int(r.Port))) }

// check returns why rules do not allow it. It refuses a host if any of its addresses is not allowed.
func (c *connection) check(rules policy.Egress) (err error) {
	defer func() { err = rules.Explain(err, c.Host, int(c.Port), c.addrs) }()
	if err := rules.Connect(c.Host, int(c.Port)); err != nil {
		return err
	}
	for _, addr := range c.addrs {
		if err := rules.Socket(c.Host, netip.AddrPortFrom(addr, c.Port)); err != nil {
			return err
		}
	}
	return nil
}

// Rules returns the rules that are in force.
func (p *Proxy) Rules() policy.Egress {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.rules
}

// SetRules puts other rules in force, and resets the connections that they do not allow.
func (p *Proxy) SetRules(rules policy.Egress) {
	refused := map[*connection]error{}
	p.mu.Lock()
	p.rules = rules
	for c := range p.open {
		if err := c.check(rules); err != nil {
			c.end(err)
			delete(p.open, c)
			refused[c] = err
		}
	}
	p.mu.Unlock()
	for c, err := range refused {
		p.audit("disconnect", target(c.Request), err)
	}
}

// admit checks a connection with the addresses that are known so far. If it is allowed, SetRules
// checks it again until it is forgotten.
func (p *Proxy) admit(c *connection, addrs []netip.Addr) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	c.addrs = addrs
	err := c.check(p.rules)
	if err == nil {
		p.open[c] = struct{}{}
	}
	return err
}

func (p *Proxy) forget(c *connection) {
	c.end(nil)
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.open, c)
}
