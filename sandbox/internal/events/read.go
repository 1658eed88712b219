package events

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

// pollEvery is how often a daemon reads the head while it has followers, however many.
const pollEvery = 500 * time.Millisecond

// segmentsAtOnce is how many segments a reader fetches side by side.
const segmentsAtOnce = 8

// cursor is the place before an event. One from before the first event has no log.
type cursor struct {
	log  volume.Token
	next uint64
}

func (c cursor) String() string { return fmt.Sprintf("%s-%d", c.log, c.next) }

func parseCursor(text string) (c cursor, _ error) {
	id, number, _ := strings.Cut(text, "-")
	log, _ := strconv.ParseUint(id, 16, 64) // a failure shows in the comparison
	c.log = volume.Token(log)
	c.next, _ = strconv.ParseUint(number, 10, 64)
	if c.String() != text || c.log == 0 && c.next != 0 {
		return c, errcode.Errorf(errcode.Invalid, "%.60q is not a cursor of events; give that of an event, or %q", text, model.CursorNow)
	}
	return c, nil
}

// polledHead is the head as a daemon's readers last saw it.
type polledHead struct {
	reading *semaphore.Weighted // guards the rest
	head    head
	at      time.Time
}

// recentHead returns the head as it was less than maxAge ago. The caller must not change it.
func (l *Log) recentHead(ctx context.Context, maxAge time.Duration) (head, error) {
	p := &l.polled
	if err := p.reading.Acquire(ctx, 1); err != nil {
		return head{}, err
	}
	defer p.reading.Release(1)
	if began := time.Now(); began.Sub(p.at) >= maxAge {
		h, err := l.readHead(ctx)
		if err != nil {
			return h, err
		}
		p.head, p.at = h, began
	}
	return p.head, nil
}

// reader is one call of Read.
type reader struct {
	*Log
	sandbox string
	emit    func(model.SandboxEvent) error

	at         cursor
	fromOldest bool // it has yet to meet an event, and no earlier one was asked for
}

// Read emits the events that opts selects, in the order in which the store got them, and then its
// position. A follower goes on until ctx ends, and calls look before each poll.
func (l *Log) Read(ctx context.Context, opts model.EventOptions, look func(), emit func(model.SandboxEvent) error) (err error) {
	r := &reader{Log: l, sandbox: opts.Sandbox, emit: emit, fromOldest: opts.Cursor == ""}
	if opts.Cursor != "" && opts.Cursor != model.CursorNow {
		if r.at, err = parseCursor(opts.Cursor); err != nil {
			return err
		}
	}
	h, err := l.recentHead(ctx, 0)
	if opts.Cursor == model.CursorNow {
		r.at = cursor{h.ID, h.next()}
	}
	for told := (time.Time{}); err == nil; h, err = l.recentHead(ctx, pollEvery) {
		if err = r.catchUp(ctx, h); err == nil && time.Since(told) >= model.Heartbeat {
			told, err = time.Now(), r.send(model.SandboxEvent{Type: model.EventPosition, Time: time.Now().UTC()})
		}
		if err != nil || !opts.Follow {
			return err
		} else if err := sleep(ctx, pollEvery); err != nil {
			return err
		}
		look()
	}
	return err
}

func (r *reader) catchUp(ctx context.Context, h head) error {
	if r.at.log != 0 && r.at.log != h.ID {
		return errcode.Errorf(errcode.Invalid, "the cursor %s is of another store or namespace, or of a log that was deleted", r.at)
	} else if r.at.next > h.next() {
		return errcode.Errorf(errcode.Invalid, "the cursor %s is past the last event", r.at)
	}
	if r.at.log = h.ID; r.at.next < h.First {
		if err := r.readSegments(ctx, h); err != nil {
			return err
		}
	}
	return r.readLines(h.First, h.lines)
}

// readSegments emits what the store still has of the events before those of a head.
func (r *reader) readSegments(ctx context.Context, h head) error {
	segments, err := r.unreadSegments(ctx, h)
	if err != nil {
		return fmt.Errorf("list the events: %w", err)
	}
	for batch := range slices.Chunk(segments, segmentsAtOnce) {
		lines := make([][]byte, len(batch))
		group, ctx := errgroup.WithContext(ctx)
		for i, s := range batch {
			group.Go(func() (err error) {
				if lines[i], _, err = r.store.Objects().Get(ctx, r.keyOf(s), objstore.Range{}); errors.Is(err, objstore.ErrNotFound) {
					return nil
				}
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return fmt.Errorf("read the events: %w", err)
		}
		for i, s := range batch {
			if uint64(bytes.Count(lines[i], newline)) != s.next-s.first {
				continue // the gap is reported before the next event
			} else if err := r.readLines(s.first, lines[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// unreadSegments makes no request for a reader that lacks only the last one, as a follower often does.
func (r *reader) unreadSegments(ctx context.Context, h head) (segments []segment, _ error) {
	if h.First-r.at.next <= h.Moved {
		return []segment{{h.ID, h.First - h.Moved, h.First}}, nil
	}
	objects, err := r.store.Objects().List(ctx, r.store.Key(folder))
	for _, object := range objects {
		if s, ok := r.segmentAt(object.Key); ok && s.log == h.ID && s.next > r.at.next && s.next <= h.First {
			segments = append(segments, s)
		}
	}
	return segments, err
}

// readLines emits the events that are new to the reader among lines, which start with the number first.
func (r *reader) readLines(first uint64, lines []byte) error {
	if before := r.at.next; before < first {
		if r.at.next = first; !r.fromOldest {
			if err := r.send(missed("%d of the namespace's events are no longer kept", first-before)); err != nil {
				return err
			}
		}
	}
	r.fromOldest = false
	number := first
	for line := range bytes.Lines(lines) {
		if number++; number <= r.at.next {
			continue
		}
		var e model.SandboxEvent
		if json.Unmarshal(line, (*storedEvent)(&e)) != nil {
			e = missed("an event is damaged")
		}
		r.at.next = number
		if r.sandbox == "" || e.Sandbox == r.sandbox || e.Sandbox == "" && e.Type == model.EventMissed {
			if err := r.send(e); err != nil {
				return err
			}
		}
	}
	return nil
}

func missed(format string, args ...any) model.SandboxEvent {
	return model.SandboxEvent{Type: model.EventMissed, Time: time.Now().UTC(), Reason: fmt.Sprintf(format, args...)}
}

func (r *reader) send(e model.SandboxEvent) error {
	e.Cursor = r.at.String()
	return r.emit(e)
}
