package sandbox

import (
	"context"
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

// notice tells users of data that was lost, or kept in another place than they
// would expect. Notices are stored in the sandbox's record, so that one which arose
// while no command was waiting reaches the next command.
type notice struct {
	At   time.Time `json:"at"`
	Text string    `json:"text"`
	// Reported is set once the result of a user's command has carried it.
	Reported bool `json:"reported,omitempty"`
}

func (n notice) String() string { return n.At.Format(time.RFC3339) + ": " + n.Text }

// notify adds a notice to the claim's next write.
func (c *claim) notify(format string, args ...any) {
	text := link.Printable(strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "; "), maxNoticeBytes)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.m.log.Warn(text, "sandbox", c.rec.Name)
	c.unwritten = append(c.unwritten, notice{At: time.Now().UTC(), Text: text})
}

// addNotices keeps only the newest of notices that have the same text.
func (r *record) addNotices(notices []notice) {
	r.Notices = slices.Clone(r.Notices)
	for _, n := range notices {
		r.Notices = append(slices.DeleteFunc(r.Notices, func(old notice) bool { return old.Text == n.Text }), n)
	}
	r.Notices = r.Notices[max(0, len(r.Notices)-maxNotices):]
}

// unreported returns the texts of the notices that no result has carried yet.
func (r *record) unreported() (texts []string) {
	for _, n := range r.Notices {
		if !n.Reported {
			texts = append(texts, n.Text)
		}
	}
	return texts
}

// report returns the unreported notices of a record that was read in the caller's
// turn, and marks them. If that fails, the next result repeats them.
func (m *Manager) report(ctx context.Context, r record) []string {
	texts := r.unreported()
	if len(texts) == 0 || r.State == removed {
		return texts
	}
	mark := func(r *record) {
		r.Notices = slices.Clone(r.Notices)
		for i, n := range r.Notices {
			r.Notices[i].Reported = n.Reported || slices.Contains(texts, n.Text)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, m.opts.Lease/4)
	defer cancel()
	if v := m.vm(r.Name); v != nil {
		_ = v.claim.update(ctx, mark)
	} else if r.Run == "" { // or else the upload of its disks has the record
		if c, err := m.claim(ctx, r, mark); err == nil {
			_ = c.release(m.ctx, func(*record) {})
		}
	}
	return texts
}

// unreportedAfter returns the unreported notices after a change that began at before,
// and may have failed. It gives the store only a moment, since that may be the cause.
func (m *Manager) unreportedAfter(ctx context.Context, before record) []string {
	if m.ownerOf(before) != nil {
		return nil // the call is passed on, and the owner reports them
	}
	read, cancel := context.WithTimeout(ctx, m.opts.Lease/4)
	defer cancel()
	now, _ := m.fetch(read, before.Name)
	return now.unreported()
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
