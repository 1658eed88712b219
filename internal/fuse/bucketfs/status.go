package bucketfs

import (
	"fmt"
	"log/slog"
	"slices"
	"time"
)

const (
	maxProblems    = 100
	linesPerSecond = 20
)

// Status describes a connection.
type Status struct {
	// PendingFiles is how many files have writes that are not in the bucket, and
	// PendingBytes is their total size.
	PendingFiles int   `json:"pending_files"`
	PendingBytes int64 `json:"pending_bytes"`
	// Problems are the latest of these: keys that cannot be paths, conflicts, uploads that
	// have failed and not succeeded since, and the last other failure.
	Problems []string `json:"problems,omitempty"`
	// Overdue describes a request to the bucket that has made no progress for some seconds.
	Overdue string `json:"overdue,omitempty"`
}

// Status never waits for the bucket.
func (c *Conn) Status() (s Status) {
	s.Overdue = c.bucket.pending.Overdue()
	c.mu.Lock()
	defer c.mu.Unlock()
	for n := range c.spool.nodes {
		if n.dirty() {
			s.PendingFiles++
			s.PendingBytes += n.Size - n.spool.Base
		}
	}
	for _, p := range c.reports.problems.Latest {
		s.Problems = append(s.Problems, p.Text)
	}
	if c.reports.problems.More {
		s.Problems = append(s.Problems, "there were more problems before these: see the log")
	}
	return s
}

// A problem replaces any earlier one of the same topic. A topic is one of these, a
// keyTopic, or the name of a spool file or of a conflict copy.
const (
	topicFailure = "failure"
	topicSpool   = "spool"
	topicLog     = "trail"
)

func keyTopic(key string) string { return "/" + key }

// The reasons why a key cannot be a path.
const (
	hiddenByDir    = "a directory has the same name"
	badName        = `a part of it is empty, ".", "..", over 255 bytes long or not text`
	dirWithContent = "it ends in a slash, but has content"
)

type problem struct {
	Topic string `json:"topic"`
	Text  string `json:"text"`
}

// problemList has at most one problem for each topic, oldest first.
type problemList struct {
	Latest []problem `json:"latest,omitempty"`
	More   bool      `json:"more,omitempty"` // older ones were dropped
}

// set replaces the problem of a topic. A problem without a text only removes the old one.
func (l *problemList) set(p problem) {
	l.Latest = slices.DeleteFunc(l.Latest, func(old problem) bool { return old.Topic == p.Topic })
	if p.Text == "" {
		return
	}
	if len(l.Latest) >= maxProblems {
		l.Latest, l.More = slices.Delete(l.Latest, 0, 1), true
	}
	l.Latest = append(l.Latest, p)
}

// reporter collects what users must be told: problems for Status, and copies for Rescue.
type reporter struct {
	log    *recoveryLog
	logger *slog.Logger
	url    string

	problems problemList
	copies   []Kept
	second   int64 // the second in which lines were last logged
	lines    int   // how many were due in that second
}

// problem adds a problem to Status, and logs it if it is new.
func (r *reporter) problem(topic, format string, args ...any) {
	p := problem{topic, fmt.Sprintf(format, args...)}
	if slices.Contains(r.problems.Latest, p) {
		return
	}
	r.set(p)
	if now := time.Now().Unix(); now != r.second {
		r.second, r.lines = now, 0
	}
	r.lines++
	if r.lines <= linesPerSecond {
		r.logger.Warn("bucket mount", "url", r.url, "problem", p.Text)
	}
}

// solved removes the problem of a topic, if there is one.
func (r *reporter) solved(topic string) {
	if slices.ContainsFunc(r.problems.Latest, func(p problem) bool { return p.Topic == topic }) {
		r.set(problem{Topic: topic})
	}
}

func (r *reporter) set(p problem) {
	r.problems.set(p)
	if r.log.noteChange() {
		r.log.next.Problems.Latest = append(r.log.next.Problems.Latest, p)
	}
}

// hiddenKey reports a key that the mount does not show.
func (r *reporter) hiddenKey(key, why string) {
	r.problem(keyTopic(key), "the key %q cannot be a path: %s", key, why)
}

// copyMade adds to the list that Rescue returns.
func (r *reporter) copyMade(k Kept) {
	r.copies = latestCopies(append(r.copies, k))
	if r.log.noteChange() {
		r.log.next.Copies = append(r.log.next.Copies, k)
	}
}

// latestCopies bounds a list of copies. It leaves room for all that one Rescue can make.
func latestCopies(all []Kept) []Kept { return all[max(len(all)-maxSpoolFiles, 0):] }
