package ports

import (
	"net"
	"strconv"
	"strings"
	"time"

	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

// Describe returns an exposure of a sandbox as callers see it, without a token. Its address is its name
// beneath the domain if it has one, and otherwise its own port. It has neither if the domain was given up.
func Describe(r record.Record, e record.Exposure, domain policy.Domain) model.Port {
	p := model.Port{GuestPort: e.Port, Public: e.Public, TokenHeader: e.TokenHeader}
	implied := 0
	switch {
	case domain.Name != "" && r.Indexed:
		p.Host, p.Port, p.TLS, implied = domain.Host(r.ID, e.Port), domain.Port, domain.Scheme == "https", domain.DefaultPort()
	case e.Daemon != "":
		p.Host, p.Port, p.TLS = e.Host, e.HostPort, e.TLS
	default:
		return p
	}
	scheme := "http://"
	if p.TLS {
		scheme = "https://"
	}
	p.URL = scheme + strings.TrimSuffix(net.JoinHostPort(p.Host, strconv.Itoa(p.Port)), ":"+strconv.Itoa(implied)) + "/"
	return p
}

// AddToken gives a described exposure a token, which lasts if ttl is zero. PrepareToSign must have succeeded.
func (t *Table) AddToken(p *model.Port, e record.Exposure, key policy.TokenKey, ttl time.Duration) {
	expires := never
	if ttl != 0 {
		expires = time.Now().Add(ttl).UTC()
		p.Expires = expires
	}
	p.Token = t.keys.sign(key, e.ID, expires)
	p.Query = tokenParameter + "=" + p.Token
	p.URL += "?" + p.Query
}
