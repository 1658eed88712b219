package repl

import "bytes"

// capture picks one run's output out of a stream, which comes in pieces.
type capture struct {
	begin, end   []byte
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
	c.settle(max(0, len(c.pending)-max(len(c.begin), len(c.end))))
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
		fits := min(n, MaxOutput-len(c.kept))
		c.kept, c.truncated = append(c.kept, c.pending[:fits]...), c.truncated || fits < n
	}
	c.pending = c.pending[n:]
}
