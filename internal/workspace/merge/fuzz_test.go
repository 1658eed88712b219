package merge

import (
	"strings"
	"testing"
)

func FuzzGitIndex(f *testing.F) {
	f.Add([]byte("DIRC\x00\x00\x00\x02\x00\x00\x00\x01" + strings.Repeat("\x00", 62) + "a\x00" + "TREE\x00\x00\x00\x00" + strings.Repeat("s", 20)))
	f.Add([]byte("DIRC\x00\x00\x00\x04\x00\x00\x00\x01" + strings.Repeat("\x00", 63) + "a\x00" + strings.Repeat("s", 20)))
	f.Fuzz(func(t *testing.T, index []byte) {
		if staged := stagedIn(index, 20); len(staged) > len(index) || staged != nil && !sameGitIndex(index, index) {
			t.Errorf("%q stages %q", index, staged)
		}
	})
}

func FuzzJoinLines(f *testing.F) {
	f.Add("1\n2\n3\n", "0\n1\n3", "1\n2\n3\n4\n")
	f.Fuzz(func(t *testing.T, base, from, into string) {
		for _, texts := range [][3]string{{base, from, base}, {base, base, from}, {base, from, from}} {
			if joined, clash := joinLines(texts, Into); joined != from || clash != 0 {
				t.Errorf("%q: %q, with a clash at %d", texts, joined, clash)
			}
		}
		joined, clash := joinLines([3]string{base, from, into}, From)
		if swapped, other := joinLines([3]string{base, into, from}, Into); swapped != joined || (clash == 0) != (other == 0) {
			t.Errorf("%q one way, and %q the other", joined, swapped)
		}
	})
}
