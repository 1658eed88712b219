// Package zeros has the rule by which a host and a guest come to the same hash for a chunk.
package zeros

import "bytes"

var block [512]byte

// Trim removes trailing zeros, which gives a chunk's bytes as they are stored and hashed.
func Trim(b []byte) []byte {
	for bytes.HasSuffix(b, block[:]) {
		b = b[:len(b)-len(block)]
	}
	return bytes.TrimRight(b, "\x00")
}
