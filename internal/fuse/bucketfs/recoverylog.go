package bucketfs

import (
	"bufio"
	"encoding/json"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"wsfs/internal/fuse/ledger"
)

// The trail is a file of JSON lines: a trailHead, then steps. A last line without
// its end was cut short by the death of its writer, and does not count. Nothing is
// synced, since the kernel's connection ends with the boot too.
const (
	trailFormat = 1
	trailName   = "trail"
	ledgerName  = "ledger"

	// A trail is rewritten once it has grown by its first size, trailSlack, and
	// trailPerNode for each node. The last spares a long listing any rewriting.
	trailSlack   = 4 << 20
	trailPerNode = 400
	nodesPerStep = 256 // of a rewritten trail
)

type trailHead struct {
	Format int    `json:"format"`
	URL    string `json:"url"`
}

// step is what one holding of Conn.mu changed. Each thing in it replaces what
// earlier steps said of that thing.
type step struct {
	Number   uint64        `json:"number"`
	LastID   uint64        `json:"last_id"`
	Nodes    []savedNode   `json:"nodes,omitempty"`
	Handles  []savedHandle `json:"handles,omitempty"`
	Gone     []uint64      `json:"gone,omitempty"` // nodes and handles
	Intents  []*intent     `json:"intents,omitempty"`
	Ended    []uint64      `json:"ended,omitempty"` // intents, by request
	Problems problems      `json:"problems,omitzero"`
	Copies   []Kept        `json:"copies,omitempty"` // added to those of earlier steps
}

// guard is a mutex whose holder calls leaving last.
type guard struct {
	sync.Mutex
	leaving func()
}

func (g *guard) Unlock() {
	defer g.Mutex.Unlock()
	g.leaving()
}

// trail is what a Conn leaves for a successor. Whoever changes the facts of a
// node, a draft or a handle touches it, and the change is in the file before
// Conn.mu is free again: so before a reply or a request to the bucket relies on it.
type trail struct {
	file        *os.File // nil if there is to be no successor
	size, first int64    // now, and when it was last rewritten
	number      uint64   // of the last step

	ledger     *ledger.Ledger // the Dispatcher's
	ledgerFile *os.File

	// What the holder of Conn.mu has changed.
	changed bool
	nodes   []*node
	handles []uint64
	next    step // without its nodes and handles
}

// changing reports whether a change is to be noted, and if so makes a step due.
func (t *trail) changing() bool {
	t.changed = t.file != nil
	return t.changed
}

func (c *Conn) touch(n *node) {
	if !n.touched && c.trail.changing() {
		n.touched, c.trail.nodes = true, append(c.trail.nodes, n)
	}
}

func (c *Conn) touchHandle(h *handle) {
	if c.trail.changing() {
		c.trail.handles = append(c.trail.handles, h.id)
	}
}

// mark tells a successor that a request took effect, if this step is written.
func (c *Conn) mark(request uint64) {
	if c.trail.changing() {
		c.dispatcher.Mark(request, c.trail.number+1)
	}
}

// marked reports whether a request took effect in an earlier process.
func (c *Conn) marked(request uint64) bool { return c.dispatcher.Done(request) }

// leave ends each holding of Conn.mu.
func (c *Conn) leave() {
	if c.trail.changed {
		c.keepTrail(c.writeStep())
	}
	if len(c.discarded) > 0 {
		c.removeDiscarded()
	}
}

func (c *Conn) writeStep() error {
	t := &c.trail
	s := t.next
	t.number++
	s.Number, s.LastID = t.number, c.lastID
	for _, n := range t.nodes {
		if n.touched = false; c.nodes[n.ID] == n {
			s.Nodes = append(s.Nodes, n.saved())
		} else {
			s.Gone = append(s.Gone, n.ID)
		}
	}
	for _, id := range slices.Compact(t.handles) {
		if h := c.handles[id]; h != nil {
			s.Handles = append(s.Handles, h.saved())
		} else {
			s.Gone = append(s.Gone, id)
		}
	}
	t.changed, t.nodes, t.handles, t.next = false, nil, nil, step{}
	if t.size > 2*t.first+trailSlack+trailPerNode*int64(len(c.nodes)) {
		return c.rewriteTrail()
	}
	return json.NewEncoder(t).Encode(&s)
}

func (t *trail) Write(b []byte) (int, error) {
	t.size += int64(len(b))
	return t.file.Write(b)
}

// rewriteTrail replaces the trail, at one stroke, with one of the present alone.
func (c *Conn) rewriteTrail() error {
	t, path := &c.trail, filepath.Join(c.opts.Dir, trailName)
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	t.closeFile()
	t.file, t.size = file, 0
	if err := c.describe(t); err != nil {
		return err
	}
	t.first = t.size
	return os.Rename(file.Name(), path)
}

func (c *Conn) describe(to io.Writer) error {
	buffer := bufio.NewWriterSize(to, 64<<10)
	lines := json.NewEncoder(buffer)
	err := lines.Encode(trailHead{trailFormat, c.bucket.url(c.bucket.prefix)})
	add := func(s step) {
		if s.Number, s.LastID = c.trail.number, c.lastID; err == nil {
			err = lines.Encode(&s)
		}
	}
	var nodes []savedNode
	for _, n := range c.nodes {
		if nodes = append(nodes, n.saved()); len(nodes) == nodesPerStep {
			add(step{Nodes: nodes})
			nodes = nodes[:0]
		}
	}
	add(step{Nodes: nodes, Intents: slices.Collect(maps.Values(c.intents)), Problems: c.problems, Copies: c.copies})
	for _, h := range c.handles {
		add(step{Handles: []savedHandle{h.saved()}})
	}
	if err != nil {
		return err
	}
	return buffer.Flush()
}

// keepTrail gives the trail up if it could not be written, since a successor must
// not go on from a state that is behind the kernel's.
func (c *Conn) keepTrail(err error) {
	if err != nil {
		c.removeTrail()
		c.report("trail", "this mount will not outlive a crash of its server, since its state cannot be written down: %v", err)
	}
}

func (c *Conn) removeTrail() {
	if c.trail.closeFile(); c.opts.Dir == "" {
		return
	}
	for _, name := range []string{trailName, trailName + ".new", ledgerName} {
		_ = os.Remove(filepath.Join(c.opts.Dir, name)) // a successor needs both, and there is no other remedy
	}
}

// newLedger starts Options.Dir afresh. If it fails, there can be no successor.
func (c *Conn) newLedger() (err error) {
	if c.removeTrail(); c.opts.Dir != "" {
		c.trail.ledgerFile, err = os.OpenFile(filepath.Join(c.opts.Dir, ledgerName), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	}
	c.trail.ledger = ledger.Create(c.trail.ledgerFile)
	return err
}

func (t *trail) closeFile() {
	if t.file != nil {
		_ = t.file.Close() // each write was checked
	}
	t.file, t.changed = nil, false
}

func (t *trail) close() {
	if t.closeFile(); t.ledger != nil {
		t.ledger.Close()
	}
	if t.ledgerFile != nil {
		_ = t.ledgerFile.Close() // it was only mapped
	}
}
