package inject

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"html"
	"math/rand/v2"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func scrubberOf(value string) *scrubber {
	replacements := map[string]string{}
	addForms(replacements, value, "PLACEHOLDER")
	return newScrubber(0, replacements)
}

// scrubInPieces cuts text after every size bytes.
func scrubInPieces(s *scrubber, text string, size int) string {
	pieces, out := stream{scrubber: func() *scrubber { return s }}, ""
	for ; len(text) > size; text = text[size:] {
		out += string(pieces.next([]byte(text[:size]), false))
	}
	return out + string(pieces.next([]byte(text), true))
}

func inJSON(text string) string {
	quoted := must(json.Marshal(text))
	return string(quoted[1 : len(quoted)-1])
}

func TestEverySpellingOfAValueIsReplaced(t *testing.T) {
	spellings := map[string]func(string) string{
		"plain": func(v string) string { return v }, "JSON": inJSON, "query": url.QueryEscape, "path": url.PathEscape, "HTML": html.EscapeString,
		"JSON with slashes": func(v string) string { return strings.ReplaceAll(inJSON(v), "/", `\/`) },
		"JSON twice":        func(v string) string { return inJSON(inJSON(v)) },
		"query twice":       func(v string) string { return url.PathEscape(url.PathEscape(v)) },
		"query in JSON":     func(v string) string { return inJSON(url.PathEscape(v)) },
		"lower case":        strings.ToLower,
		"Latin-1 in JSON": func(v string) (text string) {
			for _, b := range []byte(v) {
				text += fmt.Sprintf(`\u%04X`, b)
			}
			return text
		},
	}
	for _, value := range []string{"ghp_Abc123", `a/b+c=d&e "f" <g>`, `\\x%25&amp;\`, "pässwörd😀", "aab", "/ x"} {
		s := scrubberOf(value)
		for name, spell := range spellings {
			for _, size := range []int{1, 2, 7, 1000} {
				if got := scrubInPieces(s, "[a"+spell(value)+"] "+spell(value), size); got != "[aPLACEHOLDER] PLACEHOLDER" {
					t.Errorf("%q as %s in pieces of %d: got %q", value, name, size, got)
				}
			}
		}
	}
}

func TestAValueIsFoundInAnyBase64(t *testing.T) {
	const value = "to?ken>>>~~~???1234"
	for _, encoding := range []*base64.Encoding{base64.StdEncoding, base64.URLEncoding} {
		for _, user := range []string{"", "a", "ab"} {
			encoded := url.QueryEscape(encoding.EncodeToString([]byte(user + value + "!")))
			if got := scrubInPieces(scrubberOf(value), encoded, 3); !strings.Contains(got, encodeAt(encoding, len(user), "PLACEHOLDER")) {
				t.Errorf("%q became %q", encoded, got)
			}
		}
	}
}

func TestWhatIsHeldBackDoesNotConfirmAGuess(t *testing.T) {
	passed := func(value, text string) string {
		s := scrubberOf(value)
		return string((&stream{scrubber: func() *scrubber { return s }}).next([]byte(text), false))
	}
	for text, want := range map[string]string{"data: tok\n\n": "data: tok\n\n", `{"a":"tok"}`: `{"a":"tok"}`, "data: tok": "data: ", "a %7": "a "} {
		if got := passed("token-123", text); got != want {
			t.Errorf("of %q, %q is passed on", text, got)
		}
	}
	for value, other := range map[string]string{"token-123": "abcde-456", `a "pass" word`: "not, the same", "pässword": "wörtchen"} {
		for _, spelled := range []string{value, url.QueryEscape(value), inJSON(inJSON(value))} {
			for _, before := range []string{"", "one\ntwo ", strings.Repeat("x", 1000)} {
				for size := range len(spelled) {
					if text := before + spelled[:size]; passed(value, text) != passed(other, text) {
						t.Fatalf("%.40q shows that %q begins with %q", before, value, spelled[:size])
					}
				}
			}
		}
	}
}

func FuzzScrubber(f *testing.F) {
	f.Add("secret", `a \u0073ecr%65t, a secre`, uint8(1))
	f.Add(`%\&`, `%25\\&amp;%\`, uint8(2))
	f.Fuzz(func(t *testing.T, value, text string, size uint8) {
		if !utf8.ValidString(value) || strings.ContainsFunc(value, unicode.IsControl) || strings.Trim(value, " ") == "" {
			t.Skip()
		}
		s := scrubberOf(value)
		text += "\n" + value + "\n"
		whole := scrubInPieces(s, text, len(text))
		if cut := scrubInPieces(s, text, int(size)+1); cut != whole || whole == text && !strings.Contains(value, "PLACEHOLDER") {
			t.Fatalf("%q in %q: %q, and in pieces %q", value, text, whole, cut)
		}
	})
}

func BenchmarkScrubber(b *testing.B) {
	binary, text := make([]byte, pieceSize), []byte{}
	_, _ = rand.NewChaCha8([32]byte{}).Read(binary)
	for i := 0; len(text) < pieceSize; i++ {
		text = append(text, `{"name": "something-`+strconv.Itoa(i)+`", "body": "Go and get \"the thing\"\n"},`...)
	}
	s := scrubberOf("ghp_0123456789abcdefghijABCDEFGHIJ012345")
	for name, piece := range map[string][]byte{"binary": binary, "JSON": text} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(piece)))
			for out := []byte(nil); b.Loop(); {
				out, _ = s.scrub(out[:0], piece, true)
			}
		})
	}
}
