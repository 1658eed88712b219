package policy

import (
	"errors"
	"maps"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"wsfs/internal/base/errcode"
)

// MaxEgress bounds the entries of one sandbox's egress list.
const MaxEgress = 256

// Destination is an entry of an egress list.
type Destination struct {
	// Host is a name in lower case, an address, a range of addresses such as 192.0.2.0/24,
	// "*.DOMAIN" for every name beneath DOMAIN, or "*" for every name and address.
	Host string
	// Port is a number, AnyPort, or zero for 80 and 443.
	Port int
}

// AnyPort is written "*".
const AnyPort = -1

var hostName = regexp.MustCompile(`^([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}$`)

// canonical returns the canonical form of a name or address, or "" if it is neither.
func canonical(host string) string {
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		return addr.Unmap().String()
	}
	// Lower-case only ASCII, so that the Kelvin sign does not become a k.
	host = strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' {
			return r + 'a' - 'A'
		}
		return r
	}, strings.TrimSuffix(host, "."))
	if len(host) > 253 || !hostName.MatchString(host) {
		return ""
	}
	return host
}

// ParseDestination reads HOST, HOST:PORT or HOST:*.
func ParseDestination(text string) (d Destination, err error) {
	return d, d.UnmarshalText([]byte(text))
}

// UnmarshalText is ParseDestination. Its error does not quote the text, since a URL may contain a
// password.
func (d *Destination) UnmarshalText(text []byte) error {
	wrong := errors.New("write a host as example.com, *.example.com, 192.0.2.0/24 or *, adding :PORT or :* for ports other than 80 and 443")
	host := strings.TrimSpace(string(text))
	*d = Destination{}
	if name, port, err := net.SplitHostPort(host); err == nil {
		host, d.Port = name, parsePort(port)
		if port == "*" {
			d.Port = AnyPort
		} else if d.Port == 0 {
			return wrong
		}
	}
	if prefix, err := netip.ParsePrefix(strings.Trim(host, "[]")); err == nil && !prefix.Addr().Is4In6() {
		if d.Host = prefix.Masked().String(); prefix.IsSingleIP() {
			d.Host = prefix.Addr().String()
		}
		return nil
	}
	domain, wild := strings.CutPrefix(host, "*.")
	d.Host = canonical(strings.Trim(domain, "[]"))
	switch {
	case host == "*":
		d.Host = host
	case d.Host == "" || wild && isAddress(d.Host):
		return wrong
	case wild:
		d.Host = "*." + d.Host
	}
	return nil
}

func isAddress(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil
}

func (d Destination) String() string {
	switch d.Port {
	case 0:
		return d.Host
	case AnyPort:
		return net.JoinHostPort(d.Host, "*")
	}
	return net.JoinHostPort(d.Host, strconv.Itoa(d.Port))
}

// coversHost takes a name, an address, or the Host of another entry. A range covers no name,
// whatever that resolves to.
func (d Destination) coversHost(host string) bool {
	if strings.Contains(d.Host, "/") {
		outer, _ := netip.ParsePrefix(d.Host) // one that is not valid contains nothing
		if inner, err := netip.ParsePrefix(host); err == nil {
			return inner.Bits() >= outer.Bits() && outer.Contains(inner.Addr())
		}
		addr, _ := netip.ParseAddr(host)
		return outer.Contains(addr)
	}
	suffix, wild := strings.CutPrefix(d.Host, "*")
	return host != "" && (d.Host == host || wild && strings.HasSuffix(host, suffix) && (suffix == "" || !isAddress(host)))
}

func (d Destination) covers(other Destination) bool {
	return d.coversHost(other.Host) && (d.Port == AnyPort || d.Port == other.Port || d.Port == 0 && (other.Port == 80 || other.Port == 443))
}

// Egress is the set of destinations that one sandbox may connect to.
type Egress struct {
	list   []Destination
	denied []netip.Prefix
	n      *Namespace
}

// Deny comes before an address or a range in an egress list. The guest then reaches no port of it, by
// any name, whatever the other entries say.
const Deny = "!"

// ParseRange reads an address, or a range such as 192.0.2.0/24.
func ParseRange(text string) (_ netip.Prefix, ok bool) {
	d, err := ParseDestination(text)
	if err != nil || d.Port != 0 {
		return netip.Prefix{}, false
	} else if addr, err := netip.ParseAddr(d.Host); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen()), true
	}
	prefix, err := netip.ParsePrefix(d.Host)
	return prefix, err == nil
}

