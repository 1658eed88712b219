package policy

import (
	"strings"
	"testing"
)

func TestBadHostsNameTheirLine(t *testing.T) {
	for _, entry := range []string{
		"b.test: name.test", "b.test: 10.0.0.1:80", "b.test: ''", "b.test:", "b.test: [10.0.0.1]",
		"10.0.0.1: 10.0.0.2", "10.0.0.1: b.test", "'*.test': 10.0.0.1", "b.test:80: 10.0.0.1", "a.test.: 10.0.0.2",
	} {
		if _, err := parse([]byte("hosts:\n  a.test: 10.0.0.1\n  " + entry)); err == nil || !strings.HasPrefix(err.Error(), "line 3: hosts.") {
			t.Errorf("%q gave %v", entry, err)
		}
	}
}
