package units

import (
	"errors"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

// timeUnits has no month or year, whose lengths vary.
var timeUnits = map[string]time.Duration{
	"ns": time.Nanosecond, "us": time.Microsecond, "µs": time.Microsecond, "μs": time.Microsecond, "ms": time.Millisecond,
	"s": time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hr": time.Hour, "hrs": time.Hour, "hour": time.Hour, "hours": time.Hour,
	"d": day, "day": day, "days": day,
	"w": 7 * day, "week": 7 * day, "weeks": 7 * day,
}

// timePart matches the first number and unit of a time.
var timePart = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)\p{Zs}*(\pL+)\p{Zs}*`)

// ParseDuration reads a length of time such as 90s, 1h30m, 7d or "2 weeks". A
// day is 24 hours. Every number but a lone 0 needs a unit, and none is negative.
func ParseDuration(text string) (time.Duration, error) {
	rest := strings.TrimSpace(text)
	if rest == "0" {
		return 0, nil
	} else if strings.HasPrefix(rest, "-") {
		return 0, errors.New("a time cannot be negative")
	}
	total := new(big.Rat)
	for more := true; more; more = rest != "" {
		part := timePart.FindStringSubmatch(rest)
		if part == nil {
			return 0, errors.New("give a time with its unit, such as 90s, 30m, 12h or 7d")
		}
		unit, known := timeUnits[strings.ToLower(part[2])]
		if part[2] == "M" {
			return 0, errors.New("an M could mean minutes or months; write m for minutes, or 30d for a month")
		} else if !known {
			return 0, errors.New("give a time in ms, s, m, h, d or w, such as 90s or 7d")
		}
		number, ok := new(big.Rat).SetString(part[1])
		if !ok {
			return 0, errors.New("the number has too many digits")
		}
		total.Add(total, number.Mul(number, big.NewRat(int64(unit), 1)))
		rest = rest[len(part[0]):]
	}
	nanoseconds := new(big.Int).Quo(total.Num(), total.Denom())
	// A time that rounds to 0 would mean "never" to many settings.
	if !nanoseconds.IsInt64() || nanoseconds.Sign() != total.Sign() {
		return 0, errors.New("give a time between a nanosecond and 292 years")
	}
	return time.Duration(nanoseconds.Int64()), nil
}

// FormatDuration writes a time as ParseDuration reads it, without the parts
// that are zero: 7d, 1h30m, 1.5s.
func FormatDuration(d time.Duration) string {
	var text strings.Builder
	for _, name := range []string{"d", "h", "m"} {
		if unit := timeUnits[name]; d >= unit {
			text.WriteString(strconv.FormatInt(int64(d/unit), 10) + name)
			d %= unit
		}
	}
	if d != 0 || text.Len() == 0 {
		text.WriteString(d.String())
	}
	return text.String()
}