// parseDenial returns the range of an entry that starts with Deny, and is valid.
func parseDenial(entry string) (_ netip.Prefix, ok bool) {
	text, denies := strings.CutPrefix(strings.TrimSpace(entry), Deny)
	if !denies {
		return netip.Prefix{}, false
	}
	return ParseRange(text)
}

func (n *Namespace) mayAskFor(d Destination) bool {
	covers := func(a Destination) bool { return a.covers(d) }
	return n.open || slices.ContainsFunc(n.Egress, covers) || slices.ContainsFunc(n.Defaults.Egress, covers)
}

// EgressOf checks a sandbox's list against what its namespace may ask for.
func (n *Namespace) EgressOf(list []string) (Egress, error) {
	if len(list) > MaxEgress {
		return Egress{}, invalid("an egress list has at most %d entries", MaxEgress)
	}
	e := Egress{n: n}
	for i, text := range list {
		if denied, ok := parseDenial(text); ok {
			e.denied = append(e.denied, denied)
			continue
		} else if strings.HasPrefix(text, Deny) {
			return Egress{}, invalid("entry %d of the egress list: only an address or a range, without a port, can follow %s", i+1, Deny)
		}
		d, err := ParseDestination(text)
		if err != nil {
			return Egress{}, invalid("entry %d of the egress list: %v", i+1, err)
		}
		if !n.mayAskFor(d) {
			return Egress{}, n.deny("egress", "this namespace may not ask for egress to %s", d)
		}
		e.list = append(e.list, d)
	}
	return e, nil
}

// EgressWithin returns the part of a sandbox's list that its namespace may ask for. It is for a list
// that was accepted under other rules.
func (n *Namespace) EgressWithin(list []string) Egress {
	e, allowed := Egress{n: n}, slices.Concat(n.Egress, n.Defaults.Egress)
	for _, text := range list {
		d, err := ParseDestination(text)
		switch denied, denies := parseDenial(text); {
		case denies:
			e.denied = append(e.denied, denied)
		case err != nil:
		case n.mayAskFor(d):
			e.list = append(e.list, d)
		default:
			for _, a := range allowed {
				if d.covers(a) {
					e.list = append(e.list, a)
				}
			}
		}
	}
	return e
}

// Internet returns the egress list of a caller who asks for the internet, and names no hosts. That is
// the namespace's default if it has one, and otherwise all that it may ask for. It is never nil.
func (n *Namespace) Internet() []string {
	hosts, list := n.Defaults.Egress, []string{}
	if len(hosts) == 0 {
		hosts = n.EgressWithin([]string{"*:*"}).list
	}
	for _, d := range hosts {
		list = append(list, d.String())
	}
	return list
}

// RemoveEgress returns a list without some entries, however they are spelled. It fails rather than
// leave a host reachable that the caller means to close.
func RemoveEgress(list, unwanted []string) ([]string, error) {
	if len(unwanted) > MaxEgress || len(list) > MaxEgress {
		return nil, invalid("an egress list has at most %d entries", MaxEgress)
	}
	var gone []Destination
	for i, text := range unwanted {
		if lifted, ok := parseDenial(text); ok {
			list = slices.DeleteFunc(slices.Clone(list), func(entry string) bool {
				denied, _ := parseDenial(entry)
				return denied == lifted
			})
		} else if d, err := ParseDestination(text); err == nil {
			gone = append(gone, d)
		} else {
			return nil, invalid("entry %d of the hosts to remove: %v", i+1, err)
		}
	}
	var kept []string
	var entries []Destination
	for _, text := range list {
		if _, denies := parseDenial(text); denies {
			kept = append(kept, text)
			continue
		}
		d, _ := ParseDestination(text) // EgressOf refuses a bad one
		if entries = append(entries, d); !slices.Contains(gone, d) {
			kept = append(kept, text)
		}
	}
	for _, g := range gone {
		for _, d := range entries {
			if !slices.Contains(gone, d) && (d.covers(g) || !slices.Contains(entries, g) && (d.coversHost(g.Host) || g.coversHost(d.Host))) {
				return nil, invalid("removing %s would leave %s in the egress list; remove that too, or give the whole list", g, d)
			}
		}
	}
	return kept, nil
}

// Empty reports whether nothing is allowed.
func (e Egress) Empty() bool { return len(e.list) == 0 }

// Name returns an error if the guest may not look up a host name.
func (e Egress) Name(host string) error {
	name := canonical(host)
	if !slices.ContainsFunc(e.list, func(d Destination) bool { return d.coversHost(name) }) {
		return e.refusal(host)
	}
	return nil
}

