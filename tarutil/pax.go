package tarutil

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"
)

const (
	paxXattr           = "SCHILY.xattr."
	paxLibarchiveXattr = "LIBARCHIVE.xattr."
	paxSparse          = "GNU.sparse."
)

// GNU tar escapes these two in the name of an extended attribute.
var (
	escapeXattr   = strings.NewReplacer("%", "%25", "=", "%3D")
	unescapeXattr = strings.NewReplacer("%25", "%", "%3D", "=")
)

// parsePAX calls visit for each "LENGTH KEY=VALUE\n" record, in order. Like GNU
// tar, it allows more blanks around the length, and stops at a NUL between records.
func parsePAX(s string, visit func(key, value string) error) error {
	const blanks = " \t"
	for {
		record := strings.TrimLeft(s, blanks)
		if record == "" || record[0] == 0 {
			return nil
		}
		length, afterLength := cutDigits(record)
		n, ok := parseDecimal(length)
		keyAt := len(s) - len(strings.TrimLeft(afterLength, blanks))
		if !ok || keyAt == len(s)-len(afterLength) || n > int64(len(s)) || n <= int64(keyAt) || s[n-1] != '\n' {
			return errors.New("a PAX record has a wrong length")
		}
		key, value, ok := strings.Cut(s[keyAt:n-1], "=")
		if !ok || key == "" {
			return errors.New("a PAX record has no key")
		}
		if err := visit(key, value); err != nil {
			return err
		}
		s = s[n:]
	}
}

func appendPAX(dst []byte, key, value string) []byte {
	// The length counts its own digits.
	n := len(key) + len(value) + len("0 =\n")
	for limit := 10; n >= limit; limit *= 10 {
		n++
	}
	dst = append(strconv.AppendInt(dst, int64(n), 10), ' ')
	dst = append(append(dst, key...), '=')
	return append(append(dst, value...), '\n')
}

// cutDigits splits s after its leading decimal digits.
func cutDigits(s string) (digits, rest string) {
	rest = strings.TrimLeft(s, "0123456789")
	return s[:len(s)-len(rest)], rest
}

// parsePAXTime also reads a decimal comma and an exponent, which come from programs
// that print a float. Like GNU tar, it ignores other text after the number.
func parsePAXTime(s string) (time.Time, bool) {
	s, negative := strings.CutPrefix(s, "-")
	whole, rest := cutDigits(s)
	var fraction string
	if rest != "" && (rest[0] == '.' || rest[0] == ',') {
		fraction, rest = cutDigits(rest[1:])
	}
	if rest != "" && whole != "" {
		if f, err := strconv.ParseFloat(whole+"."+fraction+rest, 64); err == nil {
			whole, fraction, _ = strings.Cut(strconv.FormatFloat(f, 'f', -1, 64), ".")
		}
	}
	sec, ok := parseDecimal(whole)
	if !ok {
		return time.Time{}, false
	}
	var nsec int64
	for i := range 9 {
		nsec *= 10
		if i < len(fraction) {
			nsec += int64(fraction[i] - '0')
		}
	}
	if negative {
		return time.Unix(-sec, -nsec), true
	}
	return time.Unix(sec, nsec), true
}

func formatPAXTime(t time.Time) string {
	sec, nsec := t.Unix(), int64(t.Nanosecond())
	if nsec == 0 {
		return strconv.FormatInt(sec, 10)
	}
	sign := ""
	if sec < 0 {
		sign, sec, nsec = "-", -(sec + 1), 1e9-nsec
	}
	return sign + strconv.FormatInt(sec, 10) + "." + strings.TrimRight(strconv.FormatInt(1e9+nsec, 10)[1:], "0")
}

// xattrsOf collects extended attributes from PAX records. libarchive writes each one twice, and
// only its own record has unambiguous escaping of the name.
func xattrsOf(records map[string]string) (map[string]string, error) {
	var xattrs map[string]string
	for key, value := range records {
		name, ok := strings.CutPrefix(key, paxXattr)
		if ok {
			if _, twice := records[paxLibarchiveXattr+name]; twice {
				continue
			}
			name = unescapeXattr.Replace(name)
		} else if name, ok = strings.CutPrefix(key, paxLibarchiveXattr); ok {
			plain, nameErr := url.PathUnescape(name)
			raw, valueErr := base64.RawStdEncoding.DecodeString(strings.TrimRight(value, "="))
			if nameErr != nil || valueErr != nil {
				return nil, fmt.Errorf("extended attribute %s is badly encoded", quote(name))
			}
			name, value = plain, string(raw)
		} else {
			continue
		}
		if xattrs == nil {
			xattrs = map[string]string{}
		}
		xattrs[strings.Clone(name)] = strings.Clone(value)
	}
	return xattrs, nil
}
