package policy

import (
	"net/netip"
	"strings"
	"testing"
)

func TestTheDomainHasWhatUsersSee(t *testing.T) {
	const tls = "\ntls: {cert: a, key: b}"
	for text, want := range map[string]Domain{
		"localhost":                    {"http", "localhost", 5555},
		"localhost:8080":               {"http", "localhost", 8080},
		`"*.Preview.Test."` + tls:      {"https", "preview.test", 5555},
		"https://preview.test/":        {"https", "preview.test", 443},
		"http://preview.test" + tls:    {"http", "preview.test", 80},
		"HTTPS://preview.test:8443":    {"https", "preview.test", 8443},
		"127.0.0.1":                    {},
		`"[::1]:80"`:                   {},
		`""`:                           {},
		"ftp://preview.test":           {},
		"preview.test:0":               {},
		"preview.test/path":            {},
		"user@preview.test":            {},
		"preview..test":                {},
		strings.Repeat("abc.", 60)[1:]: {},
	} {
		c, err := parse([]byte("ports:\n  domain: " + text))
		if want == (Domain{}) {
			if err == nil || !strings.Contains(err.Error(), "line 2: ports.domain: give a DNS name") {
				t.Errorf("%s: got %v", text, err)
			}
			continue
		} else if err != nil {
			t.Fatalf("%s: %v", text, err)
		}
		c.API = netip.MustParseAddrPort("127.0.0.1:5555")
		if got := c.Namespace("default").PortDomain(); got != want {
			t.Errorf("%s: got %v, want %v", text, got, want)
		}
	}
}

func TestOnlyNamesOfPortsAreSplit(t *testing.T) {
	type result struct {
		id   string
		port int
		ok   bool
	}
	for host, want := range map[string]result{
		"80-ab1.preview.test": {"ab1", 80, true}, "80-AB1.Preview.Test.:5555": {"ab1", 80, true},
		"080-ab1.preview.test": {"ab1", 0, true}, "65536-ab1.preview.test": {"ab1", 0, true},
		"api.preview.test": {}, "preview.test": {}, "x.80-ab1.preview.test": {}, "80-ab1.preview.test.other": {}, "80-ab1.": {}, "": {},
	} {
		var got result
		if got.id, got.port, got.ok = (Domain{Name: "preview.test"}).Split(host); got != want {
			t.Errorf("%q: got %v, want %v", host, got, want)
		}
	}
}

func FuzzDomain(f *testing.F) {
	f.Add("https://*.preview.test:8443/", "80-ab1.preview.test:8443")
	f.Fuzz(func(t *testing.T, text, host string) {
		var d Domain
		if d.UnmarshalText([]byte(text)) != nil {
			return
		}
		if id, port, ok := d.Split(d.Host("ab1", 80)); id != "ab1" || port != 80 || !ok {
			t.Errorf("%q does not know its own names", text)
		}
		if id, port, _ := d.Split(host); port != 0 && !strings.Contains(strings.ToLower(host), d.Host(id, port)) {
			t.Errorf("%q was taken for %s", host, d.Host(id, port))
		}
	})
}

func TestWithoutADomainOnlyLoopbackHasNames(t *testing.T) {
	for api, want := range map[string]Domain{"127.0.0.1:5555": {"http", "localhost", 5555}, "0.0.0.0:5555": {}, "192.0.2.1:5555": {}} {
		n := Namespace{config: &Config{API: netip.MustParseAddrPort(api)}}
		if got := n.AllPortsDomain(); got != want || n.PortDomain() != (Domain{}) {
			t.Errorf("%s has %v", api, got)
		}
	}
}
