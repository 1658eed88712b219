package repl

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"time"
	"unicode/utf8"
)

// An interpreter sends an event as JSON on stdout, in pieces that are small enough for a pipe to keep
// whole while others write to it. Each is a line that begins with the cell's mark, and an empty one is the last.

const (
	maxPiece = 4096

	maxCellOutput = 8 << 20  // of each stream
	maxEvent      = 8 << 20  // as JSON
	maxResults    = 64 << 20 // of one cell, as JSON

	// Text waits for the end of its line, up to this time and size.
	maxHoldTime = 250 * time.Millisecond
	maxHeld     = 64 << 10

	// noTimeout leaves the end of a cell to its caller.
	noTimeout = 100 * 365 * 24 * time.Hour
)

// Cell is code for a context.
type Cell struct {
	Code string
	Env  map[string]string // for this cell alone
}

// Event is a step of a cell, and has one field set. All of it is the guest's word.
type Event struct {
	Count  int        `json:"count"` // of the interpreter's cells, with this one
	Stdout string     `json:"-"`
	Stderr string     `json:"-"` // also has the daemon's notes
	Result *Display   `json:"result"`
	Error  *Exception `json:"error"` // comes last
}

// Display is a value that a cell shows.
type Display struct {
	Forms map[string]json.RawMessage `json:"forms"` // by media type; what is binary is in base64
	Last  bool                       `json:"last"`  // it is the value of the cell's last expression
}

// Exception is what ended a cell early.
type Exception struct {
	Name      string `json:"name"`
	Value     string `json:"value"`
	Traceback string `json:"traceback"`
}

// execute runs a cell. A note, if there is one, is its first output.
func (r *run) execute(ctx context.Context, cell Cell, note string, emit func(Event)) error {
	q := request{Code: cell.Code, Event: newMark("event") + " ", Language: r.language.Name, Env: map[string]string{}, MaxEvent: maxEvent}
	maps.Copy(q.Env, cell.Env)
	r.cell = &cellReader{mark: []byte(q.Event), emit: emit, greeting: note}
	result, err := r.exchange(ctx, q, noTimeout)
	if err != nil {
		return err
	}
	for i := range r.streams {
		r.cell.take(i, &r.streams[i])
	}
	if result.Trouble != "" {
		r.cell.failure = &Exception{Name: "InterpreterEnded", Value: result.Trouble}
	}
	if r.cell.failure != nil {
		emit(Event{Error: r.cell.failure})
	}
	return nil
}

// cellReader turns the output of a cell into events.
type cellReader struct {
	mark     []byte
	emit     func(Event)
	greeting string // a note for when the cell has begun

	streams [2]struct {
		held  []byte
		since time.Time // zero if what is held cannot go before more has come
		sent  int
	}
	event   []byte // its pieces so far, up to just past maxEvent
	results int    // bytes
	counted bool
	failure *Exception
	noted   map[string]bool
}

// patience shortens a wait while there is text that must soon go.
func (c *cellReader) patience(maxWait time.Duration) time.Duration {
	if c.streams[0].since.IsZero() && c.streams[1].since.IsZero() {
		return maxWait
	}
	return min(maxWait, maxHoldTime)
}

// take empties the capture of a stream.
func (c *cellReader) take(stream int, from *capture) {
	if from.begun && c.greeting != "" {
		c.note(c.greeting)
	}
	if from.truncated {
		c.note("some output was lost, since it was not read in time")
	}
	s := &c.streams[stream]
	if len(from.kept) > 0 {
		s.held, s.since, from.kept = append(s.held, from.kept...), cmp.Or(s.since, time.Now()), nil
	}
	for {
		text, rest, marked := bytes.Cut(s.held, c.mark)
		if !marked || stream != 0 {
			break
		}
		c.print(stream, text)
		piece, rest, whole := bytes.Cut(rest, []byte("\n"))
		if !whole && len(piece) <= maxPiece {
			s.held, s.since = s.held[len(text):], time.Time{}
			return
		}
		c.addPiece(piece)
		s.held = rest
	}
	n := bytes.LastIndexByte(s.held, '\n') + 1
	switch {
	case from.ended:
		n, s.since = len(s.held), time.Time{}
	case n == len(s.held):
		s.since = time.Time{}
	case n > 0:
		s.since = time.Now()
	case len(s.held) > maxHeld || time.Since(s.since) >= maxHoldTime:
		n, s.since = wholeRunes(s.held[:beforeMark(s.held, c.mark)]), time.Time{}
	}
	c.print(stream, s.held[:n])
	s.held = s.held[n:]
}

// wholeRunes returns the length of text, less a last character that is not complete.
func wholeRunes(text []byte) int {
	for n := max(0, len(text)-utf8.UTFMax); n < len(text); n++ {
		if !utf8.FullRune(text[n:]) {
			return n
		}
	}
	return len(text)
}

func (c *cellReader) print(stream int, text []byte) {
	s := &c.streams[stream]
	fits := text[:min(len(text), maxCellOutput-s.sent)]
	if s.sent += len(fits); len(fits) > 0 && stream == 0 {
		c.emit(Event{Stdout: string(fits)})
	} else if len(fits) > 0 {
		c.emit(Event{Stderr: string(fits)})
	}
	if len(fits) < len(text) {
		c.note(fmt.Sprintf("the output was cut at %d MiB", maxCellOutput>>20))
	}
}

func (c *cellReader) addPiece(piece []byte) {
	if len(piece) > 0 {
		c.event = append(c.event, piece[:min(len(piece), maxEvent+1-len(c.event))]...)
		return
	}
	var e Event
	text := c.event
	c.event = nil
	switch {
	case len(text) > maxEvent:
		c.note(fmt.Sprintf("a result or error of over %d MiB was left out", maxEvent>>20))
	case json.Unmarshal(text, &e) != nil:
		c.note("a result that came incomplete was left out")
	case e.Error != nil:
		c.failure = e.Error
	case e.Result != nil:
		if c.results += len(text); c.results > maxResults {
			c.note(fmt.Sprintf("results past %d MiB were left out", maxResults>>20))
		} else {
			c.emit(Event{Result: e.Result})
		}
	case e.Count > 0 && !c.counted:
		c.counted = true
		c.emit(Event{Count: e.Count})
	}
}

// note says a thing once.
func (c *cellReader) note(text string) {
	if c.noted == nil {
		c.noted = map[string]bool{}
	}
	if !c.noted[text] {
		c.noted[text] = true
		c.emit(Event{Stderr: "snapd: " + text + "\n"})
	}
}
