package units

import (
	"strings"
	"testing"
	"time"
)

func TestTimesAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0": 0, "0s": 0, "250ms": 250 * time.Millisecond, "1h30m": 90 * time.Minute, "1h 30min": 90 * time.Minute, "010s": 10 * time.Second,
		"7d": 7 * day, "7D": 7 * day, "1.5d": 36 * time.Hour, ".5h": 30 * time.Minute, " 2\u00a0weeks\r\n": 14 * day, "1d12h": 36 * time.Hour,
	} {
		if got, err := ParseDuration(text); err != nil || got != want {
			t.Errorf("%q is %v, %v; want %v", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"": "with its unit", "3600": "with its unit", "1h30": "with its unit", "1,5h": "with its unit", "1:30": "with its unit", "d": "with its unit",
		"-1s": "negative", "1M": "minutes or months", "1mo": "ms, s, m, h, d or w", "1y": "ms, s, m, h, d or w",
		"200000d": "292 years", "0.1ns": "a nanosecond",
	} {
		if got, err := ParseDuration(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q is %v, %v; want an error with %q", text, got, err, want)
		}
	}
}

func TestMemoryAsPeopleTypeIt(t *testing.T) {
	for text, want := range map[string]int{"512": 512, " 512\n": 512, "512M": 512, "512 MiB": 512, "2G": 2048, "2gb": 2048, "1.5G": 1536, "2048K": 2} {
		if got, err := ParseMiB(text); err != nil || got != want {
			t.Errorf("%q is %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "1.5", "-512", "512B", "512K", "1,024", "99999999999999999999"} {
		if got, err := ParseMiB(text); err == nil {
			t.Errorf("%q was taken for %d", text, got)
		}
	}
}

func FuzzParseDuration(f *testing.F) {
	for _, seed := range []string{"0", "1h30m", "1.5 days", "1.s", "2562047h47m16.854775807s", "1µs"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got, err := ParseDuration(text)
		// What Go reads means the same here, but for its rounding of each part.
		if std, stdErr := time.ParseDuration(text); stdErr == nil && std > 0 && text[0] != '+' && (err != nil || (got-std).Abs() > time.Duration(len(text))) {
			t.Fatalf("%q is %v, %v; Go reads %v", text, got, err, std)
		}
		if again, againErr := ParseDuration(FormatDuration(got)); got < 0 || againErr != nil || again != got {
			t.Fatalf("%q is %v, which is written as %q", text, got, FormatDuration(got))
		}
	})
}

func FuzzParseSize(f *testing.F) {
	for _, seed := range []string{"0", "512", "1.5G", "10 GiB", "8191P", "9007199254740993"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, sizeErr := ParseSize(text)
		if again, err := ParseSize(FormatSize(size)); size < 0 || err != nil || again != size {
			t.Fatalf("%q is %d, which is written as %q", text, size, FormatSize(size))
		}
		if mib, err := ParseMiB(text); err == nil && (sizeErr != nil || int64(mib) != size && int64(mib)<<20 != size) {
			t.Fatalf("%q is %d MiB, but as a size %d, %v", text, mib, size, sizeErr)
		}
	})
}