// Connect returns an error if the guest may not connect to a host name or address. The address that
// it resolves to must then pass Address.
func (e Egress) Connect(host string, port int) error {
	want := Destination{canonical(host), port}
	if port < 1 || port > 65535 || !slices.ContainsFunc(e.list, func(d Destination) bool { return d.covers(want) }) {
		return e.refusal(net.JoinHostPort(host, strconv.Itoa(port)))
	}
	return nil
}

func (e Egress) refusal(target string) error {
	return errcode.Errorf(errcode.Forbidden,
		"%.300q is not in the sandbox's egress list; name it with --egress, or the operator can in %s", target, e.n.setting("defaults.egress"))
}

// notPublic lists the non-public ranges that netip's own methods miss: shared and reserved ranges,
// and IPv6 ranges that embed an IPv4 address.
var notPublic = func() (all []netip.Prefix) {
	for _, text := range []string{
		"0.0.0.0/8", "100.64.0.0/10", "192.0.0.0/24", "198.18.0.0/15", "240.0.0.0/4", "168.63.129.16/32",
		"::/96", "::ffff:0:0:0/96", "64:ff9b::/96", "64:ff9b:1::/48", "2001::/32", "2002::/16", "fec0::/10",
	} {
		all = append(all, netip.MustParsePrefix(text))
	}
	return all
}()

// Address returns an error if the guest may not connect to addr, which host resolved to.
func (e Egress) Address(host string, addr netip.Addr) error {
	addr = addr.Unmap().WithZone("")
	if denied, ok := e.denialOf(addr); ok {
		return errcode.Errorf(errcode.Forbidden, "%.300q leads to %s, and the sandbox's egress list has %s%s", host, addr, Deny, denied)
	} else if e.n.config.admits(addr) {
		return nil
	}
	return errcode.Errorf(errcode.Forbidden,
		"%.300q leads to %s, which is not a public address; the operator can allow it in private_networks", host, addr)
}

// denialOf returns the range in the list that closes an address.
func (e Egress) denialOf(addr netip.Addr) (_ netip.Prefix, found bool) {
	for _, denied := range e.denied {
		if denied.Contains(addr) {
			return denied, true
		}
	}
	return netip.Prefix{}, false
}

// admits reports whether an address is public, or in PrivateNetworks.
func (c *Config) admits(addr netip.Addr) bool {
	holds := func(p netip.Prefix) bool { return p.Contains(addr) }
	return addr.IsGlobalUnicast() && !addr.IsPrivate() && !slices.ContainsFunc(notPublic, holds) ||
		slices.ContainsFunc(c.PrivateNetworks, func(n Network) bool { return holds(n.prefix) })
}

func (c *Config) isAPI(to netip.AddrPort) bool {
	addr := to.Addr().Unmap()
	return to.Port() == c.API.Port() && (addr.IsLoopback() || addr.IsUnspecified() || addr == c.API.Addr().Unmap())
}

// Locate returns the address of a host that needs no resolver: an address literal, or a name in the
// operator's hosts. For any other host it returns the name to resolve, which ends in a dot so that
// no search domain is appended.
func (e Egress) Locate(host string) (addr netip.Addr, name string) {
	host = canonical(host)
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr, ""
	} else if addr, ok := e.n.config.Hosts[host]; ok {
		return addr, ""
	}
	return addr, host + "."
}

// checkHosts puts the names in Hosts into canonical form, or returns the first invalid one.
func (c *Config) checkHosts() (string, error) {
	hosts := map[string]netip.Addr{}
	for _, written := range slices.Sorted(maps.Keys(c.Hosts)) {
		name, addr := canonical(written), c.Hosts[written]
		switch {
		case name == "" || isAddress(name) || !addr.IsValid():
			return written, errors.New("write `NAME: ADDRESS`, with no port or wildcard")
		case hosts[name].IsValid():
			return written, errors.New("this name is there in another spelling too; keep one")
		default:
			hosts[name] = addr
		}
	}
	c.Hosts = hosts
	return "", nil
}

// Socket is like Address, but also refuses the daemon's own API, whatever private_networks says.
// The API may be running without a key.
func (e Egress) Socket(host string, to netip.AddrPort) error {
	if e.n.config.isAPI(to) {
		return errcode.Errorf(errcode.Forbidden, "%.300q leads to the daemon's own API, which no setting allows", host)
	}
	return e.Address(host, to.Addr())
}
