package e2b

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"wsfs/internal/storage/objstore"
)

const (
	// maxLogBytes bounds a build's log, which is stored whole each time. Past it, only steps and the result are added.
	maxLogBytes = 512 << 10
	// entryBytes is what an entry counts besides its message.
	entryBytes = 80
	// maxLogLine is the length at which a line of output is broken.
	maxLogLine = 2 << 10
	// maxLastOutput bounds the output that a failure quotes.
	maxLastOutput = 1 << 10
)

// buildLog is a stored format.
type buildLog struct {
	Format  int        `json:"format"`
	Alive   time.Time  `json:"alive"`
	Entries []logEntry `json:"entries"`
}

type logEntry struct {
	Time    time.Time `json:"timestamp"`
	Level   string    `json:"level"`
	Message string    `json:"message"`
}

// readLog returns an empty log if there is none.
func (s *templateStore) readLog(ctx context.Context, buildID string) (log buildLog, err error) {
	_, _, err = s.get(ctx, logsFolder+buildID, &log)
	return log, err
}

func (s *templateStore) writeLog(ctx context.Context, buildID string, log buildLog) error {
	text, err := json.Marshal(log)
	if err == nil {
		_, err = s.store.Objects().Put(ctx, s.store.Key(logsFolder+buildID), text, objstore.Condition{})
	}
	return err
}

func (s *templateStore) removeLog(ctx context.Context, buildID string) error {
	return s.store.Objects().Delete(ctx, s.store.Key(logsFolder+buildID))
}

// logWriter collects the log of a running build. It is safe for concurrent use.
type logWriter struct {
	mu      sync.Mutex
	entries []logEntry
	size    int
	full    bool
	open    [2][]byte // the unfinished lines of stdout and stderr
	last    []byte    // of the output of the present step
}

func (w *logWriter) contents() buildLog {
	w.mu.Lock()
	defer w.mu.Unlock()
	return buildLog{Format: 1, Alive: time.Now().UTC(), Entries: slices.Clip(w.entries)}
}

func (w *logWriter) lastOutput() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return strings.TrimSpace(string(w.last))
}

func (w *logWriter) beginStep(text string) {
	w.add("info", text)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.last = nil
}

// add adds a message of the builder's, after all the output so far.
func (w *logWriter) add(level, message string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for i, line := range w.open {
		if w.open[i] = nil; len(line) > 0 {
			w.appendLine(line)
		}
	}
	if !w.full || level != "warn" {
		w.appendEntry(level, message)
	}
}

func (w *logWriter) addOutput(stream string, data []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.last = append(w.last, data...)
	w.last = w.last[max(0, len(w.last)-maxLastOutput):]
	open := &w.open[0]
	if stream == "stderr" {
		open = &w.open[1]
	}
	for *open = append(*open, data...); !w.full; {
		if line, rest, ended := bytes.Cut(*open, []byte("\n")); ended && len(line) <= maxLogLine {
			w.appendLine(line)
			*open = rest
		} else if len(line) > maxLogLine {
			w.appendLine(line[:maxLogLine])
			*open = (*open)[maxLogLine:]
		} else {
			return
		}
	}
	*open = nil
}

// appendLine needs the lock, as does appendEntry.
func (w *logWriter) appendLine(line []byte) {
	if !w.full {
		w.appendEntry("info", strings.TrimSuffix(string(line), "\r"))
	}
}

func (w *logWriter) appendEntry(level, message string) {
	w.entries = append(w.entries, logEntry{time.Now().UTC(), level, message})
	if w.size += entryBytes + len(message); w.size > maxLogBytes && !w.full {
		w.full = true
		w.appendEntry("warn", fmt.Sprintf("the log has %d KiB, so the rest of the output is left out", maxLogBytes>>10))
	}
}
