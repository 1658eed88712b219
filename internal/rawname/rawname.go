// Package rawname carries file names through JSON, whose strings are UTF-8.
package rawname

import (
	"encoding/base64"
	"unicode/utf8"
)

// Base64 returns the bytes of a name that JSON would alter, and else "".
func Base64(name string) string {
	if utf8.ValidString(name) {
		return ""
	}
	return base64.StdEncoding.EncodeToString([]byte(name))
}
