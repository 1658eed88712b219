package policy

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestARangeAllowsItsAddressesAndNoName(t *testing.T) {
	e, err := new(Config).Namespace("default").EgressOf([]string{"192.0.2.77/25", "[2001:db8::/32]:22"})
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		host    string
		port    int
		allowed bool
	}{
		{"192.0.2.1", 443, true}, {"::ffff:192.0.2.127", 80, true}, {"2001:db8::1", 22, true},
		{"192.0.2.128", 443, false}, {"192.0.2.1", 22, false}, {"192.0.2.0/25", 443, false}, {"a.test", 443, false}, {"2001:db9::1", 22, false},
	} {
		if err := e.Connect(c.host, c.port); (err == nil) != c.allowed {
			t.Errorf("%s port %d: %v", c.host, c.port, err)
		}
	}
	for _, text := range []string{"192.0.2.0/33", "192.0.2.0/", "a.test/8", "*.192.0.2.0/24", "::ffff:192.0.2.0/120", "192.0.2.0/24:0"} {
		if d, err := ParseDestination(text); err == nil {
			t.Errorf("%s was read as %s", text, d)
		}
	}
}

func TestAListIsNarrowedToWhatThePolicyAllows(t *testing.T) {
	c, err := parse([]byte("namespaces: {default: {egress: [a.b.test, 192.0.2.0/24, '*.c.test']}}"))
	if err != nil {
		t.Fatal(err)
	}
	got := c.Namespace("default").EgressWithin([]string{"*.b.test", "x.c.test", "d.test", "192.0.2.128/25", "192.0.2.9:22", "198.51.100.0/24"})
	if text := fmt.Sprint(got.list); text != "[a.b.test x.c.test 192.0.2.128/25]" {
		t.Error(text)
	}
}

func TestARemovedHostIsNotLeftReachable(t *testing.T) {
	list := []string{"A.test", "a.test:22", "*.b.test", "c.test:8080", "192.0.2.0/24"}
	if kept, err := RemoveEgress(list, []string{"a.test.", "other.test"}); err != nil || !slices.Equal(kept, list[1:]) {
		t.Error(kept, err)
	}
	for _, host := range []string{"x.b.test", "c.test", "192.0.2.1", "*.test"} {
		if _, err := RemoveEgress(list, []string{host}); !strings.Contains(fmt.Sprint(err), "would leave") {
			t.Errorf("%s: %v", host, err)
		}
	}
}

func FuzzDestinationSurvivesItsText(f *testing.F) {
	for _, text := range []string{"a.test:22", "*.a.test:*", "10.1.2.3/8:*", "[2001:db8::/32]:1", "::/0", "1.2.3.4/32"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if d, err := ParseDestination(text); err == nil {
			if again, err := ParseDestination(d.String()); err != nil || again != d || !d.covers(d) {
				t.Errorf("%q is %#v, and then %#v: %v", text, d, again, err)
			}
		}
	})
}
