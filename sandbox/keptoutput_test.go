package sandbox

import (
	"testing"

	"wsfs/sandbox/internal/secrets"
)

func TestMask(t *testing.T) {
	for _, c := range []struct{ secret, output, want string }{
		{"key", "a key, a key", "a ***, a ***"},
		{"abab", "ababab.", "******."},
		{"one\ntwo", "is one\r\ntwo\r\n", "is ********\r\n"}, // from a terminal
		{"", "text", "text"},
	} {
		if got := string(mask([]byte(c.output), secrets.Spellings([]string{c.secret}))); got != c.want {
			t.Errorf("%q without %q is %q, want %q", c.output, c.secret, got, c.want)
		}
	}
}
