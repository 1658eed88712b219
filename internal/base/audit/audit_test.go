package audit

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"
)

func TestAFloodIsCountedNotWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "audit")
		log, err := Open(path, slog.Default())
		if err != nil {
			t.Fatal(err)
		}
		limiter := Limiter{Log: log}
		const flood = 100_000
		for range flood {
			limiter.Record(Entry{Target: "a\n{\"forged\":true}\xff", Outcome: Denied})
		}
		time.Sleep(2 * time.Second)
		text, err := os.ReadFile(path)
		lines, counted := 0, 0
		for line := range bytes.Lines(text) {
			var e Entry
			if err := json.Unmarshal(line, &e); err != nil || e.Outcome != Denied {
				t.Fatalf("%q: %v", line, err)
			}
			lines, counted = lines+1, counted+1+e.Skipped
		}
		if err != nil || lines != burst+1 || counted != flood {
			t.Fatalf("%d lines account for %d entries: %v", lines, counted, err)
		}
	})
}
