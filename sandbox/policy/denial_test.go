package policy

import (
	"net/netip"
	"slices"
	"testing"
)

func TestADeniedRangeIsClosedByAnyName(t *testing.T) {
	n := &Namespace{config: &Config{}, Egress: []Destination{{"*", AnyPort}}}
	list := []string{"*:*", "192.0.2.1:*", "!192.0.2.0/25", " !2001:db8::1"}
	checked, err := n.EgressOf(list)
	if err != nil {
		t.Fatal(err)
	}
	for _, e := range []Egress{checked, n.EgressWithin(list)} {
		for addr, open := range map[string]bool{"192.0.2.1": false, "::ffff:192.0.2.1": false, "192.0.2.128": true, "2001:db8::1": false, "2001:db8::2": true} {
			if err := e.Socket("a.test", netip.AddrPortFrom(netip.MustParseAddr(addr), 443)); (err == nil) != open {
				t.Errorf("%s: %v", addr, err)
			}
		}
	}
	if !n.EgressWithin([]string{"!192.0.2.1"}).Empty() {
		t.Error("a denial allows something")
	}
	for _, entry := range []string{"!a.test", "!192.0.2.1:80", "!*", "!", "!!192.0.2.1"} {
		if _, err := n.EgressOf([]string{entry}); err == nil {
			t.Errorf("%s is accepted", entry)
		}
	}
	kept, err := RemoveEgress(list, []string{"*:*", "!2001:db8::1/128"})
	if err != nil || !slices.Equal(kept, list[1:3]) {
		t.Errorf("got %q, %v", kept, err)
	}
}
