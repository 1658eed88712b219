// Package events is the log of what happens to a namespace's sandboxes. All daemons share it through
// the store, so they need not reach each other.
//
// Events are numbered. The newest are in one object, the head, to which a daemon appends a batch with
// a conditional PUT. A follower polls only that. A full head's events move to a segment, which never
// changes. Each daemon queues its events in memory, so whoever adds one never waits for the store.
package events

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

const (
	format = 1

	folder  = "events/"
	headKey = folder + "head"

	// segmentBytes is the size from which a head's events move to a segment, before more are appended.
	segmentBytes = 16 << 10
	// maxStored bounds the segments. Past it, the oldest go before their time.
	maxStored = 32 << 20
	// trimEvery is after how many segments a writer sees to that bound, in case no cleaner runs.
	trimEvery = 64

	// emptyHeadBytes is more than a head has in which everything has expired, and less than any other has.
	emptyHeadBytes = 128
)

// storedEvent is a model.SandboxEvent as a line of the log.
type storedEvent struct {
	Cursor string          `json:"-"`
	Time   time.Time       `json:"time"`
	Type   model.EventType `json:"type"`

	Sandbox   string `json:"sandbox,omitempty"`
	SandboxID string `json:"sandbox_id,omitempty"`
	Host      string `json:"host,omitempty"`

	State    model.State `json:"state,omitempty"`
	Previous model.State `json:"previous,omitempty"`
	Job      string      `json:"job,omitempty"`
	ExitCode *int        `json:"exit_code,omitempty"`

	Actor   string `json:"actor,omitempty"`
	Action  string `json:"action,omitempty"`
	Target  string `json:"target,omitempty"`
	Reason  string `json:"reason,omitempty"`
	Skipped int    `json:"skipped,omitempty"`

	AllowEgress  string `json:"allow_egress,omitempty"`
	AllowSetting string `json:"allow_setting,omitempty"`
}

// head is a line of this JSON, and then a line for each event.
type head struct {
	Format   int          `json:"format"`
	ID       volume.Token `json:"id"`    // of the log; zero if the store has none
	First    uint64       `json:"first"` // the number of the first event in lines
	Segments uint64       `json:"segments,omitempty"`
	Moved    uint64       `json:"moved,omitempty"` // how many events the last segment has

	// Senders has the last entry that each daemon has appended, so that a PUT whose reply was lost is
	// not repeated. Lapses has the version of each sandbox's record whose lapse is in the log, which
	// any number of daemons may find.
	Senders map[string]mark `json:"senders,omitempty"`
	Lapses  map[string]mark `json:"lapses,omitempty"`

	lines []byte
	info  objstore.Info
}

// mark is a number that the head remembers for as long as events last.
type mark struct {
	Number uint64 `json:"number"`
	At     int64  `json:"at"` // in Unix seconds
}

var newline = []byte("\n")

// next returns the number that the next event will have.
func (h *head) next() uint64 { return h.First + uint64(bytes.Count(h.lines, newline)) }

var errDamagedHead = errcode.New(errcode.Damaged, "the log of events is damaged, and the next event starts a new one")

func decodeHead(data []byte) (h head, _ error) {
	first, lines, found := bytes.Cut(data, newline)
	err := record.Decode(first, format, &h)
	if errcode.Of(err) == errcode.Incompatible {
		return head{}, fmt.Errorf("the log of events: %w", err)
	} else if err != nil || !found || h.ID == 0 || len(lines) > 0 && !bytes.HasSuffix(lines, newline) {
		return head{}, errDamagedHead
	}
	h.lines = lines
	return h, nil
}

// readHead returns the object's info even with errDamagedHead.
func (l *Log) readHead(ctx context.Context) (head, error) {
	data, info, err := l.store.Objects().Get(ctx, l.store.Key(headKey), objstore.Range{})
	if errors.Is(err, objstore.ErrNotFound) {
		return head{}, nil
	} else if err != nil {
		return head{}, fmt.Errorf("read the log of events: %w", err)
	}
	h, err := decodeHead(data)
	h.info = info
	return h, err
}

