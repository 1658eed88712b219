package repl

import "bytes"

// capture picks one run's output out of a stream, which comes in pieces.
type capture struct {
	begin, end   []byte
	unlimited    bool // its owner empties kept
	begun, ended bool
	pending      []byte // may be the start of a mark
	kept         []byte
	truncated    bool
}

func (c *capture) add(piece []byte) {
	if c.ended {
		return
	}
	c.pending = append(c.pending, piece...)
	// Also once begun, since skip can only guess.
	if _, rest, found := bytes.Cut(c.pending, c.begin); found {
		c.begun, c.pending, c.kept, c.truncated = true, rest, nil, false
	}
	if output, _, found := bytes.Cut(c.pending, c.end); found {
		c.pending = output
		c.finish()
		return
	}
	c.settle(min(beforeMark(c.pending, c.begin), beforeMark(c.pending, c.end)))
}

// beforeMark returns the length of text, less an end that may be the start of a mark.
func beforeMark(text, mark []byte) int {
	n := max(0, len(text)-len(mark))
	for !bytes.HasPrefix(mark, text[n:]) {
		n++
	}
	return n
}

// skip notes a gap in the stream, in which the first mark may have been.
func (c *capture) skip() {
	if !c.ended {
		c.settle(len(c.pending))
		c.begun, c.truncated = true, true
	}
}

func (c *capture) finish() {
	c.settle(len(c.pending))
	c.ended = true
}

// settle takes n pending bytes for what they are.
func (c *capture) settle(n int) {
	if c.begun {
		fits := n
		if !c.unlimited {
			fits = min(n, MaxOutput-len(c.kept))
		}
		c.kept, c.truncated = append(c.kept, c.pending[:fits]...), c.truncated || fits < n
	}
	c.pending = c.pending[n:]
}
