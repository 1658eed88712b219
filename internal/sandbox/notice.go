package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"wsfs/internal/guestlink"
)

const (
	// maxNotices is how many notices a record keeps. Older ones are dropped.
	maxNotices = 32
	// maxNoticeBytes bounds a notice, which may quote names that a guest chose.
	maxNoticeBytes = 4 << 10
)

// notice tells users of data that was lost, or kept in another place than they
// would expect. Notices are stored in the sandbox's record, so that one which arose
// while no command was waiting reaches the next command.
type notice struct {
	At   time.Time `json:"at"`
	Text string    `json:"text"`
}

func (n notice) String() string { return n.At.Format(time.RFC3339) + ": " + n.Text }

// notify adds a notice to the claim's next write.
func (c *claim) notify(format string, args ...any) {
	text := guestlink.Printable(strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "; "), maxNoticeBytes)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.m.log.Warn(text, "sandbox", c.rec.Name)
	c.unwritten = append(c.unwritten, notice{time.Now().UTC(), text})
}

// addNotices keeps only the newest of notices that have the same text.
func (r *record) addNotices(notices []notice) {
	r.Notices = slices.Clone(r.Notices)
	for _, n := range notices {
		r.Notices = append(slices.DeleteFunc(r.Notices, func(old notice) bool { return old.Text == n.Text }), n)
	}
	r.Notices = r.Notices[max(0, len(r.Notices)-maxNotices):]
}

// noticesSince returns the texts of the notices from a time on. A change of state
// reports those since the change before it.
func (r *record) noticesSince(t time.Time) (texts []string) {
	for _, n := range r.Notices {
		if !n.At.Before(t) {
			texts = append(texts, n.Text)
		}
	}
	return texts
}

// noticesSince returns the notices that a sandbox has got since it entered the state
// of before. It gives the store only a moment, since that may be what has just failed.
func (m *Manager) noticesSince(ctx context.Context, before record) []string {
	if m.ownerOf(before) != nil {
		return nil // the call is passed on, and the owner reports them
	}
	ctx, cancel := context.WithTimeout(ctx, m.opts.Lease/4)
	defer cancel()
	now, _ := m.fetch(ctx, before.Name)
	return now.noticesSince(before.Changed)
}

// withNotices adds notices to an error, which takes the place of the result that
// would have carried them.
func withNotices(err error, texts []string) error {
	said := strings.ReplaceAll(err.Error(), "\n", "; ")
	for _, text := range texts {
		if !strings.Contains(said, text) {
			err = errors.Join(err, errors.New(text))
		}
	}
	return err
}