// writeHead replaces the version that h was read from.
func (l *Log) writeHead(ctx context.Context, h head) error {
	h.Format = format
	first, err := json.Marshal(h)
	if err == nil {
		condition := objstore.Condition{ETag: h.info.ETag, Absent: h.info.ETag == ""}
		_, err = l.store.Objects().Put(ctx, l.store.Key(headKey), slices.Concat(first, newline, h.lines), condition)
	}
	return err
}

// append adds those of a batch's entries that the log lacks. It fails with objstore.ErrConflict if
// another daemon was first.
func (l *Log) append(ctx context.Context, batch []entry) error {
	h, err := l.readHead(ctx)
	if err != nil && !errors.Is(err, errDamagedHead) {
		return err
	} else if h.ID == 0 {
		h.ID = volume.NewToken()
	}
	h.Senders, h.Lapses = l.unexpired(h.Senders), l.unexpired(h.Lapses)
	var lines []byte
	for _, e := range batch {
		if e.number <= h.Senders[l.sender].Number {
			continue
		} else if e.lapsed != "" {
			if noted, found := h.Lapses[e.lapsed]; found && noted.Number >= e.lapse.Number || l.hasExpired(e.lapse) {
				continue
			}
			h.Lapses[e.lapsed] = e.lapse
		}
		lines = append(lines, e.lines...)
	}
	if len(lines) == 0 {
		return nil
	}
	h.Senders[l.sender] = mark{batch[len(batch)-1].number, time.Now().Unix()}

	full := len(h.lines) >= segmentBytes
	if full {
		// Daemons that do this at the same time write the same bytes.
		if _, err := l.store.Objects().Put(ctx, l.keyOf(segment{h.ID, h.First, h.next()}), h.lines, objstore.Condition{}); err != nil {
			return err
		}
		h.Moved, h.First, h.lines, h.Segments = h.next()-h.First, h.next(), nil, h.Segments+1
	}
	h.lines = slices.Concat(h.lines, lines)
	if err := l.writeHead(ctx, h); err != nil || !full || h.Segments%trimEvery != 0 {
		return err
	}
	return l.Expire(ctx)
}

func (l *Log) hasExpired(m mark) bool { return time.Since(time.Unix(m.At, 0)) > l.life }

func (l *Log) unexpired(marks map[string]mark) map[string]mark {
	if marks == nil {
		return map[string]mark{}
	}
	maps.DeleteFunc(marks, func(_ string, m mark) bool { return l.hasExpired(m) })
	return marks
}

// segment names the object with a log's events from first up to, but without, next.
type segment struct {
	log         volume.Token
	first, next uint64
}

func (l *Log) keyOf(s segment) string {
	return l.store.Key(fmt.Sprintf("%s%s-%016x-%016x", folder, s.log, s.first, s.next))
}

func (l *Log) segmentAt(key string) (s segment, ok bool) {
	_, err := fmt.Sscanf(strings.TrimPrefix(key, l.store.Key(folder)), "%x-%x-%x", (*uint64)(&s.log), &s.first, &s.next)
	return s, err == nil && s.first < s.next && l.keyOf(s) == key
}

// Expire deletes the events that are old, or too many. It is safe beside any other work.
func (l *Log) Expire(ctx context.Context) error {
	objects, err := l.store.Objects().List(ctx, l.store.Key(folder))
	var kept int64
	for _, object := range slices.Backward(objects) {
		old := time.Since(object.Modified) > l.life
		if _, isSegment := l.segmentAt(object.Key); isSegment {
			if kept += object.Size; old || kept > maxStored {
				err = errors.Join(err, l.store.Objects().Delete(ctx, object.Key))
			}
		} else if object.Key == l.store.Key(headKey) && old && object.Size > emptyHeadBytes {
			err = errors.Join(err, l.emptyHead(ctx, object.ETag))
		}
	}
	return err
}

// emptyHead drops all that one version of the head has. The object stays, so that numbers never go back.
func (l *Log) emptyHead(ctx context.Context, etag string) error {
	h, err := l.readHead(ctx)
	if err != nil || h.info.ETag != etag {
		return err
	}
	err = l.writeHead(ctx, head{ID: h.ID, First: h.next(), Segments: h.Segments, info: h.info})
	if errors.Is(err, objstore.ErrConflict) {
		return nil
	}
	return err
}
