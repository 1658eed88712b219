package main

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

// FuzzEscapeReader compares the reader with a rule that goes by whole lines.
func FuzzEscapeReader(f *testing.F) {
	f.Add("a~.\r~~.\n~x\r~\r~.gone")
	f.Add("~")
	f.Fuzz(func(t *testing.T, keys string) {
		want, detaches := "", false
		for rest := keys; rest != "" && rest != "~" && !detaches; {
			end := strings.IndexAny(rest, "\r\n") + 1
			if end == 0 {
				end = len(rest)
			}
			line := rest[:end]
			if rest, detaches = rest[end:], strings.HasPrefix(line, "~."); strings.HasPrefix(line, "~~") {
				want += line[1:]
			} else if !detaches {
				want += line
			}
		}
		for _, source := range []io.Reader{strings.NewReader(keys), iotest.OneByteReader(strings.NewReader(keys))} {
			got, err := io.ReadAll(&escapeReader{keys: source})
			if string(got) != want || errors.Is(err, errDetached) != detaches {
				t.Fatalf("got %q and %v, want %q and detached: %v", got, err, want, detaches)
			}
		}
	})
}
