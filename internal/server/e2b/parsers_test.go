package e2b

import (
	"net/netip"
	"net/url"
	"slices"
	"testing"
)

func FuzzHeaderParts(f *testing.F) {
	for _, seed := range []string{"", "Bearer ${e2b.secrets.a}, ${e2b.secrets.b}${other}", "${e2b.", "${e2b.secrets.}"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		parts, err := headerParts(value)
		var again string
		for _, part := range parts {
			if again += part.Text; part.Secret != "" {
				again += placeholderStart + part.Secret + "}"
			}
		}
		if err == nil && again != value {
			t.Fatalf("%q became %q", value, again)
		}
	})
}

func FuzzMetadataFilter(f *testing.F) {
	f.Add("a=b &+", "c%d e")
	f.Fuzz(func(t *testing.T, key, value string) {
		_, _ = parseMetadata(key)
		got, err := parseMetadata(url.Values{url.PathEscape(key): {url.PathEscape(value)}}.Encode())
		if err != nil || len(got) != 1 || got[key] != value {
			t.Fatalf("got %q, %v", got, err)
		}
	})
}

func TestAHoleTakesOnlyItsOwnAddresses(t *testing.T) {
	at := func(last, bits int) netip.Prefix {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{192, 0, 2, byte(last)}), bits).Masked()
	}
	whole := at(16, 28)
	for bits := 26; bits <= 32; bits++ {
		for first := range 64 {
			hole := at(first, bits)
			rest := without([]netip.Prefix{whole}, hole)
			for last := range 64 {
				one := at(last, 32)
				if slices.ContainsFunc(rest, one.Overlaps) != (whole.Overlaps(one) && !hole.Overlaps(one)) {
					t.Fatalf("%s without %s is %s", whole, hole, rest)
				}
			}
		}
	}
}
