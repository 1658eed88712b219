package policy

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
)

func TestARefusalSaysWhatWouldAllowIt(t *testing.T) {
	config, err := parse([]byte(`
hosts: {inside.test: 10.0.0.5, inside.ok.test: 10.0.0.6}
namespaces: {team: {egress: ["*.ok.test:*", "db.test:5432", "tls.test:443", "10.0.0.0/8:*"]}}`))
	if err != nil {
		t.Fatal(err)
	}
	config.API = netip.MustParseAddrPort("10.0.0.9:5555")
	rules, err := config.Namespace("team").EgressOf([]string{"listed.ok.test", "!192.0.2.0/25"})
	if err != nil {
		t.Fatal(err)
	}
	const lookup = -1
	long := strings.Repeat("long.", 45) + "test"
	for _, c := range []struct {
		host  string
		port  int
		addrs string
		want  Remedy
	}{
		{"A.ok.test.", lookup, "", Remedy{"a.ok.test", ""}},
		{"db.test", lookup, "", Remedy{"db.test:5432", ""}},
		{long, lookup, "", Remedy{long, "namespaces: {team: {egress: [" + long + "]}}"}},
		{"inside.test", lookup, "", Remedy{"inside.test", "namespaces: {team: {egress: [inside.test]}}"}},
		{"inside.test", 22, "", Remedy{"inside.test:22", "namespaces: {team: {egress: ['inside.test:22']}}"}},
		{"inside.ok.test", lookup, "", Remedy{"inside.ok.test", "private_networks: [10.0.0.6]"}},
		{"172.16.0.1", 80, "", Remedy{"172.16.0.1", "{private_networks: [172.16.0.1], namespaces: {team: {egress: [172.16.0.1]}}}"}},
		{"*.ok.test", lookup, "", Remedy{}},
		{"a.ok.test", 443, "", Remedy{"a.ok.test", ""}},
		{"tls.test", 443, "", Remedy{"tls.test:443", ""}},
		{"listed.ok.test", 22, "", Remedy{"listed.ok.test:22", ""}},
		{"2001:db8::1", 22, "", Remedy{"[2001:db8::1]:22", "namespaces: {team: {egress: ['[2001:db8::1]:22']}}"}},
		{"10.0.0.7", 22, "", Remedy{"10.0.0.7:22", "private_networks: [10.0.0.7]"}},
		{"listed.ok.test", 80, "10.0.0.1 192.0.2.200 ::ffff:10.0.0.2", Remedy{"", "private_networks: [10.0.0.1, 10.0.0.2]"}},
		{"listed.ok.test", 80, "10.0.0.1 192.0.2.1", Remedy{}},
		{"192.0.2.1", 80, "", Remedy{}},
		{"10.0.0.9", 5555, "", Remedy{}},
	} {
		var addrs []netip.Addr
		for text := range strings.FieldsSeq(c.addrs) {
			addrs = append(addrs, netip.MustParseAddr(text))
		}
		cause := errors.New("refused")
		err := rules.Explain(cause, c.host, c.port, addrs)
		if c.port == lookup {
			err = rules.ExplainLookup(cause, c.host)
		}
		if got, ok := errors.AsType[*EgressError](err); !ok || got.Remedy != c.want || !errors.Is(err, cause) {
			t.Errorf("%s:%d: got %#v, want %+v", c.host, c.port, err, c.want)
		} else if _, err := parse([]byte(got.Setting)); err != nil && got.Setting != "" {
			t.Errorf("%s: %v", got.Setting, err)
		}
	}
}
