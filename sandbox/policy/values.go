package policy

import (
	"errors"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"wsfs/internal/base/units"
)

// errZeroCap refuses 0, which is ambiguous between "no cap" and "none allowed".
var errZeroCap = errors.New("a cap of 0 would allow nothing; give a larger one, or leave it out for no cap")

// Size is a cap on a number of bytes, written with a unit.
type Size int64

// UnmarshalText refuses a bare number, which is more likely meant as MiB.
func (s *Size) UnmarshalText(text []byte) error {
	n, err := units.ParseSize(string(text))
	*s = Size(n)
	switch {
	case err == nil && n == 0:
		return errZeroCap
	case err != nil || n < 1<<20:
		return errors.New("give a size with its unit, such as 512M or 10G")
	}
	return nil
}

// Count is a cap on a number of things.
type Count int

// UnmarshalText reads a decimal number. YAML itself would read 010 as octal.
func (c *Count) UnmarshalText(text []byte) error {
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	*c = Count(n)
	switch {
	case err != nil:
		return errors.New("give a whole number")
	case n < 0:
		return errors.New("a cap cannot be negative")
	case n == 0:
		return errZeroCap
	}
	return nil
}

// parseLifetime reads a cap on a time.
func parseLifetime(text string) (time.Duration, error) {
	d, err := units.ParseDuration(text)
	switch {
	case err != nil:
		return 0, err
	case d == 0:
		return 0, errZeroCap
	case d < time.Second:
		return 0, errors.New("a lifetime is at least 1s")
	}
	return d, nil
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
	r.First, r.Last = parsePort(first), parsePort(last)
	if r.First == 0 || r.Last < r.First {
		return errors.New("give a range of ports, such as 20000-29999")
	}
	return nil
}

// parsePort returns zero if text is not a valid port.
func parsePort(text string) int {
	port, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	if err != nil {
		return 0
	}
	return int(port)
}
