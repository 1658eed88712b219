// Package units reads the quantities that people type in flags and settings.
package units

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// sizePattern accepts no comma, which could separate thousands or decimals. For the same reason,
// ParseSize accepts a point only in a number that has a unit.
var sizePattern = regexp.MustCompile(`^(\d*\.?\d+)\p{Zs}*(?:([kmgtp])i?)?b?$`)

// ParseSize reads a number of bytes. K, M, G and T count in 1024s, with or
// without "B" or "iB".
func ParseSize(text string) (int64, error) {
	wrong := errors.New("give a size such as 512M, 1.5G or 1048576")
	parts := sizePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if parts == nil {
		return 0, wrong
	}
	number, unit := parts[1], parts[2]
	if unit != "" {
		unit += "i"
	} else if strings.Contains(number, ".") {
		return 0, wrong
	}
	n, err := humanize.ParseBytes(number + unit)
	if err != nil || n > math.MaxInt64 || n == 0 && strings.Trim(number, "0.") != "" {
		return 0, wrong
	}
	return int64(n), nil
}

// ParseMiB reads a size as ParseSize does, except that a bare number counts MiB.
// It returns MiB, and refuses a size that is not a whole number of them.
func ParseMiB(text string) (int, error) {
	text = strings.TrimSpace(text)
	if strings.Trim(text, "0123456789") == "" {
		text += "M"
	}
	n, err := ParseSize(text)
	if err != nil || n%(1<<20) != 0 {
		return 0, errors.New("give a whole number of MiB, such as 512, 512M, 1.5G or 2G")
	}
	return int(n >> 20), nil
}

// FormatSize writes a size exactly, in the largest unit that divides it.
func FormatSize(n int64) string {
	unit := ""
	for _, larger := range "KMGTP" {
		if n == 0 || n%1024 != 0 {
			break
		}
		n, unit = n/1024, string(larger)
	}
	return strconv.FormatInt(n, 10) + unit
}
