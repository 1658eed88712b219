package record

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"wsfs/internal/guest/link"
)

const (
	// maxNotices is how many notices a record keeps. Older ones are dropped.
	maxNotices = 32
	// maxNoticeBytes bounds a notice, which may quote names that a guest chose.
	maxNoticeBytes = 4 << 10
)

// Notice tells users of data that was lost, or kept in another place than they would
// expect. Notices are stored in the sandbox's record, so that one which arose while no
// command was waiting reaches the next command.
type Notice struct {
	At   time.Time `json:"at"`
	Text string    `json:"text"`
	// Reported is set once the result of a user's command has carried it.
	Reported bool `json:"reported,omitempty"`
}

// Notify logs a notice, and adds it to the claim's next write.
func (c *Claim) Notify(format string, args ...any) {
	text := link.Printable(strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "; "), maxNoticeBytes)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.store.store.Log().Warn(text, "sandbox", c.rec.Name)
	c.unwritten = append(c.unwritten, Notice{At: time.Now().UTC(), Text: text})
}

// addNotices keeps only the newest of notices that have the same text.
func (r *Record) addNotices(notices []Notice) {
	r.Notices = slices.Clone(r.Notices)
	for _, n := range notices {
		r.Notices = append(slices.DeleteFunc(r.Notices, func(old Notice) bool { return old.Text == n.Text }), n)
	}
	r.Notices = r.Notices[max(0, len(r.Notices)-maxNotices):]
}

// Unreported returns the texts of the notices that no result has carried yet.
func (r *Record) Unreported() (texts []string) {
	for _, n := range r.Notices {
		if !n.Reported {
			texts = append(texts, n.Text)
		}
	}
	return texts
}

// MarkReported marks the notices that have these texts.
func (r *Record) MarkReported(texts []string) {
	r.Notices = slices.Clone(r.Notices)
	for i, n := range r.Notices {
		r.Notices[i].Reported = n.Reported || slices.Contains(texts, n.Text)
	}
}

// WithNotices adds notices to an error, since there is no result to carry them.
func WithNotices(err error, texts []string) error {
	said := strings.ReplaceAll(err.Error(), "\n", "; ")
	for _, text := range texts {
		if !strings.Contains(said, text) {
			err = errors.Join(err, errors.New(text))
		}
	}
	return err
}
