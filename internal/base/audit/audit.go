// Package audit writes who did what, and what was denied, as JSON lines.
package audit

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"wsfs/internal/base/errcode"
)

// The outcomes of an Entry.
const (
	OK     = "ok"
	Denied = "denied"
	Failed = "failed"
)

const (
	// maxText bounds each field that a caller or a guest can fill.
	maxText = 1024

	// A Limiter allows burst entries at once, and then one more every refill.
	burst, refill = 500, 50 * time.Millisecond
)

// Entry is one line. It must hold no secret.
type Entry struct {
	Time      time.Time         `json:"time"`
	Namespace string            `json:"namespace,omitempty"`
	Actor     string            `json:"actor"` // a key's name, "guest", "daemon", "wsfs" or "anonymous"
	Remote    string            `json:"remote,omitempty"`
	Action    string            `json:"action"`
	Sandbox   string            `json:"sandbox,omitempty"`
	Workspace string            `json:"workspace,omitempty"`
	Target    string            `json:"target,omitempty"` // such as a host, a path or a program
	Job       string            `json:"job,omitempty"`
	ExitCode  *int              `json:"exit_code,omitempty"`
	Labels    map[string]string `json:"labels,omitempty"`
	Outcome   string            `json:"outcome"`
	Code      string            `json:"code,omitempty"`
	Reason    string            `json:"reason,omitempty"`
	// Skipped counts the entries before this one that the rate limit dropped.
	Skipped int `json:"skipped,omitempty"`
}

// Log appends to a file. A nil Log records nothing.
type Log struct {
	path     string
	errorLog *slog.Logger

	mu      sync.Mutex // orders writes, and guards failing
	failing bool
}

// Open checks that the file can be written. Later failures are logged to errorLog.
func Open(path string, errorLog *slog.Logger) (*Log, error) {
	l := &Log{path: path, errorLog: errorLog}
	if err := l.append(nil); err != nil {
		return nil, fmt.Errorf("open the audit log: %w", err)
	}
	return l, nil
}

// append opens the file for every line, so that it can be rotated without signalling the daemon.
func (l *Log) append(line []byte) error {
	file, err := os.OpenFile(l.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if _, err = file.Write(line); err != nil {
		_ = file.Close()
		return err
	}
	return file.Close()
}

// Record adds a line.
func (l *Log) Record(e Entry) {
	if l == nil {
		return
	}
	e.Time = time.Now().UTC()
	for _, text := range []*string{&e.Action, &e.Sandbox, &e.Workspace, &e.Target, &e.Job, &e.Reason} {
		*text = (*text)[:min(len(*text), maxText)]
	}
	e.Labels = clip(e.Labels)
	line, err := json.Marshal(e)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil {
		err = l.append(append(line, '\n'))
	}
	if err != nil && !l.failing {
		l.errorLog.Error("the audit log cannot be written, and is losing entries", "error", err)
	}
	l.failing = err != nil
}

// clip keeps, in the order of their names, the labels that fit in maxText together.
func clip(labels map[string]string) map[string]string {
	kept, room := map[string]string{}, maxText
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		if size := len(name) + len(labels[name]) + 1; size <= room {
			kept[name], room = labels[name], room-size
		}
	}
	return kept
}

// Limiter keeps an untrusted source, such as a guest, from filling the disk. The entries that it
// drops are counted in a later line.
type Limiter struct {
	Log *Log

	mu      sync.Mutex // guards the fields below
	full    time.Time  // when it could let a whole burst through again
	last    Entry      // the latest entry that was over the limit
	skipped int
}

// Record adds a line at once or, if over the rate limit, counts it in a line written within a
// second.
func (l *Limiter) Record(e Entry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	if l.full.Before(now) {
		l.full = now
	}
	if l.full.Sub(now) < burst*refill {
		l.full = l.full.Add(refill)
		l.Log.Record(e)
		return
	}
	l.last, l.skipped = e, l.skipped+1
	if l.skipped == 1 {
		time.AfterFunc(time.Second, l.flush)
	}
}

func (l *Limiter) flush() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.last.Skipped, l.skipped = l.skipped-1, 0
	l.Log.Record(l.last)
}

// OutcomeOf returns the outcome for an error code: Denied for a refusal, and otherwise Failed.
func OutcomeOf(code errcode.Code) string {
	if code == errcode.Unauthorized || code == errcode.Forbidden || code == errcode.Limit {
		return Denied
	}
	return Failed
}
