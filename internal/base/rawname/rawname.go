// Package rawname carries file names through JSON, whose strings are UTF-8.
package rawname

import (
	"encoding/base64"
	"unicode/utf8"
)

// Bytes returns the bytes of a name that is not UTF-8, which JSON would alter, and otherwise nil.
func Bytes(name string) []byte {
	if utf8.ValidString(name) {
		return nil
	}
	return []byte(name)
}

// Base64 is Bytes as JSON would encode it.
func Base64(name string) string { return base64.StdEncoding.EncodeToString(Bytes(name)) }
