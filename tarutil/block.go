package tarutil

import (
	"bytes"
	"strconv"
	"strings"
)

const blockSize = 512

// block is one tar header.
type block [blockSize]byte

// field is the position of a value in a block.
type field struct{ start, size int }

var (
	fieldName     = field{0, 100}
	fieldMode     = field{100, 8}
	fieldUID      = field{108, 8}
	fieldGID      = field{116, 8}
	fieldSize     = field{124, 12}
	fieldModTime  = field{136, 12}
	fieldChecksum = field{148, 8}
	fieldLink     = field{157, 100}
	fieldMagic    = field{257, 8}
	fieldUser     = field{265, 32}
	fieldGroup    = field{297, 32}
	fieldMajor    = field{329, 8}
	fieldMinor    = field{337, 8}
	fieldPrefix   = field{345, 155}
	fieldRealSize = field{483, 12} // old GNU sparse members only
)

const (
	typeflagAt = 156
	ustarMagic = "ustar\x0000"
)

var zeros [32 << 10]byte

func allZero(p []byte) bool {
	return bytes.Count(p, zeros[:1]) == len(p)
}

// padding returns how many bytes fill up the last block of n bytes.
func padding(n int64) int64 { return -n & (blockSize - 1) }

func (b *block) at(f field) []byte { return b[f.start : f.start+f.size] }

func cString(p []byte) string {
	p, _, _ = bytes.Cut(p, zeros[:1])
	return string(p)
}

// name returns the member's name, joined with the prefix field if the header is in POSIX format.
func (b *block) name() string {
	name := cString(b.at(fieldName))
	if string(b.at(fieldMagic)[:6]) != ustarMagic[:6] {
		return name
	}
	if prefix := cString(b.at(fieldPrefix)); prefix != "" {
		return prefix + "/" + name
	}
	return name
}

// parseNumber reads an octal field, or GNU's big-endian two's complement.
func parseNumber(p []byte) (n int64, ok bool) {
	if p[0]&0x80 != 0 {
		n = int64(int8(p[0]<<1) >> 1)
		for _, c := range p[1:] {
			if n<<8>>8 != n {
				return 0, false
			}
			n = n<<8 | int64(c)
		}
		return n, true
	}
	const filler = "\x00 \t\n\v\f\r"
	for _, c := range bytes.TrimLeft(p, filler) {
		if c < '0' || c > '7' {
			return n, strings.IndexByte(filler, c) >= 0
		}
		n = n<<3 | int64(c-'0')
	}
	return n, true
}

// fits reports whether n can be written to f in octal.
func (f field) fits(n int64) bool { return n >= 0 && n < 1<<(3*(f.size-1)) }

// setNumber writes n in octal if it fits, and otherwise in GNU's binary form.
func (b *block) setNumber(f field, n int64) {
	p := b.at(f)
	if f.fits(n) {
		p[len(p)-1] = 0
		for i := len(p) - 2; i >= 0; i-- {
			p[i], n = '0'+byte(n&7), n>>3
		}
		return
	}
	for i := len(p) - 1; i >= 0; i-- {
		p[i], n = byte(n), n>>8
	}
	p[0] |= 0x80
}

// sum computes the header's checksum, for which the checksum field counts as spaces.
func (b *block) sum() int64 {
	sum := int64(fieldChecksum.size * ' ')
	for _, c := range b {
		sum += int64(c)
	}
	for _, c := range b.at(fieldChecksum) {
		sum -= int64(c)
	}
	return sum
}

func (b *block) checksumOK() bool {
	want, ok := parseNumber(b.at(fieldChecksum))
	sum := b.sum()
	if !ok || want == sum {
		return ok
	}
	// Some old writers add up signed bytes.
	for _, c := range b {
		sum -= int64(c>>7) << 8
	}
	return want == sum && want != 0
}

func (b *block) seal() {
	copy(b.at(fieldMagic), ustarMagic)
	b.setNumber(field{fieldChecksum.start, 7}, b.sum())
	b[fieldChecksum.start+7] = ' '
}

// parseDecimal reads a number without a sign.
func parseDecimal(s string) (int64, bool) {
	n, err := strconv.ParseUint(s, 10, 63)
	return int64(n), err == nil
}
