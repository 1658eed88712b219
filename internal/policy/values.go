package policy

import (
	"errors"
	"net/netip"
	"strconv"
	"strings"

	"wsfs/internal/units"
)

// Size is a number of bytes, written with a unit.
type Size int64

// UnmarshalText refuses a bare number, which is more likely meant as MiB.
func (s *Size) UnmarshalText(text []byte) error {
	n, err := units.ParseSize(string(text))
	if *s = Size(n); err != nil || n < 1<<20 {
		return errors.New("give a size with its unit, such as 512M or 10G")
	}
	return nil
}

// Network is an address, or a range of them.
type Network struct{ prefix netip.Prefix }

// UnmarshalText implements encoding.TextUnmarshaler.
func (n *Network) UnmarshalText(text []byte) (err error) {
	if addr, err := netip.ParseAddr(string(text)); err == nil {
		n.prefix = netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen())
		return nil
	}
	if n.prefix, err = netip.ParsePrefix(string(text)); err != nil {
		return errors.New("give an address or a range, such as 10.1.2.3 or 10.0.0.0/8")
	}
	return nil
}

// PortRange includes both its ends.
type PortRange struct{ First, Last int }

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *PortRange) UnmarshalText(text []byte) error {
	first, last, _ := strings.Cut(string(text), "-")
	if r.First, r.Last = parsePort(first), parsePort(last); r.First == 0 || r.Last < r.First {
		return errors.New("give a range of ports, such as 20000-29999")
	}
	return nil
}

// parsePort returns zero for what is no port.
func parsePort(text string) int {
	port, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	if err != nil {
		return 0
	}
	return int(port)
}
