package bucketfs

import (
	"fmt"
	"slices"
	"time"
)

const (
	maxProblems    = 100
	linesPerSecond = 20
)

// Status describes a connection.
type Status struct {
	// PendingFiles have writes that are not in the bucket, and PendingBytes in all.
	PendingFiles int   `json:"pending_files"`
	PendingBytes int64 `json:"pending_bytes"`
	// Problems are the latest keys seen that cannot be paths, conflicts, uploads
	// that have failed and not worked since, and the last other failure.
	Problems []string `json:"problems,omitempty"`
	// Overdue describes a request to the bucket that has made no progress for some seconds.
	Overdue string `json:"overdue,omitempty"`
}

// Status never waits for the bucket.
func (c *Conn) Status() (s Status) {
	s.Overdue = c.bucket.pending.Overdue()
	c.mu.Lock()
	defer c.mu.Unlock()
	for n := range c.drafts {
		if n.dirty() {
			s.PendingFiles++
			s.PendingBytes += n.Size
		}
	}
	for _, p := range c.problems.Latest {
		s.Problems = append(s.Problems, p.Text)
	}
	if c.problems.More {
		s.Problems = append(s.Problems, "there were more problems before these: see the log")
	}
	return s
}

type problem struct {
	Topic string `json:"topic"`
	Text  string `json:"text"`
}

// problems has one for each topic.
type problems struct {
	Latest []problem `json:"latest,omitempty"`
	More   bool      `json:"more,omitempty"`

	second int64 // in which so many lines were logged
	lines  int
}

// note replaces the problem of a topic. One without a text only takes it away.
func (p *problems) note(news problem) {
	p.Latest = slices.DeleteFunc(p.Latest, func(old problem) bool { return old.Topic == news.Topic })
	if news.Text == "" {
		return
	} else if len(p.Latest) >= maxProblems {
		p.Latest, p.More = slices.Delete(p.Latest, 0, 1), true
	}
	p.Latest = append(p.Latest, news)
}

func (c *Conn) note(news problem) {
	if c.problems.note(news); c.trail.changing() {
		c.trail.next.Problems.Latest = append(c.trail.next.Problems.Latest, news)
	}
}

func (c *Conn) solve(topic string) {
	if slices.ContainsFunc(c.problems.Latest, func(p problem) bool { return p.Topic == topic }) {
		c.note(problem{Topic: topic})
	}
}

func (c *Conn) report(topic, format string, args ...any) {
	p, news := &c.problems, problem{topic, fmt.Sprintf(format, args...)}
	if slices.Contains(p.Latest, news) {
		return
	}
	c.note(news)
	if now := time.Now().Unix(); now != p.second {
		p.second, p.lines = now, 0
	}
	if p.lines++; p.lines <= linesPerSecond {
		c.opts.Log.Warn("bucket mount", "url", c.opts.Config.URL, "problem", news.Text)
	}
}

// reportKey tells of a key that the mount does not show.
func (c *Conn) reportKey(key, why string) {
	c.report("/"+key, "the key %q cannot be a path: %s", key, why)
}

const hiddenByDir = "a directory has the same name"
