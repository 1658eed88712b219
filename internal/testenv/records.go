package testenv

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
)

// LogRecords returns "LEVEL message" for each line of a JSON log, and fails the
// test if a line is anything else.
func LogRecords(t testing.TB, log string) (records []string) {
	t.Helper()
	for line := range strings.Lines(log) {
		var r struct {
			Time       time.Time
			Level, Msg string
		}
		if err := json.Unmarshal([]byte(line), &r); err != nil || r.Time.IsZero() || r.Level == "" {
			t.Fatalf("%q is not a log record: %v", line, err)
		}
		records = append(records, r.Level+" "+r.Msg)
	}
	return records
}
