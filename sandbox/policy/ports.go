package policy

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"net"
	"regexp"
	"strconv"
	"strings"
)

// maxDomain leaves room for PORT-ID in a name of 253 characters.
const maxDomain = 230

var (
	// The last label starts with a letter, which rules out an address.
	domainName = regexp.MustCompile(`^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)*[a-z]([a-z0-9-]{0,61}[a-z0-9])?$`)
	portLabel  = regexp.MustCompile(`^([0-9]+)-([a-z0-9]+)$`)
)

// Domain is the name beneath which exposed ports have theirs, as users see it. The zero value is none.
type Domain struct {
	Scheme string // "http" or "https"
	Name   string
	Port   int
}

// UnmarshalText reads [SCHEME://]NAME[:PORT]. The name may start with "*.", as in a certificate.
func (d *Domain) UnmarshalText(text []byte) error {
	rest := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(string(text))), "/")
	var scheme string
	if before, after, found := strings.Cut(rest, "://"); found {
		scheme, rest = before, after
	}
	name, port, hasPort := strings.Cut(rest, ":")
	*d = Domain{scheme, strings.TrimSuffix(strings.TrimPrefix(name, "*."), "."), parsePort(port)}
	if scheme != "" && scheme != "http" && scheme != "https" || hasPort && d.Port == 0 || len(d.Name) > maxDomain || !domainName.MatchString(d.Name) {
		return errors.New("give a DNS name, with the scheme and port that users see if those are not the API's, such as localhost or https://preview.example.com")
	}
	return nil
}

// PortDomain returns ports.domain with its scheme and port. If it names no scheme, what it leaves out is the API's.
func (n *Namespace) PortDomain() Domain { return n.completed(n.config.Ports.Domain) }

// AllPortsDomain returns the domain beneath which ports have names. Without ports.domain that is localhost,
// if the API listens on loopback alone, since anyone who reaches it can send any name.
func (n *Namespace) AllPortsDomain() Domain {
	if n.config.Ports.Domain.Name == "" && n.config.API.Addr().IsLoopback() {
		return n.completed(Domain{Name: "localhost"})
	}
	return n.PortDomain()
}

func (n *Namespace) completed(d Domain) Domain {
	if d.Name == "" {
		return d
	}
	if d.Scheme == "" {
		d.Scheme, d.Port = "http", cmp.Or(d.Port, int(n.config.API.Port()))
		if n.config.TLS.Cert != "" {
			d.Scheme = "https"
		}
	}
	d.Port = cmp.Or(d.Port, d.DefaultPort())
	return d
}

// DefaultPort returns the port that a URL of the domain's scheme leaves out.
func (d Domain) DefaultPort() int {
	if d.Scheme == "https" {
		return 443
	}
	return 80
}

// Host returns the name of a sandbox's port. For port 0 it is a pattern, which has the word PORT.
func (d Domain) Host(id string, port int) string {
	label := "PORT"
	if port != 0 {
		label = strconv.Itoa(port)
	}
	return label + "-" + id + "." + d.Name
}

// Split is the reverse of Host, for a request's Host header. ok is set for every name of that form.
// port is zero unless the number is a port, written as Host writes it.
func (d Domain) Split(host string) (id string, port int, ok bool) {
	if d.Name == "" {
		return "", 0, false
	}
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	label, rest, _ := strings.Cut(strings.TrimSuffix(strings.ToLower(host), "."), ".")
	parts := portLabel.FindStringSubmatch(label)
	if rest != d.Name || parts == nil {
		return "", 0, false
	}
	if parts[1][0] != '0' {
		port = parsePort(parts[1])
	}
	return parts[2], port, true
}

// TokenKey signs the tokens that one API key asks for. It is that key's hash, so every daemon with
// the key has it, in whichever way the key is configured. The zero value is no key.
type TokenKey [sha256.Size]byte

// TokenKeys returns those of the namespace's keys, as Config.Keyring has last read them.
func (n *Namespace) TokenKeys() (keys []TokenKey) {
	if ring := n.config.keyring.Load(); ring != nil {
		for sum, caller := range *ring {
			if caller.Namespace == n.name {
				keys = append(keys, sum)
			}
		}
	}
	return keys
}
